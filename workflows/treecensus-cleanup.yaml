# Generated from src/treecensus/runners/argo/templates.py by `make workflows`.
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: treecensus-cleanup
  annotations:
    workflows.argoproj.io/description: Waits, without a pod, until a run's workflow has terminated, and then deletes its unfinished child workflows. Submitted by the run's workflow.
spec:
  entrypoint: cleanup
  arguments:
    parameters:
    - name: name
      description: The run's name
    - name: parent
      description: The name of the run's workflow
  podGC:
    deleteDelayDuration: 60s
    strategy: OnPodCompletion
  podMetadata:
    labels:
      treecensus/run: '{{workflow.parameters.name}}'
  securityContext:
    fsGroup: 10001
    runAsGroup: 10001
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile:
      type: RuntimeDefault
  serviceAccountName: treecensus-worker
  synchronization:
    mutexes:
    - name: treecensus-of-{{workflow.parameters.parent}}
  ttlStrategy:
    secondsAfterSuccess: 0
  workflowMetadata:
    labelsFrom:
      treecensus/run:
        expression: workflow.parameters.name
  templates:
  - name: cleanup
    metadata:
      labels:
        treecensus/step: cleanup
    resource:
      action: delete
      flags:
      - workflows
      - --selector
      - treecensus/parent={{workflow.parameters.parent}},workflows.argoproj.io/completed!=true
    retryStrategy:
      backoff:
        cap: 2m
        duration: 10s
        factor: '2'
      expression: not (lastRetry.message contains 'failure condition')
      limit: '10'
      retryPolicy: Always
    serviceAccountName: treecensus-launcher
