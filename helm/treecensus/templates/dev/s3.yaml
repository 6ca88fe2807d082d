{{- if .Values.dev.s3.enabled }}
{{- $secret := dict }}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
  {{- $_ := set $secret . (include "treecensus.getOrGenerateSecret" (list $ "treecensus-s3" .)) }}
{{- end }}
{{- /* SeaweedFS reads its only credentials from those variables, and creates a bucket on the first write. */}}
{{- $command := list "weed" "server" "-dir=/data" "-ip=127.0.0.1" "-s3" "-s3.ip.bind=0.0.0.0" "-s3.port.iceberg=0"
      "-master.telemetry=false" "-master.volumeSizeLimitMB=1024" "-volume.max=0" }}
{{- include "treecensus.devServer" (dict "root" . "name" "s3" "values" .Values.dev.s3 "user" 1000 "port" 8333 "secret" $secret "command" $command) }}
{{- end }}
