# For `promtool test rules`.
rule_files: [../../../deploy/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: only a late rank that has stopped counts as stuck
    interval: 1m
    input_series:
      - {series: 'commd_rank_late{buffer_namespace="n",buffer="tp",rank="0"}', values: 1x10}
      - {series: 'commd_operations_total{buffer_namespace="n",buffer="tp",rank="0"}', values: 0+5x10}
      - {series: 'commd_rank_late{buffer_namespace="n",buffer="tp",rank="1"}', values: 1x10}
      - {series: 'commd_operations_total{buffer_namespace="n",buffer="tp",rank="1"}', values: 7x10}
      - {series: 'commd_rank_late{buffer_namespace="n",buffer="idle",rank="0"}', values: 0x10}
      - {series: 'commd_operations_total{buffer_namespace="n",buffer="idle",rank="0"}', values: 7x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: CommdRankStuck}
      - eval_time: 6m
        alertname: CommdRankStuck
        exp_alerts:
          - exp_labels: {severity: warning, buffer_namespace: "n", buffer: tp, rank: "1"}
            exp_annotations:
              summary: Rank 1 of buffer tp keeps its peers waiting
              action: commctl --namespace n describe tp

  - name: a rank is slow if it keeps costing a tenth of the time, and not for one stall
    interval: 1m
    input_series:
      - {series: 'commd_rank_delay_seconds_total{buffer_namespace="n",buffer="tp",rank="0"}', values: 0+3x20}
      - {series: 'commd_rank_delay_seconds_total{buffer_namespace="n",buffer="tp",rank="1"}', values: 0+15x20}
      - {series: 'commd_rank_delay_seconds_total{buffer_namespace="n",buffer="tp",rank="2"}', values: 0 0 120x18}
    alert_rule_test:
      - {eval_time: 9m, alertname: CommdRankSlow}
      - eval_time: 16m
        alertname: CommdRankSlow
        exp_alerts:
          - exp_labels: {severity: warning, buffer_namespace: "n", buffer: tp, rank: "1"}
            exp_annotations:
              summary: Buffer tp waits for rank 1 alone 25% of the time
              action: commctl --namespace n trace tp > trace.json

  - name: a fault alerts for a while, unless an operator caused it
    interval: 1m
    input_series:
      - {series: 'commd_faults_total{cause="rank_lost"}', values: 0 0 1x20}
      - {series: 'commd_faults_total{cause="destroyed"}', values: 0 0 1x20}
      - {series: 'commd_buffer_state{buffer_namespace="n",buffer="tp",state="failed"}', values: _ _ 1x20}
    alert_rule_test:
      - eval_time: 3m
        alertname: CommdFaults
        exp_alerts:
          - exp_labels: {severity: warning, cause: rank_lost}
            exp_annotations:
              summary: A buffer failed, with the cause rank_lost
              action: The daemon's log names the buffer and the rank.
      - {eval_time: 15m, alertname: CommdFaults}
      - {eval_time: 3m, alertname: CommdBufferFailed}
      - eval_time: 5m
        alertname: CommdBufferFailed
        exp_alerts:
          - exp_labels: {severity: critical, buffer_namespace: "n", buffer: tp, state: failed}
            exp_annotations:
              summary: Buffer tp has failed, and nobody has reset it
              action: commctl --namespace n dump tp

  - name: quotas alert above nine tenths
    interval: 1m
    input_series:
      - {series: 'commd_device_used_bytes{device="a"}', values: 95x20}
      - {series: 'commd_device_limit_bytes{device="a"}', values: 100x20}
      - {series: 'commd_device_used_bytes{device="b"}', values: 85x20}
      - {series: 'commd_device_limit_bytes{device="b"}', values: 100x20}
      - {series: 'commd_device_pinned_bytes{device="b"}', values: 2048x20}
      - {series: 'commd_user_used_bytes{uid="1"}', values: 99x20}
      - {series: 'commd_user_limit_bytes{uid="1"}', values: 100x20}
      - {series: 'commd_user_used_bytes{uid="2"}', values: 999x20}
    alert_rule_test:
      - eval_time: 6m
        alertname: CommdDeviceQuota
        exp_alerts:
          - exp_labels: {severity: warning, device: a}
            exp_annotations:
              summary: a is at 95% of its quota
              action: Free a buffer, or raise limits.bytes_per_device.
      - eval_time: 6m
        alertname: CommdUserQuota
        exp_alerts:
          - exp_labels: {severity: warning, uid: "1"}
            exp_annotations:
              summary: uid 1 is at 99% of its quota
              action: Free a buffer, or raise limits.bytes_per_uid or that user's max_bytes.
      - eval_time: 16m
        alertname: CommdMemoryPinned
        exp_alerts:
          - exp_labels: {severity: warning, device: b}
            exp_annotations:
              summary: Workers still hold 2kiB that no buffer uses
              action: Stop the workers on b that were masked or whose buffer was destroyed.
