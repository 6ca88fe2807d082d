{{- if include "treecensus.dashboardEnabled" . }}
{{- $values := .Values }}
{{- $services := $values.services }}
{{- $databaseSecret := include "treecensus.databaseSecret" . }}
{{- $serveArguments := list "serve" "--host=0.0.0.0" (printf "--core-hour-usd=%v" $services.coreHourUsd) (printf "--gpu-hour-usd=%v" $services.gpuHourUsd) }}
{{- if $services.public }}{{ $serveArguments = append $serveArguments "--public" }}
{{- else if not $services.loginSecret }}{{ $serveArguments = append $serveArguments "--private-network" }}{{ end }}
{{- with $services.argoUrl }}{{ $serveArguments = append $serveArguments (printf "--argo-url=%s/workflows/%s" (trimSuffix "/" .) $.Release.Namespace) }}{{ end }}
{{- $commands := dict "dashboard" $serveArguments }}
{{- if $databaseSecret }}{{ $commands = dict "dashboard" (append $serveArguments "--database") "indexer" (list "index" "--follow") }}{{ end }}
{{- range $name, $arguments := $commands }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: treecensus-{{ $name }}
  labels: {{- include "treecensus.labels" $ | nindent 4 }}
spec:
  selector: {matchLabels: {{ include "treecensus.selectorLabels" $name }}}
  template:
    metadata:
      labels: {{ include "treecensus.selectorLabels" $name }}
      annotations: {treecensus/settings: {{ list $values.store $values.workers.env | toJson | sha256sum | quote }}}
    spec:
      serviceAccountName: {{ quote $services.serviceAccount }}
      automountServiceAccountToken: false
      # The dashboard and the indexer have no state to flush on shutdown.
      terminationGracePeriodSeconds: 10
      securityContext: {{ include "treecensus.podSecurityContext" 10001 }}
      nodeSelector: {{ toJson $services.nodeSelector }}
      tolerations: {{ toJson $services.tolerations }}
      volumes: {{ prepend $values.workers.volumes (dict "name" "scratch" "emptyDir" dict) | toJson }}
      containers:
        - name: {{ $name }}
          image: {{ printf "%s-services:%s" $values.image.repository ($values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          command: [treecensus]
          args: {{ toJson $arguments }}
          envFrom:
            - configMapRef: {name: treecensus-environment}
            {{- range list ($services.storeSecret | default (include "treecensus.storeSecret" $)) $databaseSecret | compact }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          resources:
            requests: {cpu: 50m, memory: 512Mi}
            limits: {memory: {{ $services.memoryGiB }}Gi}
          securityContext: {{ include "treecensus.containerSecurityContext" $ }}
          volumeMounts: {{ prepend $values.workers.volumeMounts (dict "name" "scratch" "mountPath" "/tmp") | toJson }}
          {{- if eq $name "dashboard" }}
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10, periodSeconds: 30}
          {{- with $services.loginSecret }}
          env:
            - {name: LOGIN_USER, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}}
            - {name: LOGIN_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
            - {name: TREECENSUS_LOGIN, value: "$(LOGIN_USER):$(LOGIN_PASSWORD)"}
          {{- end }}
          {{- end }}
{{- end }}
{{- $dashboardLabels := include "treecensus.selectorLabels" "dashboard" }}
{{- $metadata := dict "name" "treecensus-dashboard" "labels" (merge (fromJson $dashboardLabels) (include "treecensus.labels" . | fromYaml)) }}
---
apiVersion: v1
kind: Service
metadata: {{ toJson $metadata }}
spec:
  type: ClusterIP
  selector: {{ $dashboardLabels }}
  ports: [{name: http, port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ toJson $metadata }}
spec:
  podSelector: {matchLabels: {{ $dashboardLabels }}}
  ingress:
    - ports: [{port: 8000}]
      {{- /* With an ingress, allow any source: the server enforces access control, and a cloud load balancer has no namespace. */}}
      {{- if not $values.ingress.enabled }}
      from:
        - podSelector: {}
        {{- if $values.monitoring.enabled }}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $values.monitoring.namespace }}}}
        {{- end }}
      {{- end }}
{{- with $values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{ merge (dict "annotations" .annotations) $metadata | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths: [{path: /, pathType: Prefix, backend: {service: {name: treecensus-dashboard, port: {name: http}}}}]
{{- end }}
{{- end }}
{{- end }}
