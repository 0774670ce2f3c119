{{- define "cloister.runSettings" -}}
{{ include "cloister.settings" .root }}
keys = {{ include "cloister.keysUrl" .root | toJson }}
service = {{ required "each of training.runs needs a service" .run.service | toJson }}
models = "run/files"
state = "run/state"
memory = {{ .run.memory | default "93MiB" | toString | toJson }}
threads = {{ .run.threads | default 1 | int }}
mirror_every = {{ .run.mirrorEvery | default 1 | int }}
{{ end }}

{{- range $name, $run := .Values.training.runs }}
{{- $it := dict "root" $ "component" "training" "name" (print "run-" $name) "role" "train" "values" $.Values.training "mounts" (list "run") "run" $run }}
---
{{ include "cloister.configMap" (merge (dict "settings" (include "cloister.runSettings" $it)) $it) }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  # An eviction is no failure: the next pod goes on from the state, once this one has let go of it.
  backoffLimit: 6
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
      annotations: {{- include "cloister.annotations" $it | nindent 8 }}
    spec:
      {{- include "cloister.enclavePod" $it | nindent 6 }}
      restartPolicy: Never
      # Each step is on the disk already.
      terminationGracePeriodSeconds: 1
      containers:
        - {{- include "cloister.enclave" $it | nindent 10 }}
      volumes:
        - {name: settings, configMap: {name: {{ $.Release.Name }}-run-{{ $name }}}}
        - {{ merge (dict "name" "run") (required "each of training.runs needs a volume" $run.volume) | toJson }}
        {{- include "cloister.platformVolume" $it | nindent 8 }}
{{- end }}
