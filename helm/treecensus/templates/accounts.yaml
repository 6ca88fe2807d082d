{{- $argoApiGroups := list "argoproj.io" }}
{{- /* The only permissions that the Argo executor requires. */}}
{{- $taskResultsRule := dict "apiGroups" $argoApiGroups "resources" (list "workflowtaskresults") "verbs" (list "create" "patch") }}
{{- $workflowsRule := dict "apiGroups" $argoApiGroups "resources" (list "workflows") "verbs" (list "create" "get" "list" "watch" "patch" "delete") }}
{{- $userRules := list $workflowsRule
      (dict "apiGroups" $argoApiGroups "resources" (list "workflows") "verbs" (list "update"))
      (dict "apiGroups" $argoApiGroups "resources" (list "workflowtemplates") "verbs" (list "get" "list"))
      (dict "apiGroups" (list "") "resources" (list "pods" "pods/log") "verbs" (list "get" "list" "watch")) }}
{{- if .Values.dask.enabled }}
  {{- $userRules = concat $userRules (list
      (dict "apiGroups" (list "kubernetes.dask.org") "resources" (list "daskclusters" "daskworkergroups") "verbs" (list "create" "get" "list" "delete"))
      (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list "treecensus-dask") "verbs" (list "get" "list"))
      (dict "apiGroups" (list "") "resources" (list "services") "verbs" (list "get" "list"))
      (dict "apiGroups" (list "") "resources" (list "pods/portforward") "verbs" (list "create" "get"))) }}
{{- end }}
{{- range $account, $rules := dict "worker" (list $taskResultsRule) "launcher" (list $taskResultsRule $workflowsRule) "user" $userRules }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: treecensus-{{ $account }}
  labels: {{- include "treecensus.labels" $ | nindent 4 }}
  {{- if eq $account "worker" }}
  annotations: {{ toJson $.Values.workers.serviceAccountAnnotations }}
  {{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: treecensus-{{ $account }}
  labels: {{- include "treecensus.labels" $ | nindent 4 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: treecensus-{{ $account }}
  labels: {{- include "treecensus.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: treecensus-{{ $account }}}
subjects:
  - {kind: ServiceAccount, name: treecensus-{{ $account }}, namespace: {{ quote $.Release.Namespace }}}
  {{- if eq $account "user" }}
  {{- range $.Values.users }}
  - {{ toJson . }}
  {{- end }}
  {{- end }}
{{- end }}
