# Alerts for servedby. docs/alerts.md explains them, and `promtool test rules tests/*.yml` tests them.
#
# Alertmanager notifies whenever a new set of labels fires. So no alert carries a label that can change
# during an incident, such as the instance or the suspected model. Annotations look those up.
#
# It is all one group, because each rule reads what those above it have just recorded.
#
# A symptom stands above the cause that mutes it. Alerts are sent in this order, so when both end together
# Alertmanager hears of the symptom's end first, and never sees it firing unmuted.
groups:
  - name: servedby
    rules:
      # The base of every runbook link: the proxy's own copy, else the last known one, else the file's name.
      # For a copy that you host, make this `expr: vector(1)` with `labels: {url: ...}`.
      - record: servedby:runbooks:info
        expr: |
          label_replace(group by (url) (servedby_build_info), "url", "$1/runbooks", "url", "(.*)")
          or on () servedby:runbooks:info
          or on () label_replace(vector(1), "url", "docs/runbooks.md", "", "")

      # A deployment is the replicas that share a job and a namespace. After a day's silence it is forgotten.
      - record: servedby:deployment:known
        expr: group by (job, namespace) (present_over_time(servedby_build_info[1d]) or up{job="servedby"})

      # Each `held` series is what any replica reports now or, while none can report, its own last value.
      # It therefore outlasts a restart, yet ends as soon as a running proxy says so. A plain
      # last_over_time would clear late, and would bring back an accepted alarm at the next restart.
      - record: servedby:proxy:held
        expr: |
          group by (job, namespace, url) (servedby_build_info)
          or on (job, namespace) (servedby:proxy:held and on (job, namespace) servedby:deployment:known)

      - record: servedby:target:held
        expr: |
          group by (job, namespace, target, url) (servedby_target_info)
          or (
            servedby:target:held
            and on (job, namespace) servedby:deployment:known
            unless on (job, namespace) (servedby_target_info or servedby_targets == 0)
          )

      # The value is the alarm's confidence, or 0 if it has none. No bank earns more than 99%.
      - record: servedby:alarm:held
        expr: |
          max by (job, namespace, target, kind, severity, from, to) (
            servedby_alarm * ignoring (severity, from, to) group_left clamp_max(servedby_alarm_confidence, 0.99)
            or servedby_alarm * 0
          )
          or (
            servedby:alarm:held
            and on (job, namespace) servedby:deployment:known
            unless on (job, namespace) (servedby_target_info or servedby_targets == 0)
          )

      - record: servedby:problem:held
        expr: |
          group by (job, namespace, upstream, target, problem) (
            (servedby_target_problem == 1)
            * on (job, namespace, instance, target) group_left (upstream) servedby_target_info
          )
          or (
            servedby:problem:held
            and on (job, namespace) servedby:deployment:known
            unless on (job, namespace) (servedby_target_info or servedby_targets == 0)
          )

      # A new process knows nothing of its database until it has read it, nor of its bank's age until it has one.
      - record: servedby:fault:held
        expr: |
          group by (job, namespace, fault) (
            servedby_fault == 1
            or label_replace(servedby_notices_undelivered > 0, "fault", "notices_undelivered", "", "")
            or label_replace(
              servedby_database_up == 0
              or (servedby_targets > 0 unless on (job, namespace, instance) servedby_target_info),
              "fault", "database_down", "", ""
            )
          )
          or (
            (
              servedby:fault:held unless on (job, namespace) servedby_build_info
              or servedby:fault:held{fault="bank_stale"} unless on (job, namespace) servedby_bank_loaded == 1
            )
            and on (job, namespace) servedby:deployment:known
          )

      # Which model serves a target. The proxy has confirmed each alarm and chosen its severity.

      # When the old model returns, some alarms take a few rounds longer to clear than the one that muted
      # them. They are the same event, so they stay quiet for 15 answers (five rounds), at any interval.
      # The mark is the count of answers when an alarm about the model last stood.
      - record: servedby:answers:mark
        expr: |
          max by (job, namespace, target) (servedby_probes_total{outcome="accepted"})
          * on (job, namespace, target) group_right
          group by (job, namespace, target, severity) (
            servedby:alarm:held{kind=~"attribution_changed|identity_mismatch|drift"}
          )
          or (
            servedby:answers:mark
            and on (job, namespace, target) servedby:target:held
            unless abs(
              servedby:answers:mark
              - on (job, namespace, target) group_left
              max by (job, namespace, target) (servedby_probes_total{outcome="accepted"})
            ) >= 15
          )

      - record: servedby:alarm:just_ended
        expr: |
          group by (job, namespace, target, severity) (servedby:answers:mark)
          unless on (job, namespace, target, severity)
          servedby:alarm:held{kind=~"attribution_changed|identity_mismatch|drift"}

      # These two wait for the confirming rounds, which may turn a first sign into a page.
      - alert: ServedbyLesserSignal
        expr: |
          group by (job, namespace, target, kind) (
            servedby:alarm:held{severity="ticket", kind!~"attribution_changed|identity_mismatch|drift"}
            unless (
              servedby:alarm:held{kind=~"input_tokens|reasoning_tokens|reported_model"}
              and on (job, namespace, target) servedby:alarm:just_ended
            )
          )
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: '{{ $labels.target }} shows a lesser signal: {{ reReplaceAll "_" " " $labels.kind }}'
          description: &alarms |-
            {{- $deployment := printf "job=%q,namespace=%q" $labels.job $labels.namespace -}}
            {{- $alarms := printf "servedby:alarm:held{%s,target=%q}" $deployment $labels.target -}}
            {{- $pages := false -}}
            {{- range query $alarms | sortByLabel "kind" -}}
              {{- if eq .Labels.severity "page" }}{{ $pages = true }}{{ end -}}
              {{- $kind := .Labels.kind }}{{ $from := .Labels.from }}{{ $to := .Labels.to -}}
              {{- if eq $kind "attribution_changed" }}The attribution changed from {{ $from }} to {{ $to }}
              {{- else if eq $kind "identity_mismatch" }}The answers point to {{ $to }}, not the expected {{ $from }}
              {{- else if eq $kind "drift" }}The answers are {{ $to }} from those of the {{ $from }}
              {{- else if eq $kind "bank_changed_verdict" }}A new bank alone changed the verdict from {{ $from }} to {{ $to }}
              {{- else if eq $kind "input_tokens" }}The same prompt counts as {{ $to }} input tokens, not {{ $from }}
              {{- else if eq $kind "reasoning_tokens" }}An answer takes about {{ $to }} reasoning tokens, not {{ $from }}
              {{- else if eq $kind "reported_model" }}Replies name the model {{ $to }}, not {{ $from }}
              {{- else if eq $kind "cached_answers" }}The same answer came more than once
              {{- else if eq $kind "skewed_answers" }}Answers hold only large numbers
              {{- else }}The alarm {{ $kind }} stands
              {{- end }}{{ if .Value }} ({{ humanizePercentage .Value }} sure){{ end }}.{{ "\n" }}
            {{- end -}}
            {{- if $pages -}}
              {{- with query (printf "max(last_over_time(servedby_false_alarms_per_year{%s}[1d]))" $deployment) -}}
                False pages allowed a year, for all targets together: {{ first . | value }}.
              {{- end -}}
            {{- end -}}
          status_url: &target_page |-
            {{- range printf "topk(1, servedby:target:held{job=%q,namespace=%q,target=%q})" $labels.job $labels.namespace $labels.target | query -}}
              {{ .Labels.url }}
            {{- end -}}
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbylessersignal'

      - alert: ServedbyModelShifted
        expr: |
          group by (job, namespace, target) (
            servedby:alarm:held{severity="ticket", kind=~"attribution_changed|identity_mismatch|drift"}
            unless on (job, namespace, target) servedby:alarm:just_ended{severity="page"}
          )
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.target }} has changed, but not clearly to an unrelated model"
          description: *alarms
          status_url: *target_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbymodelshifted'

      - alert: ServedbyModelChanged
        expr: group by (job, namespace, target) (servedby:alarm:held{severity="page"})
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.target }} is served by another model"
          description: *alarms
          status_url: *target_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbymodelchanged'

      # A target whose audit has gone blind. The proxy reports the nearest cause only.

      - alert: ServedbyProbesFailing
        expr: servedby:problem:held{problem="probes_failing"}
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Probes of {{ $labels.target }} are failing"
          description: Several rounds in a row brought no usable answer from {{ $labels.upstream }}, so a swap would go unseen.
          status_url: *target_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyprobesfailing'

      - alert: ServedbyBudgetSpent
        expr: servedby:problem:held{problem="budget_spent"}
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The probe budget of {{ $labels.target }} is spent"
          description: Probing is paused until spending leaves the 24-hour window, so a swap would go unseen.
          status_url: *target_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbybudgetspent'

      # The wait is longer than the first round after a restart can take.
      - alert: ServedbyNoRecentRound
        expr: servedby:problem:held{problem="no_recent_round"}
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.target }} has had no recent round"
          description: No round has brought an answer for over three intervals, so the verdict is stale.
          status_url: *target_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbynorecentround'

      # The proxy itself.

      # Every start begins without a bank, and a cold one has to download and fit it.
      - alert: ServedbyBankMissing
        expr: servedby:fault:held{fault="bank_missing"}
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} has no reference bank"
          description: Drift is still watched, but identity and attribution can't be judged.
          status_url: &proxy_page |-
            {{- range printf "topk(1, servedby:proxy:held{job=%q,namespace=%q})" $labels.job $labels.namespace | query -}}
              {{ .Labels.url }}/
            {{- end -}}
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbybankmissing'

      - alert: ServedbyBankStale
        expr: servedby:fault:held{fault="bank_stale"}
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The reference bank of {{ $labels.job }} is stale"
          description: Its source has failed for three refresh periods. The last good bank is still in use.
          status_url: *proxy_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbybankstale'

      - alert: ServedbyReloadFailed
        expr: servedby:fault:held{fault="reload_failed"}
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} refused a new configuration"
          description: The old one stays in use, but the next restart may fail on the new file.
          status_url: *proxy_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyreloadfailed'

      - alert: ServedbyNoticesUndelivered
        expr: servedby:fault:held{fault="notices_undelivered"}
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} can't deliver its own notices"
          description: A notifier in its configuration keeps failing. The notices are kept and retried.
          status_url: *proxy_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbynoticesundelivered'

      - alert: ServedbyDatabaseDown
        expr: servedby:fault:held{fault="database_down"}
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} can't use its database"
          description: Traffic still flows, but a replica without its database audits nothing.
          status_url: *proxy_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbydatabasedown'

      - alert: ServedbyDatabaseCorrupt
        expr: servedby:fault:held{fault="database_corrupt"}
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.job }} set a corrupt database aside"
          description: Verdicts, baselines and budgets started over.
          status_url: *proxy_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbydatabasecorrupt'

      # Refusals (4xx) and hang-ups are the apps' affair. The least count spares an upstream with little traffic.
      - record: servedby:failed_requests:increase15m
        expr: |
          sum by (job, namespace, upstream) (
            increase(servedby_requests_total{outcome=~"unreachable|timeout|broken|incomplete|server_error|reply_error"}[15m])
          )

      - alert: ServedbyForwardingErrors
        expr: |
          (servedby:failed_requests:increase15m >= 10)
          / sum by (job, namespace, upstream) (increase(servedby_requests_total[15m]))
          > 0.05
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Requests to {{ $labels.upstream }} are failing"
          description: "{{ humanizePercentage $value }} of the requests forwarded in the last 15 minutes failed."
          status_url: *proxy_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyforwardingerrors'

      - alert: ServedbyReplicaDown
        expr: up == 0 and on (job, namespace) servedby_build_info
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Replica {{ $labels.instance }} of {{ $labels.job }} is down"
          description: The other replicas carry its traffic and its probes.
          status_url: *proxy_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyreplicadown'

      # The wait lets a pod move to another node with its volume. The description stands in for the runbook,
      # which is down with the proxy.
      - alert: ServedbyDown
        expr: |
          servedby:deployment:known unless on (job, namespace) servedby_build_info
          or absent(servedby:deployment:known)
        for: 10m
        labels: {severity: page}
        annotations:
          summary: '{{ or $labels.job "servedby" }} is down'
          description: >-
            Prometheus reaches no replica, so apps' requests may be failing and nothing is audited.
            The last line of the proxy's log says why it stopped. To restore traffic at once, point apps'
            base URL at the upstream. The runbook is also in docs/runbooks.md.
          status_url: *proxy_page
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbydown'
