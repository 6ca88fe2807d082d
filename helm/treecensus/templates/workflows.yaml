{{- $stepNames := list "all" }}
{{- range $path, $_ := .Files.Glob "workflows/*.yaml" }}
{{- $document := $.Files.Get $path | fromYaml }}
{{- $_ := set $document.metadata "labels" (include "treecensus.labels" $ | fromYaml) }}
{{- range $document.spec.templates }}
  {{- if .container }}
    {{- include "treecensus.applyValuesToTemplate" (list $ .) }}
    {{- $stepNames = append $stepNames .name }}
  {{- end }}
  {{- with .retryStrategy }}{{ $_ := set .backoff "duration" $.Values.backoff }}{{ end }}
{{- end }}
{{- range $document.spec.arguments.parameters }}
  {{- /* A CPU processes far fewer pixels than a GPU in the same time, so reduce group_gpx. */}}
  {{- if and (eq .name "group_gpx") (not $.Values.gpu.enabled) }}{{ $_ := set . "value" "5" }}{{ end }}
{{- end }}
---
{{ toYaml $document }}
{{- end }}
{{- range keys .Values.steps }}
  {{- if not (has . $stepNames) }}
    {{- fail (printf "steps.%s names no step. Valid step names: %s" . (uniq $stepNames | join ", ")) }}
  {{- end }}
{{- end }}
