{{- if include "cloister.hasEpc" . }}
{{- $it := dict "root" . "component" "monitor" }}
{{- $isSgx := eq .Values.platform "sgx" }}
{{- $args := list "fleet" "monitor" "--listen=:9090" }}
{{- if not $isSgx }}
{{- $args = append $args "--node=/node/epc" }}
{{- else if .Values.monitor.faultsOf }}
{{- $args = append $args (print "--faults-of=" (join "," .Values.monitor.faultsOf)) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "cloister.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cloister.selector" $it | nindent 8 }}
      annotations: {{- include "cloister.scrape" . | nindent 8 }}
    spec:
      {{- include "cloister.pod" $it | nindent 6 }}
      # To read the names, pods and page faults of the node's processes.
      hostPID: {{ $isSgx }}
      nodeSelector: {{ merge dict (.Values.servers.nodeSelector | default dict) (ternary .Values.sgx.nodeSelector dict $isSgx | default dict) | toJson }}
      tolerations: {{ toJson .Values.servers.tolerations }}
      containers:
        - {{- include "cloister.tool" (dict "root" . "name" "monitor" "args" $args) | nindent 10 }}
          ports:
            - {name: metrics, containerPort: 9090}
          livenessProbe: {httpGet: {path: /sample, port: metrics}, timeoutSeconds: 5}
          {{- if not $isSgx }}
          volumeMounts:
            - {name: platform, mountPath: /node, readOnly: true}
      volumes: {{- include "cloister.platformVolume" (dict "root" . "role" "serve") | nindent 8 }}
          {{- end }}
{{- end }}
