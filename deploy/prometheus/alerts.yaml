# Every gateway reports the same numbers for a queue, hence `max`.
# A queue with no worker and no request has scaled to zero, which is no fault.
groups:
  - name: llmbus
    rules:
      - alert: LlmbusGatewayMissing
        expr: absent(llmbus_queue_up)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No gateway can be scraped, so no queue's backlog is watched.
          description: Check the gateway's pods, and the API key that Prometheus sends.

      - alert: LlmbusRedisUnreachable
        expr: max by (queue) (llmbus_queue_up) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No gateway can read queue {{ $labels.queue }}.
          description: The gateway's log has Redis's error.

      # A dead worker's requests count as running until another worker takes them over.
      - alert: LlmbusNoWorker
        expr: |
          max by (queue) (llmbus_queue_waiting + llmbus_queue_running) > 0
          and max by (queue) (llmbus_queue_workers) == 0
        for: 10m # longer than a start from zero
        labels:
          severity: critical
        annotations:
          summary: Queue {{ $labels.queue }} has {{ $value }} requests and no worker.
          description: Check the scaler, and look for workers that are pending or restarting.

      - alert: LlmbusRequestsWaitLong
        expr: |
          max by (queue) (llmbus_queue_oldest_waiting_seconds) > 120
          and max by (queue) (llmbus_queue_workers) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A request in queue {{ $labels.queue }} has waited {{ $value | humanizeDuration }}.
          description: The workers do not keep up. Allow more of them, or send less.

      # The other error codes are the caller's mistakes.
      - alert: LlmbusRequestsFail
        expr: |
          sum by (queue) (rate(llmbus_errors_total{code=~"internal|overloaded|timeout"}[5m]))
          / sum by (queue) (rate(llmbus_request_duration_seconds_count[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of queue {{ $labels.queue }}'s requests fail."
          description: The workers log each request's outcome.

      - alert: LlmbusDeadLetters
        expr: max by (queue) (llmbus_queue_dead_letters) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Queue {{ $labels.queue }} holds {{ $value }} requests on which workers died.
          description: See `llmbus dead list`. This ends when they are retried or dropped.
