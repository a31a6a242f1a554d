# Faults of the proxy itself, and of forwarding.
rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: Each fault fires once the proxy says that it is due, and ends with it
    interval: 1m
    input_series:
      - &proxy {series: 'servedby_build_info{job="servedby", instance="a", url="http://admin"}', values: 1x60}
      - {series: 'servedby_targets{job="servedby", instance="a"}', values: 0x60}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyBankMissing", severity="ticket", kind="bank_missing"}', values: 0x9 1x29 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyBankStale", severity="ticket", kind="bank_stale"}', values: 0x9 1x29 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyBankDiffers", severity="ticket", kind="bank_differs"}', values: 0x9 1x29 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbySettingsDiffer", severity="ticket", kind="settings_differ"}', values: 0x9 1x29 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyReloadFailed", severity="ticket", kind="reload_failed"}', values: 0x9 1x29 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyNoticesUndelivered", severity="ticket", kind="notices_undelivered"}', values: 0x9 1x29 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyDatabaseDown", severity="ticket", kind="database_down"}', values: 0x9 1x29 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyDatabaseCorrupt", severity="ticket", kind="database_corrupt"}', values: 0x9 1x29 stale}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m}
      - {expr: ALERTS, eval_time: 40m}
    alert_rule_test:
      - eval_time: 10m
        alertname: ServedbyBankMissing
        exp_alerts:
          - exp_labels: {job: servedby, fault: bank_missing, severity: ticket}
            exp_annotations:
              summary: servedby has no reference bank
              description: Drift is still watched, but identity and attribution can't be judged.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbybankmissing
      - eval_time: 10m
        alertname: ServedbyBankStale
        exp_alerts:
          - exp_labels: {job: servedby, fault: bank_stale, severity: ticket}
            exp_annotations:
              summary: The reference bank of servedby is stale
              description: Its source has failed for three refresh periods. The last good bank is still in use.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbybankstale
      - eval_time: 10m
        alertname: ServedbyBankDiffers
        exp_alerts:
          - exp_labels: {job: servedby, fault: bank_differs, severity: ticket}
            exp_annotations:
              summary: Replicas of servedby have different banks
              description: The bank of one replica is in force, and the others audit nothing until they have it too.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbybankdiffers
      - eval_time: 10m
        alertname: ServedbySettingsDiffer
        exp_alerts:
          - exp_labels: {job: servedby, fault: settings_differ, severity: ticket}
            exp_annotations:
              summary: Replicas of servedby have different settings
              description: The settings of one replica are in force, and it alone audits the targets that differ.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbysettingsdiffer
      - eval_time: 15m
        alertname: ServedbyReloadFailed
        exp_alerts:
          - exp_labels: {job: servedby, fault: reload_failed, severity: ticket}
            exp_annotations:
              summary: servedby refused a new configuration
              description: The old one stays in use, but the next restart may fail on the new file.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbyreloadfailed
      - eval_time: 10m
        alertname: ServedbyNoticesUndelivered
        exp_alerts:
          - exp_labels: {job: servedby, fault: notices_undelivered, severity: ticket}
            exp_annotations:
              summary: servedby can't deliver its own notices
              description: A notifier in its configuration keeps failing. The notices are kept and retried.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbynoticesundelivered
      - eval_time: 10m
        alertname: ServedbyDatabaseDown
        exp_alerts:
          - exp_labels: {job: servedby, fault: database_down, severity: ticket}
            exp_annotations:
              summary: servedby can't use its database
              description: Traffic still flows, but a replica without its database audits nothing.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbydatabasedown
      - eval_time: 10m
        alertname: ServedbyDatabaseCorrupt
        exp_alerts:
          - exp_labels: {job: servedby, fault: database_corrupt, severity: ticket}
            exp_annotations:
              summary: The database of servedby is corrupt
              description: Traffic still flows, but auditing has stopped. The status page says how to go on.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbydatabasecorrupt

  - name: Dropped log lines are a ticket
    interval: 1m
    input_series:
      - *proxy
      - {series: 'servedby_log_lines_dropped_total{job="servedby", instance="a"}', values: 0x9 40x50}
    alert_rule_test:
      - {eval_time: 9m, alertname: ServedbyLogLinesDropped}
      - eval_time: 10m
        alertname: ServedbyLogLinesDropped
        exp_alerts:
          - exp_labels: {job: servedby, severity: ticket}
            exp_annotations:
              summary: servedby is dropping log lines
              description: The reader of its log has stalled, or the log's disk is full. Traffic and auditing go on.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbyloglinesdropped

  - name: Failures count, but not refusals, a small share or a handful
    interval: 1m
    input_series:
      - *proxy
      - {series: 'servedby_requests_total{job="servedby", instance="a", upstream="main", outcome="ok"}', values: 0+90x60}
      - {series: 'servedby_requests_total{job="servedby", instance="a", upstream="main", outcome="unreachable"}', values: 0+10x60}
      - {series: 'servedby_requests_total{job="servedby", instance="a", upstream="refusing", outcome="rate_limited"}', values: 0+100x60}
      - {series: 'servedby_requests_total{job="servedby", instance="a", upstream="busy", outcome="ok"}', values: 0+1000x60}
      - {series: 'servedby_requests_total{job="servedby", instance="a", upstream="busy", outcome="server_error"}', values: 0+10x60}
      - {series: 'servedby_requests_total{job="servedby", instance="a", upstream="quiet", outcome="timeout"}', values: 0 5x59}
    alert_rule_test:
      - {eval_time: 5m, alertname: ServedbyForwardingErrors}
      - eval_time: 6m
        alertname: ServedbyForwardingErrors
        exp_alerts:
          - exp_labels: {job: servedby, upstream: main, severity: ticket}
            exp_annotations:
              summary: Requests to main are failing
              description: 10% of the requests forwarded in the last 15 minutes failed.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbyforwardingerrors

  - name: One replica down is a ticket
    interval: 1m
    input_series:
      - *proxy
      - {series: 'up{job="servedby", instance="b"}', values: 0x60}
      - {series: 'up{job="database", instance="c"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 14m, alertname: ServedbyReplicaDown}
      - eval_time: 15m
        alertname: ServedbyReplicaDown
        exp_alerts:
          - exp_labels: {job: servedby, instance: b, severity: ticket}
            exp_annotations:
              summary: Replica b of servedby is down
              description: The other replicas carry its traffic and its probes.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbyreplicadown
      - {eval_time: 15m, alertname: ServedbyDown}

  - name: No replica left is a page, whatever the job's name
    interval: 1m
    input_series:
      - {series: 'servedby_build_info{job="gateway", instance="a", url="http://admin"}', values: 1 stale}
      - {series: 'up{job="gateway", instance="a"}', values: 1 0x60}
    alert_rule_test:
      - {eval_time: 10m, alertname: ServedbyDown}
      - eval_time: 11m
        alertname: ServedbyDown
        exp_alerts:
          - exp_labels: {job: gateway, severity: page}
            exp_annotations:
              summary: gateway is down
              description: &down Prometheus reaches no replica, so apps' requests may be failing and nothing is audited. The last line of the proxy's log says why it stopped. To restore traffic at once, point apps' base URL at the upstream. The runbook is also in docs/runbooks.md.
              status_url: http://admin/
              runbook_url: http://admin/runbooks#servedbydown
      - {eval_time: 30m, alertname: ServedbyReplicaDown}

  - name: A Prometheus that has never found a proxy says so
    interval: 1m
    input_series:
      - {series: 'up{job="database", instance="c"}', values: 1x60}
    alert_rule_test:
      - {eval_time: 9m, alertname: ServedbyDown}
      - eval_time: 10m
        alertname: ServedbyDown
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: servedby is down
              description: *down
              status_url: ""
              runbook_url: docs/runbooks.md#servedbydown
