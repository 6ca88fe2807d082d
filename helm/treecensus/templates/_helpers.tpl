{{- define "treecensus.labels" -}}
app.kubernetes.io/name: treecensus
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "treecensus.storeUrl" -}}
{{ .Values.store.url | default (ternary "s3://treecensus" "" .Values.dev.s3.enabled) }}
{{- end }}

{{- define "treecensus.storeSecret" -}}
{{ ternary "treecensus-s3" .Values.store.secret .Values.dev.s3.enabled }}
{{- end }}

{{- define "treecensus.databaseSecret" -}}
{{ ternary "treecensus-database" .Values.database.secret .Values.dev.database.enabled }}
{{- end }}

{{/* Return a non-empty string if the dashboard is deployed. */}}
{{- define "treecensus.dashboardEnabled" -}}
{{ if .Values.services.enabled }}{{ include "treecensus.storeUrl" . }}{{ end }}
{{- end }}

{{- define "treecensus.selectorLabels" -}}
{{ dict "app.kubernetes.io/name" "treecensus" "app.kubernetes.io/component" . | toJson }}
{{- end }}

{{/* Security contexts for the `restricted` Pod Security Standard. podSecurityContext takes a UID. */}}
{{- define "treecensus.podSecurityContext" -}}
{runAsNonRoot: true, runAsUser: {{ . }}, runAsGroup: {{ . }}, fsGroup: {{ . }}, seccompProfile: {type: RuntimeDefault}}
{{- end }}

{{- define "treecensus.containerSecurityContext" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{/* Reuse a Secret's value across upgrades, or generate one. Arguments: root context, Secret name, key. */}}
{{- define "treecensus.getOrGenerateSecret" -}}
{{- $root := index . 0 }}
{{- $existingSecret := lookup "v1" "Secret" $root.Release.Namespace (index . 1) | default dict }}
{{- dig "data" (index . 2) (randAlphaNum 32 | b64enc) $existingSecret | b64dec }}
{{- end }}
