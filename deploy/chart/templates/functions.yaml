{{- define "cloister.instance" -}}
{{- $it := dict "root" . "component" "instance" "role" "job" "values" .Values.functions -}}
apiVersion: batch/v1
kind: Job
metadata:
  generateName: {{ .Release.Name }}-instance-
  labels: {{- include "cloister.selector" $it | nindent 4 }}
spec:
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
      annotations: {{- include "cloister.annotations" $it | nindent 8 }}
    spec:
      {{- include "cloister.enclavePod" $it | nindent 6 }}
      terminationGracePeriodSeconds: 1
      containers:
        - {{- include "cloister.enclave" $it | nindent 10 }}
          ports:
            - {name: https, containerPort: 9443}
      volumes:
        - name: settings
          downwardAPI:
            items:
              - {path: settings.toml, fieldRef: {fieldPath: "metadata.annotations['cloister/settings']"}}
        {{- include "cloister.platformVolume" $it | nindent 8 }}
{{- end }}

{{- $values := .Values.functions }}
{{- if or $values.publishers $values.users }}
{{- if not (and $values.measurements $values.volume) }}
{{- fail "set functions.measurements and functions.volume" }}
{{- end }}
{{- $last := add 9499 $values.instances }}
{{- $ports := dict "https" 9443 }}
{{- range untilStep 9500 (add1 $last | int) 1 }}
{{- $_ := set $ports (print "instance-" .) . }}
{{- end }}
{{- $args := list "functions" "serve" "--listen=0.0.0.0:9443" "--json-logs" "--registry=/registry/functions" "--job-template=/given/job.json" "--enclave=/given/enclave.toml" (print "--ports=9500-" $last) (print "--platform=" .Values.platform) (print "--memory=" $values.memory) }}
{{- range $flag, $given := dict "publisher" (join "," $values.publishers) "user" (join "," $values.users) "collateral" (include "cloister.collateralUrl" .) }}
{{- if $given }}{{ $args = append $args (printf "--%s=%s" $flag $given) }}{{ end }}
{{- end }}
{{- $rules := list (dict "apiGroups" (list "batch") "resources" (list "jobs") "verbs" (list "create" "delete")) (include "cloister.gateRules" . | fromYamlArray | first) }}
{{- $it := dict "root" . "component" "functions" "token" true "rules" $rules "ports" $ports "type" $values.serviceType }}
{{- $given := dict "job.json" (include "cloister.instance" . | fromYaml | toJson) "enclave.toml" (printf "simulated = %t\nmeasurements = %s\n%s\n" (eq .Values.platform "simulated") (toJson $values.measurements) $values.policy) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
data: {{ toJson $given }}
---
{{ include "cloister.account" $it }}
---
{{ include "cloister.service" $it }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  # One process has the registry.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "cloister.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
      annotations: {cloister/settings-sha256: {{ toJson $given | sha256sum }}}
    spec:
      {{- include "cloister.pod" $it | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-functions
      containers:
        - {{- include "cloister.tool" (dict "root" . "name" "functions" "args" $args) | nindent 10 }}
          ports:
            - {name: https, containerPort: 9443}
          readinessProbe: {tcpSocket: {port: https}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: https}, timeoutSeconds: 5}
          volumeMounts:
            - {name: given, mountPath: /given}
            - {name: registry, mountPath: /registry}
      volumes:
        - {name: given, configMap: {name: {{ .Release.Name }}-functions}}
        - {{ merge (dict "name" "registry") $values.volume | toJson }}
{{- end }}
