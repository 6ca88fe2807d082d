apiVersion: v1
kind: ConfigMap
metadata:
  name: treecensus-semaphores
  labels: {{- include "treecensus.labels" . | nindent 4 }}
data:
  {{- range $key, $limit := .Values.limits }}
  {{ $key }}: {{ $limit | int | quote }}
  {{- end }}
---
{{- $env := dict "TREECENSUS_STORE" (include "treecensus.storeUrl" .) }}
{{- $_ := set $env "AWS_DEFAULT_REGION" .Values.store.region }}
{{- $_ := set $env "AWS_ENDPOINT_URL" (ternary "http://treecensus-s3:8333" .Values.store.endpoint .Values.dev.s3.enabled) }}
{{- $_ := set $env "TREECENSUS_LOG_FORMAT" "json" }}
{{- /* A pod uses its own access keys or workload identity, and must not fall back to the node's IAM role. */}}
{{- $_ := set $env "AWS_EC2_METADATA_DISABLED" "true" }}
{{- $_ := set $env "CPL_AWS_AUTODETECT_EC2" "NO" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: treecensus-environment
  labels: {{- include "treecensus.labels" . | nindent 4 }}
data:
  {{- range $key, $value := merge dict .Values.workers.env $env }}
  {{- if $value }}
  {{ $key | quote }}: {{ $value | quote }}
  {{- end }}
  {{- end }}
