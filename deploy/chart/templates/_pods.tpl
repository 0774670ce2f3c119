{{/* Most of these take a dict with `root`, the chart's context. */}}

{{- define "cloister.selector" -}}
app.kubernetes.io/name: cloister
app.kubernetes.io/instance: {{ quote .root.Release.Name }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "cloister.metadata" -}}
name: {{ .root.Release.Name }}-{{ .name | default .component }}
namespace: {{ .root.Release.Namespace }}
labels: {{- include "cloister.selector" . | nindent 2 }}
{{- end }}

{{- define "cloister.scrape" -}}
prometheus.io/scrape: "true"
prometheus.io/port: "9090"
{{- end }}

{{/* What every pod has. `groups` are further ones for its user. */}}
{{- define "cloister.pod" -}}
automountServiceAccountToken: {{ .token | default false }}
enableServiceLinks: false
{{- with .root.Values.images.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
  {{- with .groups }}
  supplementalGroups: {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "cloister.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* A container that runs `cloister` with `args`. */}}
{{- define "cloister.tool" -}}
name: {{ .name }}
image: {{ required "set images.tools; `make image` builds it" .root.Values.images.tools | quote }}
imagePullPolicy: {{ .root.Values.images.pullPolicy }}
args: {{ toJson .args }}
securityContext: {{- include "cloister.confined" . | nindent 2 }}
resources: {requests: {cpu: 10m, memory: 24Mi}}
{{- if .s3 }}
envFrom:
  - secretRef: {name: {{ required "set s3.secret" .root.Values.s3.secret | quote }}}
{{- end }}
{{- end }}

{{- define "cloister.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "cloister.metadata" . | nindent 2 }}
spec:
  type: {{ .type | default "ClusterIP" }}
  selector: {{- include "cloister.selector" . | nindent 4 }}
  ports:
    {{- range $name, $port := .ports }}
    - {name: {{ $name }}, port: {{ $port }}}
    {{- end }}
{{- end }}

{{/* For the replicas of a Deployment: one at a time is away, and they keep to different nodes. */}}
{{- define "cloister.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "cloister.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "cloister.selector" . | nindent 6 }}
{{- end }}

{{- define "cloister.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "cloister.selector" . | nindent 8 }}
{{- end }}

{{/* A service account that may do `rules` in this namespace. */}}
{{- define "cloister.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "cloister.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "cloister.metadata" . | nindent 2 }}
rules: {{ toJson .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "cloister.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .root.Release.Name }}-{{ .component }}}
subjects:
  - {kind: ServiceAccount, name: {{ .root.Release.Name }}-{{ .component }}, namespace: {{ .root.Release.Namespace }}}
{{- end }}

{{- define "cloister.gateRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
{{- end }}
