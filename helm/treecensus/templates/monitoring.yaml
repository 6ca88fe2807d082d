{{- if .Values.monitoring.enabled }}
{{- $labels := merge dict .Values.monitoring.labels (include "treecensus.labels" . | fromYaml) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: treecensus, labels: {{ toJson $labels }}}
spec:
  selector: {matchLabels: {{ include "treecensus.selectorLabels" "dashboard" }}}
  endpoints:
    - port: http
      interval: 60s
      scrapeTimeout: 50s
      {{- with .Values.services.loginSecret }}
      basicAuth:
        username: {name: {{ quote . }}, key: username}
        password: {name: {{ quote . }}, key: password}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: treecensus, labels: {{ toJson $labels }}}
spec: {{ .Files.Get "services/alerts.yaml" | fromYaml | toJson }}
---
apiVersion: v1
kind: ConfigMap
{{- /* Grafana's sidecar loads ConfigMaps with this label. */}}
metadata: {name: treecensus-grafana, labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}}
data:
  treecensus.json: {{ .Files.Get "services/grafana.json" | toJson }}
{{- end }}
