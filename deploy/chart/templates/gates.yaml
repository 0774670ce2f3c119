{{- if and .Values.servers.service (include "cloister.drains" .) }}
{{- $name := printf "%s-%s-gates" .Release.Namespace .Release.Name }}
{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace .Release.Name }}
{{ include "cloister.account" (dict "root" . "component" "server" "rules" (include "cloister.gateRules" . | fromYamlArray)) }}
---
# RBAC cannot say "its own pod", or "this release's servers".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}}
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: ours
      expression: request.userInfo.username in ["{{ $account }}-server", "{{ $account }}-controller"]
  validations:
    - message: a server may set only its own gate, and the controller only those of its servers
      expression: >-
        request.userInfo.username.endsWith("-server")
        ? request.userInfo.extra["authentication.kubernetes.io/pod-name"] == [object.metadata.name]
        : oldObject.spec.serviceAccountName == "{{ .Release.Name }}-server"
    - message: they may not change a pod's labels, addresses or phase
      expression: >-
        object.metadata.labels == oldObject.metadata.labels &&
        object.status.?podIPs == oldObject.status.?podIPs &&
        object.status.?phase == oldObject.status.?phase
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $name }}}
spec: {policyName: {{ $name }}, validationActions: [Deny]}
{{- end }}
