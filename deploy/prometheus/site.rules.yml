# For the hospital's own Prometheus. docs/reference/monitoring.md explains each code.
groups:
  - name: dpvger-site
    rules:
      - alert: DpvgerSiteMetricsMissing
        expr: absent(dpvger_site_written_timestamp_seconds)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No site's metrics arrive. Check the node exporter, and the key `metrics` in site.yaml.
      - alert: DpvgerSiteStopped
        expr: time() - dpvger_site_written_timestamp_seconds > 300 unless dpvger_site_closed == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }} has stopped writing its metrics, and may be deleting nothing. Start its client."
      - alert: DpvgerSiteUnreadable
        expr: dpvger_site_readable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }} cannot read its study or its ledger. Run `dpvger site status` there."
      - alert: DpvgerSiteFailing
        expr: dpvger_site_alerts{code=~"not-running|only-deleting|stalled|disk-full|failing|halted|deletion-overdue|release-late"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }}: {{ $labels.code }}. Run `dpvger site status` there."
      - alert: DpvgerSiteNeedsAttention
        expr: dpvger_site_alerts{code!~"not-running|only-deleting|stalled|disk-full|failing|halted|deletion-overdue|release-late"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }}: {{ $labels.code }}. Run `dpvger site status` there."
