{{- $values := .Values }}
{{- if and $values.dev.s3.enabled (or $values.store.endpoint $values.store.secret) }}
  {{- fail "dev.s3.enabled=true conflicts with store.endpoint and store.secret: dev.s3 brings its own endpoint and credentials. Set dev.s3.enabled=false to use them." }}
{{- end }}
{{- if and $values.dev.database.enabled $values.database.secret }}
  {{- fail "dev.database.enabled=true conflicts with database.secret: dev.database generates its credentials. Set dev.database.enabled=false to use database.secret." }}
{{- end }}
{{- range keys $values.workers.env }}
  {{- if regexMatch "(?i)(SECRET|PASSWORD|TOKEN|_KEY)(_ACCESS_KEY)?$" . }}
    {{- fail (printf "workers.env is stored in a ConfigMap. Put %s in a Secret, and list the Secret in workers.secrets." .) }}
  {{- end }}
{{- end }}
{{- if and (or $values.ingress.enabled $values.monitoring.enabled) (not (include "treecensus.dashboardEnabled" .)) }}
  {{- fail "ingress.enabled and monitoring.enabled require the dashboard: set store.url and services.enabled=true." }}
{{- end }}
{{- if $values.ingress.enabled }}
  {{- if not (or $values.services.loginSecret $values.services.public) }}
    {{- fail "Imagery may be licensed. ingress.enabled=true requires services.loginSecret, or services.public=true, which excludes the imagery." }}
  {{- end }}
  {{- if not $values.ingress.host }}
    {{- fail "ingress.enabled=true requires ingress.host." }}
  {{- end }}
  {{- if and $values.services.loginSecret (not (or $values.ingress.tlsSecret $values.ingress.tlsUpstream)) }}
    {{- fail "The password in services.loginSecret would be sent unencrypted. Set ingress.tlsSecret or ingress.tlsUpstream=true." }}
  {{- end }}
{{- end }}
{{- if eq $values.profile "production" }}
  {{- if or $values.dev.s3.enabled $values.dev.database.enabled }}
    {{- fail "profile=production requires dev.s3.enabled=false and dev.database.enabled=false: they are single pods without backups. Use managed services." }}
  {{- end }}
  {{- if not $values.store.url }}
    {{- fail "profile=production needs store.url, the S3 URL for the results." }}
  {{- end }}
  {{- if hasPrefix "localhost/" $values.image.repository }}
    {{- fail (printf "profile=production requires image.repository to name a published repository, got %s." $values.image.repository) }}
  {{- end }}
{{- end }}
