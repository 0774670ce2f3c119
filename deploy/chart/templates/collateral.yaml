{{- if and (ne (include "cloister.platform" .) "simulated") (not .Values.collateral.url) }}
{{- $it := dict "root" . "component" "collateral" "ports" (dict "http" 7080) }}
{{- $args := concat (list "collateral" "--listen=:7080" "--cache=/cache") .Values.collateral.flags }}
{{ include "cloister.service" $it }}
---
{{ include "cloister.budget" $it }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  replicas: 2
  selector:
    matchLabels: {{- include "cloister.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
    spec:
      {{- include "cloister.pod" $it | nindent 6 }}
      {{- include "cloister.spread" $it | nindent 6 }}
      containers:
        - {{- include "cloister.tool" (dict "root" . "name" "collateral" "args" $args) | nindent 10 }}
          {{- include "cloister.leaving" . | nindent 10 }}
          ports:
            - {name: http, containerPort: 7080}
          readinessProbe: {tcpSocket: {port: http}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: http}, timeoutSeconds: 5}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
{{- end }}
