# Makes one cause one notification. In an Alertmanager that you already run, make `route` a child of yours with
# `matchers: [alertname=~"Servedby.+"]`, and append the `inhibit_rules`.
route:
  receiver: tickets
  group_by: [alertname, job, namespace, target, upstream]
  group_wait: 1m
  group_interval: 5m
  repeat_interval: 1d
  routes:
    - matchers: [severity="page"]
      receiver: pages
      group_wait: 10s
      group_interval: 1m
      repeat_interval: 4h

    # One bad key, one shared budget or one new bank hits many targets at once.
    - matchers: [alertname=~"Servedby(ProbesFailing|FollowUpsFailing|BudgetSpent|NoRecentRound)"]
      group_by: [alertname, job, namespace, upstream]
    - matchers: [kind="bank_changed_verdict"]
      group_by: [alertname, job, namespace]

# A cause mutes its symptoms. Nothing mutes a page. The proxy itself holds back the tickets that a page covers.
inhibit_rules:
  - source_matchers: [alertname="ServedbyForwardingErrors"]
    target_matchers: [alertname=~"Servedby(ProbesFailing|FollowUpsFailing|NoRecentRound)"]
    equal: [job, namespace, upstream]

  - source_matchers: [alertname=~"ServedbyDatabase(Down|Corrupt)"]
    target_matchers: [alertname=~"Servedby(NoRecentRound|NoticesUndelivered)"]
    equal: [job, namespace]

  - source_matchers: [alertname="ServedbyDown"]
    target_matchers: [alertname=~"Servedby.+", severity="ticket"]
    equal: [job, namespace]

# Until you add an integration to these, alerts show in Alertmanager's own page only. For example:
#
#   - name: pages
#     slack_configs:
#       - api_url_file: /run/secrets/slack-url
#         send_resolved: true
#         title: "{{ .Status }}: {{ .CommonLabels.alertname }}"
#         text: |
#           {{ range .Alerts }}{{ range .Annotations.Values }}{{ . }}
#           {{ end }}{{ end }}
receivers:
  - name: pages
  - name: tickets
