{{- /* `helm test` checks connectivity to the store and database. Pods retry, since a new Service is not routable at once. */}}
{{- $hookAnnotations := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" | toJson }}
{{- if include "treecensus.storeUrl" . }}
{{- $probe := "import os, uuid; from treecensus.io.store import Store; store, payload = Store(os.environ['TREECENSUS_STORE']), uuid.uuid4().bytes; store.write('.probe', payload); assert store.read('.probe') == payload and '.probe' in store.list_sizes('')" }}
apiVersion: v1
kind: Pod
metadata: {name: treecensus-test-store, annotations: {{ $hookAnnotations }}}
spec:
  restartPolicy: OnFailure
  activeDeadlineSeconds: 240
  {{- include "treecensus.stepPodSpec" (list . "list" (dict "name" "test" "command" (list "python" "-c" $probe))) | trim | nindent 2 }}
{{- end }}
{{- with include "treecensus.databaseSecret" . }}
---
apiVersion: v1
kind: Pod
metadata: {name: treecensus-test-database, annotations: {{ $hookAnnotations }}}
spec:
  restartPolicy: OnFailure
  activeDeadlineSeconds: 240
  automountServiceAccountToken: false
  securityContext: {{ include "treecensus.podSecurityContext" 999 }}
  containers:
    - name: test
      image: {{ quote $.Values.dev.database.image }}
      # Fails with a division by zero if the PostGIS extension is not available.
      command: [psql, --command, "select 1 / count(*) from pg_available_extensions where name = 'postgis'"]
      envFrom: [{secretRef: {name: {{ quote . }}}}]
      securityContext: {{ include "treecensus.containerSecurityContext" . }}
{{- end }}
