{{- define "cloister.runSettings" -}}
{{ include "cloister.settings" .root }}
keys = {{ include "cloister.keysUrl" .root | toJson }}
service = {{ required "each of training.runs needs a service" .run.service | toJson }}
{{- $place := .run.bucket | default "run" | trimSuffix "/" }}
models = {{ print $place "/files" | toJson }}
state = {{ print $place "/state" | toJson }}
{{- if .run.bucket }}
credentials = "credentials"
scratch = "run"
{{- end }}
memory = {{ .run.memory | default "93MiB" | toString | toJson }}
threads = {{ .run.threads | default 1 | int }}
mirror_every = {{ .run.mirrorEvery | default 1 | int }}
{{- if gt .workers 1 }}
{{- $job := print .root.Release.Name "-" .name }}
{{- $peers := list }}
{{- range until .workers }}
{{- $peers = append $peers (printf "%s-%d.%s.%s.svc:7600" $job . $job $.root.Release.Namespace) }}
{{- end }}
listen = "0.0.0.0:7600"
peers = {{ toJson $peers }}
{{- with .run.peerTimeout }}
peer_timeout = {{ int . }}
{{- end }}
{{- end }}
{{ end }}

{{- range $name, $run := .Values.training.runs }}
{{- if eq (empty $run.volume) (empty $run.bucket) }}
{{- fail "each of training.runs needs one of volume and bucket" }}
{{- end }}
{{- include "cloister.checkVolume" (dict "root" $ "volume" $run.volume "name" "a run's volume" "instead" "its bucket") }}
{{- $it := dict "root" $ "component" "training" "name" (print "run-" $name) "role" "train" "values" $.Values.training "mounts" (ternary (list "run") (list "run" "credentials") (empty $run.bucket)) "run" $run }}
{{- $workers := $run.workers | default 1 | int }}
{{- $job := print $.Release.Name "-" $it.name }}
{{- $_ := set $it "workers" $workers }}
{{- if gt $workers 1 }}
{{- if gt (len (print $job "-" (sub $workers 1))) 63 }}
{{- fail (printf "the run %s needs a shorter name, since its workers' host names may have 63 characters" $name) }}
{{- end }}
---
# Gives each worker a name in DNS. The pod's index is its rank.
apiVersion: v1
kind: Service
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: {{ $job }}}
  ports:
    - {name: ring, port: 7600}
{{- end }}
---
{{ include "cloister.configMap" (merge (dict "settings" (include "cloister.runSettings" $it)) $it) }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  {{- if gt $workers 1 }}
  completionMode: Indexed
  completions: {{ $workers }}
  parallelism: {{ $workers }}
  {{- end }}
  # The next pod goes on from the state, once this one has let go of it.
  podReplacementPolicy: Failed
  {{- if eq (include "cloister.platform" $) "vm" }}
  # Kata's genpolicy cannot parse a podFailurePolicy, so evictions count too.
  backoffLimit: {{ mul 50 $workers }}
  {{- else }}
  backoffLimit: {{ mul 6 $workers }}
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
  {{- end }}
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
      annotations: {{- include "cloister.annotations" $it | nindent 8 }}
    spec:
      {{- include "cloister.enclavePod" $it | nindent 6 }}
      {{- if gt $workers 1 }}
      subdomain: {{ $job }}
      {{- end }}
      restartPolicy: Never
      # A run has nothing to finish: it resumes from its last checkpoint.
      terminationGracePeriodSeconds: 1
      containers:
        - {{- include "cloister.enclave" $it | nindent 10 }}
      volumes:
        - {name: settings, configMap: {name: {{ $.Release.Name }}-run-{{ $name }}}}
        - {{ merge (dict "name" "run") ($run.volume | default (dict "emptyDir" dict)) | toJson }}
        {{- if $run.bucket }}
        {{- include "cloister.credentialsVolume" $ | nindent 8 }}
        {{- end }}
        {{- include "cloister.platformVolume" $it | nindent 8 }}
{{- end }}
