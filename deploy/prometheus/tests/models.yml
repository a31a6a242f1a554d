# What the alerts about a target's model say, and when.
rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: A swap is one page that gains detail as its alarms arrive
    interval: 1m
    input_series:
      - &proxy {series: 'servedby_build_info{job="servedby", instance="a", url="http://admin"}', values: 1x60}
      - &target {series: 'servedby_target_info{job="servedby", instance="a", target="flagship", url="http://admin/targets/flagship"}', values: 1x60}
      - {series: 'servedby_false_alarms_per_year{job="servedby", instance="a"}', values: 1x60}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="identity_mismatch", severity="page", from="pro", to="unknown"}', values: _x2 1 stale}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="identity_mismatch", severity="page", from="pro", to="small"}', values: _x3 1x57}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="attribution_changed", severity="page", from="pro", to="small"}', values: _x4 1x56}
      - {series: 'servedby_alarm_confidence{job="servedby", instance="a", target="flagship", kind="attribution_changed"}', values: _x4 0.9999x56}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="drift", severity="page", from="baseline", to="clearly different"}', values: _x5 1x55}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: _x2 1x58}
    alert_rule_test:
      - {eval_time: 1m, alertname: ServedbyModelChanged}
      - eval_time: 2m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: &page {job: servedby, target: flagship, severity: page}
            exp_annotations:
              summary: flagship is served by another model
              description: |-
                identity mismatch: pro → unknown
                False pages allowed a year, for all targets together: 1.
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbymodelchanged
      - eval_time: 5m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: *page
            exp_annotations:
              summary: flagship is served by another model
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbymodelchanged
              description: |-
                attribution changed: pro → small (99% sure)
                drift: baseline → clearly different
                identity mismatch: pro → small
                False pages allowed a year, for all targets together: 1.
    promql_expr_test:
      - expr: count_over_time(ALERTS[1h])
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="ServedbyModelChanged", alertstate="firing", job="servedby", severity="page", target="flagship"}'
            value: 29

  - name: A page about traffic says so, with the guard, and stays one alert when the probes page too
    interval: 1m
    input_series:
      - *proxy
      - *target
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="follow_up", severity="page", from="pro", to="small"}', values: 1x60}
      - {series: 'servedby_traffic_state{job="servedby", instance="a", target="flagship", state="diverges"}', values: 1x60}
      - {series: 'servedby_traffic_state{job="servedby", instance="a", target="flagship", state="verified"}', values: 0x60}
      - {series: 'servedby_incident_spell{job="servedby", instance="a", target="flagship"}', values: 2x60}
      - {series: 'servedby_guard_acting{job="servedby", instance="a", target="flagship"}', values: 1x60}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyModelChanged", severity="page", topic="traffic", target="flagship"}', values: 1x9 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: _x10 1x50}
    alert_rule_test:
      - eval_time: 9m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: {job: servedby, target: flagship, severity: page}
            exp_annotations:
              summary: Apps' traffic to flagship is served by another model
              description: &traffic |
                follow up: pro → small
                Traffic state: diverges.
                The swap came back within a day: this is spell 2 of the same incident.
                The guard is acting.
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbymodelchanged
      - eval_time: 10m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: {job: servedby, target: flagship, severity: page}
            exp_annotations:
              summary: flagship is served by another model
              description: *traffic
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbymodelchanged

  - name: Tickets fire when the proxy says so, whatever their kind
    interval: 1m
    input_series:
      - *proxy
      - *target
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="attribution_changed", severity="ticket", from="pro", to="pro-2"}', values: 1x60}
      - {series: 'servedby_alarm_confidence{job="servedby", instance="a", target="flagship", kind="attribution_changed"}', values: 0.75x60}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="brand_new", severity="ticket"}', values: 1x60}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyModelShifted", severity="ticket", topic="model", target="flagship"}', values: 0x4 1x55}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyLesserSignal", severity="ticket", kind="brand_new", topic="traffic", target="flagship"}', values: 0x4 1x55}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyLesserSignal", severity="ticket", kind="input_tokens", topic="probes", target="flagship"}', values: 0x60}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyBlockedByHand", severity="ticket", kind="blocked_by_hand", target="flagship"}', values: _x5 1x55}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m}
    alert_rule_test:
      - eval_time: 5m
        alertname: ServedbyModelShifted
        exp_alerts:
          - exp_labels: {job: servedby, target: flagship, severity: ticket}
            exp_annotations:
              summary: flagship has changed, but not clearly to another model
              description: &both |
                attribution changed: pro → pro-2 (75% sure)
                brand new
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbymodelshifted
      - eval_time: 5m
        alertname: ServedbyLesserSignal
        exp_alerts:
          - exp_labels: {job: servedby, target: flagship, kind: brand_new, severity: ticket}
            exp_annotations:
              summary: "flagship shows a lesser signal: brand new"
              description: *both
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbylessersignal
      - eval_time: 5m
        alertname: ServedbyBlockedByHand
        exp_alerts:
          - exp_labels: {job: servedby, target: flagship, severity: ticket}
            exp_annotations:
              summary: An operator has applied the guard to flagship
              description: *both
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbyblockedbyhand

  - name: Each finding about apps' bills and replies is a ticket of its own, and a signature of another model pages
    interval: 1m
    input_series:
      - *proxy
      - *target
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyLesserSignal", severity="ticket", kind="broken_tool_calls", topic="traffic", target="flagship"}', values: 1x4 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyLesserSignal", severity="ticket", kind="cache_misses", topic="traffic", target="flagship"}', values: 1x4 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyLesserSignal", severity="ticket", kind="signature", topic="traffic", target="flagship"}', values: 1x4 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyLesserSignal", severity="ticket", kind="unusable_replies", topic="traffic", target="flagship"}', values: 1x4 stale}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="signature", severity="page", from="opus", to="haiku"}', values: _x10 1x5}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyModelChanged", severity="page", topic="traffic", target="flagship"}', values: _x10 1x5}
    promql_expr_test:
      - expr: count by (alertname, kind) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="ServedbyLesserSignal", kind="broken_tool_calls"}', value: 1}
          - {labels: '{alertname="ServedbyLesserSignal", kind="cache_misses"}', value: 1}
          - {labels: '{alertname="ServedbyLesserSignal", kind="signature"}', value: 1}
          - {labels: '{alertname="ServedbyLesserSignal", kind="unusable_replies"}', value: 1}
      - {expr: ALERTS, eval_time: 8m}
    alert_rule_test:
      - eval_time: 10m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: *page
            exp_annotations:
              summary: Apps' traffic to flagship is served by another model
              description: "signature: opus → haiku\n"
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbymodelchanged

  - name: Names stay text, and another namespace's alarms stay out
    interval: 1m
    input_series:
      - *proxy
      - {series: 'servedby_target_info{job="servedby", namespace="live", instance="a", target="a\"}\\é", url="http://admin/targets/odd"}', values: 1x5}
      - {series: 'servedby_alarm{job="servedby", namespace="live", instance="a", target="a\"}\\é", kind="identity_mismatch", severity="page", from="pro", to="{{ $value }}%s"}', values: 1x5}
      - {series: 'servedby_alarm{job="servedby", namespace="trial", instance="b", target="a\"}\\é", kind="cached_answers", severity="ticket"}', values: 1x5}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyModelChanged", severity="page", namespace="live", topic="model", target="a\"}\\é"}', values: 1x5}
    alert_rule_test:
      - eval_time: 1m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: {job: servedby, namespace: live, target: 'a"}\é', severity: page}
            exp_annotations:
              summary: 'a"}\é is served by another model'
              description: "identity mismatch: pro → {{ $value }}%s\n"
              status_url: http://admin/targets/odd
              runbook_url: http://admin/runbooks#servedbymodelchanged

  - name: A ticket that has fired lasts through a confirmation, and through the page that it grows into
    interval: 1m
    input_series:
      - *proxy
      - *target
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyModelShifted", severity="ticket", topic="model", target="flagship"}', values: 1x4 0x4 stale}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: _x10 1x9 stale}
    promql_expr_test:
      - expr: sum by (alertname) (count_over_time(ALERTS[2h]))
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ServedbyModelShifted"}', value: 20}
          - {labels: '{alertname="ServedbyModelChanged"}', value: 10}
