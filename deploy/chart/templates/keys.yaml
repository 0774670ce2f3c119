{{- define "cloister.keysSettings" -}}
{{ include "cloister.settings" . }}
listen = "0.0.0.0:7443"
store = {{ .Values.keys.store | default "store" | toJson }}
{{- if .Values.keys.store }}
credentials = "credentials"
{{- end }}
peers = [{{ include "cloister.keysUrl" . | toJson }}, "https://{{ .Release.Name }}-peers.{{ .Release.Namespace }}.svc:7443"]
{{- with .Values.keys.owners }}
owners = {{ toJson . }}
{{- end }}
{{- with .Values.keys.policy }}
[policy]
{{ . }}
{{- end }}
{{ end }}

{{- if not .Values.keys.url }}
{{- $values := .Values.keys }}
{{- if eq (empty $values.store) (empty $values.volume) }}
{{- fail "set one of keys.store and keys.volume" }}
{{- end }}
{{- if and $values.volume (eq .Values.platform "sgx") }}
{{- fail "Gramine has no file locks, so on sgx the replicas need keys.store" }}
{{- end }}
{{- include "cloister.checkVolume" (dict "root" . "volume" $values.volume "name" "keys.volume" "instead" "keys.store") }}
{{- $it := dict "root" . "component" "keys" "role" "keys" "values" $values "type" $values.serviceType "ports" (dict "https" 7443) }}
{{- $_ := set $it "settings" (include "cloister.keysSettings" .) }}
{{- $_ := set $it "mounts" (list (ternary "credentials" "store" (empty $values.volume))) }}
{{ include "cloister.configMap" $it }}
---
{{ include "cloister.service" $it }}
---
# A replica that cannot read its store is not ready, but can still give a new one the storage key.
{{ include "cloister.service" (merge (dict "name" "peers" "type" "ClusterIP" "always" true) $it) }}
---
{{ include "cloister.budget" $it }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  # A new replica gets the storage key from an old one.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "cloister.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
      annotations: {{- include "cloister.annotations" $it | nindent 8 }}
    spec:
      {{- include "cloister.enclavePod" $it | nindent 6 }}
      {{- include "cloister.spread" $it | nindent 6 }}
      containers:
        - {{- include "cloister.enclave" $it | nindent 10 }}
          {{- include "cloister.leaving" . | nindent 10 }}
          ports:
            - {name: https, containerPort: 7443}
          startupProbe: {httpGet: {path: /health, port: https, scheme: HTTPS}, periodSeconds: 1, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /health, port: https, scheme: HTTPS}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {tcpSocket: {port: https}, timeoutSeconds: 5}
      volumes:
        - {name: settings, configMap: {name: {{ .Release.Name }}-keys}}
        {{- if $values.store }}
        {{- include "cloister.credentialsVolume" . | nindent 8 }}
        {{- else }}
        - {{ merge (dict "name" "store") $values.volume | toJson }}
        {{- end }}
        {{- include "cloister.platformVolume" $it | nindent 8 }}
{{- end }}
