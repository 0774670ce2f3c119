{{- define "cloister.serverSettings" -}}
{{ include "cloister.settings" . }}
listen = "0.0.0.0:8443"
metrics = "0.0.0.0:9090"
keys = {{ include "cloister.keysUrl" . | toJson }}
service = {{ toJson .Values.servers.service }}
models = "models"
memory = {{ toString .Values.servers.memory | toJson }}
threads = {{ int .Values.servers.threads }}
queue = {{ int .Values.servers.queue }}
{{- with .Values.servers.audit }}
audit = {{ toJson . }}
credentials = "credentials"
{{- end }}
{{ end }}

{{- if .Values.servers.service }}
{{- $values := .Values.servers }}
{{- if eq (empty $values.models) (empty $values.volume) }}
{{- fail "set one of servers.models and servers.volume" }}
{{- end }}
{{- $drains := include "cloister.drains" . }}
{{- $it := dict "root" . "component" "server" "role" "serve" "values" $values "type" $values.serviceType "ports" (dict "https" 8443) "mounts" (ternary (list "models") (list "models" "credentials") (empty $values.audit)) }}
{{- $_ := set $it "settings" (include "cloister.serverSettings" .) }}
{{ include "cloister.configMap" $it }}
---
{{ include "cloister.service" $it }}
---
{{ include "cloister.budget" $it }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  {{- if eq .Values.autoscaling.through "none" }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: {{ ternary 1 "25%" (eq (include "cloister.platform" .) "vm") }}}
  selector:
    matchLabels: {{- include "cloister.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
      annotations:
        {{- include "cloister.annotations" $it | nindent 8 }}
        {{- include "cloister.scrape" . | nindent 8 }}
    spec:
      {{- include "cloister.enclavePod" $it | nindent 6 }}
      {{- include "cloister.spread" $it | nindent 6 }}
      {{- if $drains }}
      serviceAccountName: {{ .Release.Name }}-server
      readinessGates:
        - conditionType: cloister/in-rotation
      {{- end }}
      {{- $sync := list "fleet" "sync" $values.models "/models" }}
      {{- if $values.models }}
      initContainers:
        - {{- include "cloister.sync" (dict "root" . "name" "fetch" "args" $sync) | nindent 10 }}
      {{- end }}
      containers:
        - {{- include "cloister.enclave" $it | nindent 10 }}
          {{- include "cloister.leaving" . | nindent 10 }}
          ports:
            - {name: https, containerPort: 8443}
            - {name: metrics, containerPort: 9090}
          startupProbe: {httpGet: {path: /v2/health/live, port: metrics}, periodSeconds: 1, failureThreshold: 600}
          readinessProbe: {httpGet: {path: /v2/health/ready, port: metrics}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /v2/health/live, port: metrics}, timeoutSeconds: 10}
        {{- if $values.models }}
        - {{- include "cloister.sync" (dict "root" . "name" "sync" "args" (append $sync (print "--every=" $values.sync))) | nindent 10 }}
        {{- end }}
        {{- if $drains }}
        - {{- include "cloister.tool" (dict "root" . "name" "gate" "args" (list "fleet" "gate" "$(POD)")) | nindent 10 }}
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          volumeMounts:
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ .Release.Name }}-server}}
        - {{ merge (dict "name" "models") ($values.volume | default (dict "emptyDir" dict)) | toJson }}
        {{- if or $values.models $values.audit }}
        {{- include "cloister.credentialsVolume" . | nindent 8 }}
        {{- end }}
        {{- include "cloister.platformVolume" $it | nindent 8 }}
        {{- if $drains }}
        # For the gate's container alone.
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
        {{- end }}
{{- end }}
