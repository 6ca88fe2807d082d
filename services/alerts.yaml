# Prometheus rules for the metrics of `treecensus serve`. The chart installs them as a PrometheusRule.
groups:
  - name: treecensus
    rules:
      - alert: TreecensusRunStalled
        # Unfinished tiles are not blocked by a failure, and no worker has reported activity. A run
        # that has been inactive for 24 hours is treated as abandoned.
        expr: |
          (time() - treecensus_run_last_activity_timestamp_seconds > 30 * 60 < 24 * 3600)
          and on (run) treecensus_run_unfinished_tiles > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No worker of run {{ $labels.run }} has reported activity for 30 minutes."
      - alert: TreecensusTilesStalled
        expr: sum by (run) (treecensus_tiles{state="stalled"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} tiles of {{ $labels.run }} lost their worker, and were not retried."
      - alert: TreecensusFailureRate
        expr: |
          sum by (run) (treecensus_recent_attempts{outcome="failed"})
            / sum by (run) (treecensus_recent_attempts) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the last hour's attempts of {{ $labels.run }} failed."
      - alert: TreecensusBlind
        expr: absent(treecensus_unreadable_runs) or treecensus_unreadable_runs > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The dashboard is down, or cannot read a run, so the other alerts may not fire.
