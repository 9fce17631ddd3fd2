groups:
  - name: kvxfer
    rules:
      - alert: KvxferDown
        expr: up{job=~".*kvxfer.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or has not finished starting"

      - alert: KvxferWrongBytes
        expr: sum by (instance) (increase(kvxfer_transfers_total{outcome="checksum"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A checksum differed at {{ $labels.instance }}: run `kvxfer doctor --to`"

      # Cancelling and rejecting are callers' own decisions, and `closed` is a drain.
      - alert: KvxferTransfersFailing
        expr: |
          sum by (instance) (rate(kvxfer_transfers_total{outcome!~"ok|cancelled|rejected|closed"}[5m]))
            / sum by (instance) (rate(kvxfer_transfers_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of transfers fail at {{ $labels.instance }}"

      # With no transfer ending either, since each has a deadline: waiting for a peer is no stall.
      - alert: KvxferStalled
        expr: |
          sum by (instance) (min_over_time(kvxfer_transfers_in_flight[5m])) > 0
            unless sum by (instance) (rate(kvxfer_bytes_total[5m])) > 0
            unless sum by (instance) (rate(kvxfer_transfers_total[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has transfers in flight, but none moves or ends"

      - alert: KvxferSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (rate(kvxfer_wire_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One transfer in 100 is on the wire for over a second at {{ $labels.instance }}"

      - alert: KvxferPoolFull
        expr: kvxfer_waiting_requests > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for blocks at {{ $labels.instance }}: raise --pool-size"

      - alert: KvxferPeersRefused
        expr: sum by (instance, reason) (increase(kvxfer_refused_peers_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns peers away ({{ $labels.reason }}): its log names them"

      - alert: KvxferNicErrors
        expr: sum by (instance, nic) (increase(kvxfer_nic_errors_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A queue pair failed on {{ $labels.nic }} of {{ $labels.instance }}"

      - alert: KvxferReconnecting
        expr: sum by (instance) (increase(kvxfer_reconnects_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps building its links again"

      # Where TCP is meant, ask for it by name, and this stays quiet.
      - alert: KvxferOnTcp
        expr: sum by (instance) (kvxfer_channels{transport="tcp", choice="auto"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found nothing faster than TCP: `kvxfer doctor` says why"
