# promtool test rules alerts.test.yml
# In each, the instance `bad` must raise the alert, and the others must not.
rule_files: [alerts.yml]

tests:
  - name: a restart is not an outage
    interval: 1m
    input_series:
      - series: up{instance="bad", job="kvxfer"}
        values: 1x5 0x15
      - series: up{instance="good", job="kvxfer"}
        values: 1x17 0x2
      - series: up{instance="other", job="node"}
        values: 0x20
    alert_rule_test:
      - alertname: KvxferDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, job: kvxfer, severity: critical}
            exp_annotations:
              summary: "bad does not answer, or has not finished starting"

  - name: one wrong checksum is enough
    interval: 1m
    input_series:
      - series: kvxfer_transfers_total{instance="bad", outcome="checksum"}
        values: 0x15 1x4
      - series: kvxfer_transfers_total{instance="good", outcome="checksum"}
        values: 0 1x19
    alert_rule_test:
      - alertname: KvxferWrongBytes
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "A checksum differed at bad: run `kvxfer doctor --to`"

  - name: cancelled transfers and rare failures do not count
    interval: 1m
    input_series:
      - series: kvxfer_transfers_total{instance="bad", outcome="ok"}
        values: 0+90x20
      - series: kvxfer_transfers_total{instance="bad", outcome="peer_lost"}
        values: 0+10x20
      - series: kvxfer_transfers_total{instance="good", outcome="ok"}
        values: 0+500x20
      - series: kvxfer_transfers_total{instance="good", outcome="cancelled"}
        values: 0+500x20
      - series: kvxfer_transfers_total{instance="good", outcome="expired"}
        values: 0+1x20
      - series: kvxfer_transfers_total{instance="idle", outcome="ok"}
        values: 0x20
    alert_rule_test:
      - alertname: KvxferTransfersFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "10% of transfers fail at bad"

  - name: a stall is neither moving nor ending
    interval: 1m
    input_series:
      - series: kvxfer_transfers_in_flight{instance="bad"}
        values: 2x20
      - series: kvxfer_bytes_total{instance="bad"}
        values: 100x20
      - series: kvxfer_transfers_in_flight{instance="moving"}
        values: 2x20
      - series: kvxfer_bytes_total{instance="moving"}
        values: 0+100x20
      - series: kvxfer_transfers_in_flight{instance="ending"}
        values: 2x20
      - series: kvxfer_transfers_total{instance="ending", outcome="expired"}
        values: 0+1x20
      - series: kvxfer_transfers_in_flight{instance="idle"}
        values: 0x20
    alert_rule_test:
      - alertname: KvxferStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "bad has transfers in flight, but none moves or ends"

  - name: the slowest hundredth decides
    interval: 1m
    input_series:
      - series: kvxfer_wire_seconds_bucket{instance="bad", le="1.0"}
        values: 0+950x20
      - series: kvxfer_wire_seconds_bucket{instance="bad", le="2.5"}
        values: 0+1000x20
      - series: kvxfer_wire_seconds_bucket{instance="bad", le="+Inf"}
        values: 0+1000x20
      - series: kvxfer_wire_seconds_bucket{instance="good", le="1.0"}
        values: 0+995x20
      - series: kvxfer_wire_seconds_bucket{instance="good", le="2.5"}
        values: 0+1000x20
      - series: kvxfer_wire_seconds_bucket{instance="good", le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - alertname: KvxferSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "One transfer in 100 is on the wire for over a second at bad"

  - name: a short queue for blocks is normal
    interval: 1m
    input_series:
      - series: kvxfer_waiting_requests{instance="bad"}
        values: 3x20
      - series: kvxfer_waiting_requests{instance="good"}
        values: 0x17 3x2
    alert_rule_test:
      - alertname: KvxferPoolFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Requests wait for blocks at bad: raise --pool-size"

  - name: old refusals are forgotten
    interval: 1m
    input_series:
      - series: kvxfer_refused_peers_total{instance="bad", reason="auth"}
        values: 0+2x20
      - series: kvxfer_refused_peers_total{instance="good", reason="auth"}
        values: 4x20
    alert_rule_test:
      - alertname: KvxferPeersRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, reason: auth, severity: warning}
            exp_annotations:
              summary: "bad turns peers away (auth): its log names them"

  - name: only the failing NIC is named
    interval: 1m
    input_series:
      - series: kvxfer_nic_errors_total{instance="bad", nic="mlx5_1"}
        values: 0x15 1x4
      - series: kvxfer_nic_errors_total{instance="bad", nic="mlx5_0"}
        values: 0x20
    alert_rule_test:
      - alertname: KvxferNicErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, nic: mlx5_1, severity: warning}
            exp_annotations:
              summary: "A queue pair failed on mlx5_1 of bad"

  - name: one reconnect is a peer's restart
    interval: 1m
    input_series:
      - series: kvxfer_reconnects_total{instance="bad"}
        values: 0+1x20
      - series: kvxfer_reconnects_total{instance="good"}
        values: 0x15 1x4
    alert_rule_test:
      - alertname: KvxferReconnecting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "bad keeps building its links again"

  - name: TCP that was asked for is fine
    interval: 1m
    input_series:
      - series: kvxfer_channels{instance="bad", transport="tcp", choice="auto"}
        values: 1x20
      - series: kvxfer_channels{instance="good", transport="tcp", choice="named"}
        values: 1x20
      - series: kvxfer_channels{instance="good", transport="rdma", choice="auto"}
        values: 1x20
    alert_rule_test:
      - alertname: KvxferOnTcp
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "bad found nothing faster than TCP: `kvxfer doctor` says why"
