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
    alert_rule_test:
      - {eval_time: 1m, alertname: ServedbyModelChanged}
      - eval_time: 2m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: &page {job: servedby, target: flagship, severity: page}
            exp_annotations:
              summary: flagship is served by another model
              description: |-
                The answers point to unknown, not the expected pro.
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
                The attribution changed from pro to small (99% sure).
                The answers are clearly different from those of the baseline.
                The answers point to small, not the expected pro.
                False pages allowed a year, for all targets together: 1.
    promql_expr_test:
      - expr: count_over_time(ALERTS[1h])
        eval_time: 30m
        exp_samples:
          - labels: '{alertname="ServedbyModelChanged", alertstate="firing", job="servedby", severity="page", target="flagship"}'
            value: 29

  - name: A twin and its token count are tickets, after a wait
    interval: 1m
    input_series:
      - *proxy
      - *target
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="attribution_changed", severity="ticket", from="pro", to="pro-2"}', values: 1x60}
      - {series: 'servedby_alarm_confidence{job="servedby", instance="a", target="flagship", kind="attribution_changed"}', values: 0.75x60}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="input_tokens", severity="ticket", from="214", to="209"}', values: 1x60}
    alert_rule_test:
      - {eval_time: 14m, alertname: ServedbyModelShifted}
      - {eval_time: 14m, alertname: ServedbyLesserSignal}
      - {eval_time: 15m, alertname: ServedbyModelChanged}
      - eval_time: 15m
        alertname: ServedbyModelShifted
        exp_alerts:
          - exp_labels: {job: servedby, target: flagship, severity: ticket}
            exp_annotations:
              summary: flagship has changed, but not clearly to an unrelated model
              description: &both |
                The attribution changed from pro to pro-2 (75% sure).
                The same prompt counts as 209 input tokens, not 214.
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbymodelshifted
      - eval_time: 15m
        alertname: ServedbyLesserSignal
        exp_alerts:
          - exp_labels: {job: servedby, target: flagship, kind: input_tokens, severity: ticket}
            exp_annotations:
              summary: "flagship shows a lesser signal: input tokens"
              description: *both
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbylessersignal

  - name: Names stay text, and another namespace's alarms stay out
    interval: 1m
    input_series:
      - *proxy
      - {series: 'servedby_target_info{job="servedby", namespace="live", instance="a", target="a\"}\\é", url="http://admin/targets/odd"}', values: 1x5}
      - {series: 'servedby_alarm{job="servedby", namespace="live", instance="a", target="a\"}\\é", kind="identity_mismatch", severity="page", from="pro", to="{{ $value }}%s"}', values: 1x5}
      - {series: 'servedby_alarm{job="servedby", namespace="trial", instance="b", target="a\"}\\é", kind="cached_answers", severity="ticket"}', values: 1x5}
    alert_rule_test:
      - eval_time: 1m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: {job: servedby, namespace: live, target: 'a"}\é', severity: page}
            exp_annotations:
              summary: 'a"}\é is served by another model'
              description: "The answers point to {{ $value }}%s, not the expected pro.\n"
              status_url: http://admin/targets/odd
              runbook_url: http://admin/runbooks#servedbymodelchanged

  - name: Alarms that outlast the page stay quiet for five rounds, and are a ticket only if they persist
    interval: 1m
    input_series:
      - *proxy
      - *target
      # A round every five minutes, roughly. The page ends at minute 20.
      - {series: 'servedby_probes_total{job="servedby", instance="a", target="flagship", outcome="accepted"}', values: 0+0.625x60}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="identity_mismatch", severity="page"}', values: 1x19 stale}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="drift", severity="ticket"}', values: 1x40 stale}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="reported_model", severity="ticket"}', values: 1x40 stale}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="flagship", kind="cached_answers", severity="ticket"}', values: 1x30 stale}
      - {series: 'servedby_target_info{job="servedby", instance="a", target="padded"}', values: 1x60}
      - {series: 'servedby_probes_total{job="servedby", instance="a", target="padded", outcome="accepted"}', values: 0+0.625x60}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="padded", kind="drift", severity="page"}', values: 1x19 stale}
      - {series: 'servedby_alarm{job="servedby", instance="a", target="padded", kind="input_tokens", severity="ticket"}', values: 1x60}
    promql_expr_test:
      - expr: sum by (target, kind) (count_over_time(ALERTS{alertstate="firing"}[40m30s]))
        eval_time: 60m
        exp_samples:
          - {labels: '{target="flagship", kind="cached_answers"}', value: 11}
          - {labels: '{target="padded", kind="input_tokens"}', value: 3}
