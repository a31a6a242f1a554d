rule_files: [../rules.yml]
evaluation_interval: 4m

tests:
  - name: A deployment that was removed is forgotten after a day
    interval: 4m
    input_series:
      - {series: 'servedby_build_info{job="removed", instance="a", url="http://a"}', values: 1 stale}
      - {series: 'servedby_target_info{job="removed", instance="a", target="flagship"}', values: 1 stale}
      - {series: 'servedby_alert{job="removed", instance="a", rule="ServedbyModelChanged", severity="page", topic="model", target="flagship"}', values: 1 stale}
      - {series: 'servedby_build_info{job="kept", instance="b", url="http://b"}', values: 1x365}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS)
        eval_time: 23h
        exp_samples:
          - {labels: '{alertname="ServedbyModelChanged"}', value: 1}
          - {labels: '{alertname="ServedbyDown"}', value: 1}
      - {expr: ALERTS, eval_time: 24h8m}
