# Prometheus alert rules. The thresholds are a start: set the two for latency from your own traffic.
groups:
  - name: drover
    rules:
      - alert: DroverEngineFailing
        expr: max by (model) (ray_drover_failing) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica of {{ $labels.model }} cannot start its engine.
          description: Run `drover status` for the reason. Drover keeps trying.

      - alert: DroverRequestsFailing
        expr: |
          sum by (model) (rate(ray_drover_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(ray_drover_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail."
          description: Run `drover status`, and read the `code` field in the request log.

      - alert: DroverRequestsRefused
        expr: |
          sum by (model) (rate(ray_drover_requests_total{status="429"}[5m]))
            / sum by (model) (rate(ray_drover_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} get a 429."
          description: The model's queue is full. Under the model `none`, a key is over its limits.

      - alert: DroverEngineRestarting
        expr: sum by (model) (increase(ray_drover_engine_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Engines of {{ $labels.model }} keep crashing or stalling.
          description: The replica's log has each exit code and the engine's last lines.

      - alert: DroverFailovers
        expr: sum by (model) (increase(ray_drover_failovers_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.model }} keep moving to another engine.
          description: Look for lost nodes and crashed engines.

      - alert: DroverSlotsFull
        expr: |
          sum by (model) (avg_over_time(ray_drover_busy_slots[5m]))
            / (sum by (model) (avg_over_time(ray_drover_slots[5m])) > 0) > 0.95
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Nearly every slot of {{ $labels.model }} has been busy for half an hour.
          description: Batch jobs cause this. Otherwise raise `max_replicas` or add nodes.

      - alert: DroverQueueSlow
        expr: |
          histogram_quantile(0.95, sum by (model, le) (rate(ray_drover_queue_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.model }} wait {{ $value | humanizeDuration }} for a slot.
          description: Raise `max_replicas` or `slots`, or add nodes.

      - alert: DroverFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (model, le) (rate(ray_drover_first_token_seconds_bucket[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The first token of {{ $labels.model }} takes {{ $value | humanizeDuration }}.
          description: If the queue is short, the time goes into long prompts that are not cached.
