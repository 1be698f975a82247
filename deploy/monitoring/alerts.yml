# Prometheus rules: list this file under rule_files, or put `groups` in a PrometheusRule's spec.
groups:
  - name: commd
    rules:
      - alert: CommdRankStuck
        # Ranks drift apart for minutes while they compile, and the default deadline is 10 minutes.
        expr: commd_rank_late == 1 and changes(commd_operations_total[2m]) == 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: Rank {{ $labels.rank }} of buffer {{ $labels.buffer }} keeps its peers waiting
          action: commctl --namespace {{ $labels.buffer_namespace }} describe {{ $labels.buffer }}

      - alert: CommdRankSlow
        expr: rate(commd_rank_delay_seconds_total[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Buffer {{ $labels.buffer }} waits for rank {{ $labels.rank }} alone {{ $value | humanizePercentage }} of the time
          action: commctl --namespace {{ $labels.buffer_namespace }} trace {{ $labels.buffer }} > trace.json

      - alert: CommdFaults
        expr: increase(commd_faults_total{cause!~"destroyed|reset"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: A buffer failed, with the cause {{ $labels.cause }}
          action: The daemon's log names the buffer and the rank.

      - alert: CommdBufferFailed
        expr: commd_buffer_state{state="failed"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Buffer {{ $labels.buffer }} has failed, and nobody has reset it
          action: commctl --namespace {{ $labels.buffer_namespace }} dump {{ $labels.buffer }}

      - alert: CommdDeviceQuota
        expr: commd_device_used_bytes / commd_device_limit_bytes > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} is at {{ $value | humanizePercentage }} of its quota"
          action: Free a buffer, or raise limits.bytes_per_device.

      - alert: CommdUserQuota
        expr: commd_user_used_bytes / commd_user_limit_bytes > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: uid {{ $labels.uid }} is at {{ $value | humanizePercentage }} of its quota
          action: Free a buffer, or raise limits.bytes_per_uid or that user's max_bytes.

      - alert: CommdMemoryPinned
        expr: commd_device_pinned_bytes > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Workers still hold {{ $value | humanize1024 }}B that no buffer uses
          action: Stop the workers on {{ $labels.device }} that were masked or whose buffer was destroyed.
