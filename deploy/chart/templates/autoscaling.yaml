{{- $values := .Values.autoscaling }}
{{- if not (has $values.through (list "none" "api" "keda" "adapter")) }}
{{- fail "set autoscaling.through to none, api, keda or adapter" }}
{{- end }}
{{- if and .Values.servers.service (ne $values.through "none") }}
{{- $it := dict "root" . "component" "server" }}
{{- $metric := "cloister_fleet_replicas_needed" }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" $values.scaleDownSeconds) }}
{{- if eq $values.through "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ .Release.Name }}-server}
  minReplicaCount: {{ $values.minReplicas }}
  maxReplicaCount: {{ $values.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig: {behavior: {{ toJson $behavior }}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "set autoscaling.prometheus to its URL" $values.prometheus | quote }}
        query: 'max({{ $metric }}{namespace="{{ .Release.Namespace }}", pod=~"{{ .Release.Name }}-controller-.*"})'
        threshold: "1"
        # No value is not a load of zero.
        ignoreNullValues: "false"
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "cloister.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name }}-server}
  minReplicas: {{ $values.minReplicas }}
  maxReplicas: {{ $values.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Service, name: {{ .Release.Name }}-controller}
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: "1"}
{{- end }}
{{- if eq $values.through "api" }}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta2.custom.metrics.k8s.io}
spec:
  group: custom.metrics.k8s.io
  version: v1beta2
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {namespace: {{ .Release.Namespace }}, name: {{ .Release.Name }}-controller, port: 6443}
  # The controller makes its key at each start, so that no Secret holds one.
  insecureSkipTLSVerify: true
{{- end }}
{{- end }}
