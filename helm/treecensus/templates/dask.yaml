{{- if .Values.dask.enabled }}
{{- /* One task per worker: tasks start their own threads. The pod's memory limit applies instead of Dask's. */}}
{{- $workerCommand := list "dask" "worker" "--name=$(DASK_WORKER_NAME)" "--nthreads=1" "--memory-limit=0" "--no-dashboard" }}
{{- $schedulerContainer := dict "name" "scheduler" "command" (list "dask" "scheduler" "--host=0.0.0.0")
      "ports" (list (dict "name" "tcp-comm" "containerPort" 8786) (dict "name" "http-dashboard" "containerPort" 8787))
      "readinessProbe" (dict "httpGet" (dict "port" "http-dashboard" "path" "/health") "periodSeconds" 2) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: treecensus-dask
  labels: {{- include "treecensus.labels" . | nindent 4 }}
data:
  cluster: |
    idleTimeout: {{ .Values.dask.idleSeconds }}
    scheduler:
      spec:
        {{- /* Losing the scheduler ends the run, so it is not scheduled on the preemptible node pool. */}}
        {{- omit (include "treecensus.stepPodSpec" (list . "list" $schedulerContainer) | fromYaml) "nodeSelector" "tolerations" | toYaml | nindent 8 }}
      service:
        type: ClusterIP
        selector: {dask.org/component: scheduler}
        ports:
          - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
          - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
    worker:
      replicas: {{ .Values.dask.workers }}
      spec:
        {{- /* A worker can run any step, so it requests the resources of the largest step. */}}
        {{- include "treecensus.stepPodSpec" (list . "summarize" (dict "name" "worker" "command" (append $workerCommand "--resources=CPU=1"))) | trim | nindent 8 }}
  {{- if .Values.gpu.enabled }}
  gpu-workers: |
    replicas: {{ .Values.dask.gpuWorkers }}
    spec:
      {{- include "treecensus.stepPodSpec" (list . "infer" (dict "name" "worker" "command" (append $workerCommand "--resources=GPU=1"))) | trim | nindent 6 }}
  {{- end }}
---
# Any client that connects to a Dask scheduler can execute code with the workers' store credentials.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: treecensus-dask
  labels: {{- include "treecensus.labels" . | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: dask.org/cluster-name, operator: Exists}]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.dask.operatorNamespace }}}
{{- end }}
