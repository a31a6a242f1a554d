# A target that is not being audited is a ticket, after a wait, until the cause ends.
rule_files: [../rules.yml]
evaluation_interval: 1m

tests:
  - name: Probes of flagship are failing
    interval: 1m
    input_series:
      - &proxy {series: 'servedby_build_info{job="servedby", instance="a", url="http://admin"}', values: 1x60}
      - &target {series: 'servedby_target_info{job="servedby", instance="a", target="flagship", upstream="main", url="http://admin/targets/flagship"}', values: 1x60}
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyProbesFailing", severity="ticket", kind="probes_failing", target="flagship", upstream="main"}', values: 1x39 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: ServedbyProbesFailing}
      - eval_time: 10m
        alertname: ServedbyProbesFailing
        exp_alerts:
          - exp_labels: {job: servedby, upstream: main, target: flagship, problem: probes_failing, severity: ticket}
            exp_annotations:
              summary: Probes of flagship are failing
              description: Several rounds in a row brought no usable answer from main, so a swap would go unseen.
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbyprobesfailing
      - {eval_time: 40m, alertname: ServedbyProbesFailing}

  - name: Follow-ups of flagship are failing
    interval: 1m
    input_series:
      - *proxy
      - *target
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyFollowUpsFailing", severity="ticket", kind="follow_ups_failing", target="flagship", upstream="main"}', values: 1x39 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: ServedbyFollowUpsFailing}
      - eval_time: 10m
        alertname: ServedbyFollowUpsFailing
        exp_alerts:
          - exp_labels: {job: servedby, upstream: main, target: flagship, problem: follow_ups_failing, severity: ticket}
            exp_annotations:
              summary: Follow-ups can't test the traffic of flagship
              description: None can be sent, or they keep failing, so a swap of apps' requests alone would go unseen.
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbyfollowupsfailing
      - {eval_time: 40m, alertname: ServedbyFollowUpsFailing}

  - name: The probe budget of flagship is spent
    interval: 1m
    input_series:
      - *proxy
      - *target
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyBudgetSpent", severity="ticket", kind="budget_spent", target="flagship", upstream="main"}', values: 1x39 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: ServedbyBudgetSpent}
      - eval_time: 10m
        alertname: ServedbyBudgetSpent
        exp_alerts:
          - exp_labels: {job: servedby, upstream: main, target: flagship, problem: budget_spent, severity: ticket}
            exp_annotations:
              summary: The probe budget of flagship is spent
              description: Probing is paused until spending leaves the 24-hour window, so a swap would go unseen.
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbybudgetspent
      - {eval_time: 40m, alertname: ServedbyBudgetSpent}

  - name: flagship has had no recent round
    interval: 1m
    input_series:
      - *proxy
      - *target
      - {series: 'servedby_alert{job="servedby", instance="a", rule="ServedbyNoRecentRound", severity="ticket", kind="no_recent_round", target="flagship", upstream="main"}', values: 1x39 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: ServedbyNoRecentRound}
      - eval_time: 15m
        alertname: ServedbyNoRecentRound
        exp_alerts:
          - exp_labels: {job: servedby, upstream: main, target: flagship, problem: no_recent_round, severity: ticket}
            exp_annotations:
              summary: flagship has had no recent round
              description: No round has brought an answer for over three intervals, so the verdict is stale.
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbynorecentround
      - {eval_time: 40m, alertname: ServedbyNoRecentRound}

  - name: A check's first fault is a ticket for six hours, and so is a later one
    interval: 5m
    input_series:
      - {series: 'servedby_build_info{job="servedby", instance="a", url="http://admin"}', values: 1x100}
      - {series: 'servedby_target_info{job="servedby", instance="a", target="flagship", url="http://admin/targets/flagship"}', values: 1x100}
      - {series: 'servedby_detector_faults_total{job="servedby", instance="a", target="flagship", kind="padded_bill"}', values: _ 1x88 2x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: ServedbyDetectorFailed
        exp_alerts: &failed
          - exp_labels: {job: servedby, target: flagship, kind: padded_bill, severity: ticket}
            exp_annotations:
              summary: The padded bill check of flagship has failed
              description: That is a bug in servedby, and its log has the details. The other checks go on.
              status_url: http://admin/targets/flagship
              runbook_url: http://admin/runbooks#servedbydetectorfailed
      - {eval_time: 7h, alertname: ServedbyDetectorFailed}
      - {eval_time: 8h, alertname: ServedbyDetectorFailed, exp_alerts: *failed}
