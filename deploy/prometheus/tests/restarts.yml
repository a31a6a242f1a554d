# Restarts and replicas neither fire, resolve nor double an alert.
#
# Each test counts the minutes for which every alert has fired. The pod `old` stops at minute 21, and
# `new` starts at minute 28. It reads its database at minute 30 and has a bank at minute 32.
rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: A restart fires nothing
    interval: 1m
    input_series:
      - &old {series: 'servedby_build_info{job="servedby", instance="old", url="http://admin"}', values: 1x20 stale}
      - &old_up {series: 'up{job="servedby", instance="old"}', values: 1x20 0 stale}
      - &old_target {series: 'servedby_target_info{job="servedby", instance="old", target="flagship", upstream="main", url="http://admin/targets/flagship"}', values: 1x20 stale}
      - &new {series: 'servedby_build_info{job="servedby", instance="new", url="http://admin"}', values: _x28 1x40}
      - &new_targets {series: 'servedby_targets{job="servedby", instance="new"}', values: _x28 1x40}
      - &new_target {series: 'servedby_target_info{job="servedby", instance="new", target="flagship", upstream="main", url="http://admin/targets/flagship"}', values: _x30 1x40}
      - {series: 'servedby_alert{job="servedby", instance="new", rule="ServedbyBankMissing", severity="ticket", kind="bank_missing"}', values: _x28 0x3 stale}
      - {series: 'servedby_alert{job="servedby", instance="new", rule="ServedbyNoRecentRound", severity="ticket", kind="no_recent_round", target="flagship", upstream="main"}', values: _x30 1x5 stale}
    promql_expr_test:
      - expr: &minutes sum by (alertname) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 60m

  - name: Standing alerts fire on through a restart, and keep their words
    interval: 1m
    input_series:
      - *old
      - *old_up
      - *old_target
      - *new
      - *new_targets
      - *new_target
      - {series: 'servedby_alarm{job="servedby", instance="old", target="flagship", kind="attribution_changed", severity="page", from="pro", to="small"}', values: 1x20 stale}
      - {series: 'servedby_alert{job="servedby", instance="old", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: 1x20 stale}
      - {series: 'servedby_alarm_confidence{job="servedby", instance="old", target="flagship", kind="attribution_changed"}', values: 0.9x20 stale}
      - {series: 'servedby_alarm{job="servedby", instance="new", target="flagship", kind="attribution_changed", severity="page", from="pro", to="small"}', values: _x30 1x40}
      - {series: 'servedby_alert{job="servedby", instance="new", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: _x30 1x40}
      - {series: 'servedby_alert{job="servedby", instance="old", rule="ServedbyBudgetSpent", severity="ticket", kind="budget_spent", target="flagship", upstream="main"}', values: 1x20 stale}
      - {series: 'servedby_alert{job="servedby", instance="new", rule="ServedbyBudgetSpent", severity="ticket", kind="budget_spent", target="flagship", upstream="main"}', values: _x30 1x40}
      - {series: 'servedby_alert{job="servedby", instance="old", rule="ServedbyBankStale", severity="ticket", kind="bank_stale"}', values: 1x20 stale}
      - {series: 'servedby_alert{job="servedby", instance="new", rule="ServedbyBankStale", severity="ticket", kind="bank_stale"}', values: _x28 0x3 1x40}
    promql_expr_test:
      - expr: *minutes
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ServedbyModelChanged"}', value: 61}
          - {labels: '{alertname="ServedbyBudgetSpent"}', value: 51}
          - {labels: '{alertname="ServedbyBankStale"}', value: 61}
    alert_rule_test:
      - eval_time: 26m
        alertname: ServedbyModelChanged
        exp_alerts:
          - exp_labels: {job: servedby, target: flagship, severity: page}
            exp_annotations:
              summary: flagship is served by another model
              description: "attribution changed: pro → small (90% sure)\n"
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbymodelchanged

  - name: An accepted alarm clears at once, and a restart does not bring it back
    interval: 1m
    input_series:
      - *old
      - *old_target
      - *new
      - *new_target
      - {series: 'servedby_alert{job="servedby", instance="old", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: 1x18 stale}
    promql_expr_test:
      - {expr: *minutes, eval_time: 60m, exp_samples: [{labels: '{alertname="ServedbyModelChanged"}', value: 19}]}

  - name: Removing the last target ends its alert
    interval: 1m
    input_series:
      - *old
      - *old_target
      - *new
      - {series: 'servedby_targets{job="servedby", instance="new"}', values: _x28 0x40}
      - {series: 'servedby_alert{job="servedby", instance="old", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: 1x20 stale}
    promql_expr_test:
      - {expr: *minutes, eval_time: 60m, exp_samples: [{labels: '{alertname="ServedbyModelChanged"}', value: 28}]}

  - name: Replicas that lag or leave make one unbroken alert
    interval: 1m
    input_series:
      - *old
      - *old_target
      - {series: 'servedby_build_info{job="servedby", instance="b", url="http://b"}', values: 1x60}
      - {series: 'servedby_target_info{job="servedby", instance="b", target="flagship", url="http://b/targets/flagship"}', values: 1x60}
      - {series: 'servedby_alert{job="servedby", instance="old", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: _x5 1x15 stale}
      - {series: 'servedby_alert{job="servedby", instance="b", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: _x6 1x54}
    promql_expr_test:
      - {expr: *minutes, eval_time: 60m, exp_samples: [{labels: '{alertname="ServedbyModelChanged"}', value: 56}]}
