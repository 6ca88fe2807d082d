{{/*
Apply the chart's values to a container template from workflows/, in place. Arguments: root context, template.
Dask worker pods are derived from the same templates, so every value applies to both runners.
*/}}
{{- define "treecensus.applyValuesToTemplate" -}}
{{- $root := index . 0 }}
{{- $values := $root.Values }}
{{- $template := index . 1 }}
{{- $container := $template.container }}
{{- $requests := $container.resources.requests }}

{{- $usesGpu := and $values.gpu.enabled (hasKey $container.resources "limits") }}
{{- $pool := ternary "gpu" "cpu" $usesGpu }}
{{- $_ := set $template.metadata.labels "treecensus/pool" $pool }}
{{- $_ := set $template "nodeSelector" (get $values $pool).nodeSelector }}
{{- $_ := set $template "tolerations" (get $values $pool).tolerations }}
{{- $_ := set $container.resources "limits" (ternary (dict $values.gpu.resource "1") dict $usesGpu) }}
{{- $tag := $values.image.tag | default $root.Chart.AppVersion }}
{{- $_ := set $container "image" (printf "%s-%s:%s" $values.image.repository $pool $tag) }}
{{- $_ := set $container "imagePullPolicy" $values.image.pullPolicy }}

{{- $env := list }}
{{- range $container.env }}
  {{- if and (eq .name "TREECENSUS_DEVICE") (not $usesGpu) }}{{ $_ := set . "value" "cpu" }}{{ end }}
  {{- if not (hasKey $values.workers.env .name) }}{{ $env = append $env . }}{{ end }}
{{- end }}
{{- $_ := set $container "env" $env }}
{{- $envFrom := list (dict "configMapRef" (dict "name" "treecensus-environment")) }}
{{- range prepend $values.workers.secrets (include "treecensus.storeSecret" $root) | compact }}
  {{- $envFrom = append $envFrom (dict "secretRef" (dict "name" .)) }}
{{- end }}
{{- $_ := set $container "envFrom" $envFrom }}

{{- $stepOverrides := merge dict (get $values.steps $template.name | default dict) ($values.steps.all | default dict) }}
{{- with $stepOverrides.cores }}{{ $_ := set $requests "cpu" (toString .) }}{{ end }}
{{- with $stepOverrides.hours }}{{ $_ := set $template "activeDeadlineSeconds" (mul . 3600) }}{{ end }}
{{- with $stepOverrides.memoryGiB }}{{ $_ := set (last $template.inputs.parameters) "default" (toString .) }}{{ end }}
{{- with $stepOverrides.scratchGiB }}
  {{- $_ := set $requests "ephemeral-storage" (printf "%vGi" .) }}
  {{- $_ := set (first $template.volumes).emptyDir "sizeLimit" (printf "%vGi" .) }}
{{- end }}
{{- $_ := set $template "volumes" (concat $template.volumes $values.workers.volumes) }}
{{- $_ := set $container "volumeMounts" (concat $container.volumeMounts $values.workers.volumeMounts) }}
{{- end }}

{{/* Render a step's template as a pod spec, from the workflow where it requests the most memory and then the most CPU.
Arguments: root context, step name, container overrides. */}}
{{- define "treecensus.stepPodSpec" -}}
{{- $root := index . 0 }}
{{- $spec := dict }}
{{- $template := dict }}
{{- $largestSize := "" }}
{{- range $path, $_ := $root.Files.Glob "workflows/*.yaml" }}
  {{- $workflow := $root.Files.Get $path | fromYaml }}
  {{- range $workflow.spec.templates }}{{ if eq .name (index $ 1) }}
    {{- $size := printf "%06d %06d" (int (last .inputs.parameters).default) (int .container.resources.requests.cpu) }}
    {{- if gt $size $largestSize }}{{ $largestSize = $size }}{{ $spec = $workflow.spec }}{{ $template = . }}{{ end }}
  {{- end }}{{ end }}
{{- end }}
{{- include "treecensus.applyValuesToTemplate" (list $root $template) }}
{{- $container := merge dict (index . 2) (omit $template.container "command" "args") }}
{{- $memory := printf "%sGi" (last $template.inputs.parameters).default }}
{{- $_ := set $container.resources.requests "memory" $memory }}
{{- $_ := set $container.resources.limits "memory" $memory }}
serviceAccountName: {{ $spec.serviceAccountName }}
securityContext: {{ toJson $spec.securityContext }}
containers: [{{ toJson $container }}]
{{ pick $template "nodeSelector" "tolerations" "volumes" | toYaml }}
{{- end }}
