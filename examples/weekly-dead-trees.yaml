# Maps new imagery in a bucket every Monday. If there is no new imagery, no tile pods are started.
#   kubectl apply -n treecensus -f examples/weekly-dead-trees.yaml
apiVersion: argoproj.io/v1alpha1
kind: CronWorkflow
metadata:
  name: weekly-dead-trees
spec:
  schedules: ["0 3 * * 1"]
  timezone: America/Los_Angeles
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  workflowSpec:
    workflowTemplateRef:
      name: treecensus-dead-trees
    arguments:
      parameters:
        - {name: name, value: sierra}
        - {name: imagery, value: "s3://my-bucket/flights"}
