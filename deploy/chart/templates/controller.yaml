{{- if .Values.servers.service }}
{{- $values := .Values.controller }}
{{- $rules := include "cloister.gateRules" . | fromYamlArray }}
{{- $ports := dict "metrics" 9090 }}
{{- $args := list "fleet" "control" "--listen=:9090" (print "--release=" .Release.Name) (print "--own=" (join "," $values.own)) (print "--target-load=" .Values.autoscaling.targetLoad) }}
{{- if include "cloister.drains" . }}
{{- $args = concat $args (list (print "--breaks-at=" $values.breaksAt) (print "--share=" $values.share) (print "--minimum=" $values.minimum)) }}
{{- else }}
{{- $rules = slice $rules 0 1 }}
{{- end }}
{{- if eq .Values.autoscaling.through "api" }}
{{- $args = append $args "--api=:6443" }}
{{- $_ := set $ports "api" 6443 }}
{{- end }}
{{- $it := dict "root" . "component" "controller" "token" true "rules" $rules "ports" $ports }}
{{ include "cloister.account" $it }}
---
{{ include "cloister.service" $it }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  # Two would undo each other's work, and traffic does not need one.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "cloister.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
      annotations: {{- include "cloister.scrape" . | nindent 8 }}
    spec:
      {{- include "cloister.pod" $it | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-controller
      containers:
        - {{- include "cloister.tool" (dict "root" . "name" "controller" "args" $args) | nindent 10 }}
          ports:
            {{- range $name, $port := $ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          readinessProbe: {tcpSocket: {port: metrics}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /metrics, port: metrics}, timeoutSeconds: 5}
{{- end }}
