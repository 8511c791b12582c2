# For the coordinator's Prometheus. docs/reference/monitoring.md explains each code.
groups:
  - name: dpvger-server
    rules:
      - alert: DpvgerServerDown
        expr: absent(dpvger_server_round)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server's metrics do not arrive. Run `dpvger server status`.
      - alert: DpvgerServerFailing
        expr: dpvger_server_alerts{code=~"stalled|disk-full|turn-failing|superlink-down|certificate-ended|site-duplicated"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.code }} {{ $labels.site }}. Run `dpvger server status`."
      - alert: DpvgerServerNeedsAttention
        expr: dpvger_server_alerts{code!~"stalled|disk-full|turn-failing|superlink-down|certificate-ended|site-duplicated"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.code }} {{ $labels.site }}. Run `dpvger server status`."
