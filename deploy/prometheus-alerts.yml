# Example rules for nodes that run with --listen and are scraped as the job "pgchime".
# They watch the scheduler. Alerts about single jobs are rows in the database.
groups:
  - name: pgchime
    rules:
      - alert: PgchimeNoNodeReady
        expr: absent(pgchime_ready == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No pgchime node is firing jobs.
          description: /readyz on each node gives its reason.

      - alert: PgchimeNodeNotReady
        expr: pgchime_ready == 0 or up{job="pgchime"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is down or not firing jobs."

      - alert: PgchimeSlotsMissed
        expr: sum(increase(pgchime_runs_total{status="missed"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Slots were recorded as missed.
          description: chime.gaps lists them, and `pgchime why JOB` gives the cause.

      - alert: PgchimeRunsFailing
        expr: >
          sum(rate(pgchime_runs_total{status=~"failed|timed_out|lost"}[15m]))
          / sum(rate(pgchime_runs_total{status=~"succeeded|failed|timed_out|lost"}[15m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of runs fail."

      - alert: PgchimeRunsLate
        expr: histogram_quantile(0.99, sum by (le) (rate(pgchime_run_lateness_seconds_bucket[10m]))) > 15
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The latest 1% of runs start over {{ $value | humanizeDuration }} after their slot."

      - alert: PgchimeBacklog
        expr: min_over_time(pgchime_backlog[10m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Due work keeps waiting for room on {{ $labels.instance }}."
          description: Raise --sql-connections, add a node, or spread the slots with jitter.

      # Leave out these two behind a transaction pooler, where notifications never arrive.
      - alert: PgchimeNotListening
        expr: pgchime_listening == 0 and pgchime_ready == 1
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} gets no notifications, so it finds edits by polling."

      - alert: PgchimeDrift
        expr: increase(pgchime_reconcile_drifts_total[1h]) > 3
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} keeps finding edits that nothing announced."
          description: "`pgchime doctor` checks the triggers and notifications."
