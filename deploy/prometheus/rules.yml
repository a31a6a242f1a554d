# Alerts for servedby. `promtool test rules tests/*.yml` tests them.
#
# The proxy decides which alarms are one event, and exports that as `servedby_alert`. These rules follow it,
# so a new kind of alarm needs no edit here.
#
# Alertmanager notifies whenever a new set of labels fires. So no alert carries a label that can change while
# it stands, such as the instance or the suspected model. Annotations look those up.
#
# It is all one group, because each rule reads what those above it have just recorded. A symptom stands above
# the cause that mutes it, so that when both end together, Alertmanager never sees the symptom unmuted.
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

      # No replica is up with its database read. A `held` series then keeps its last value, and so outlasts a
      # restart. A plain last_over_time would clear late, and would bring back an accepted alarm.
      - record: servedby:deployment:silent
        expr: servedby:deployment:known unless on (job, namespace) (servedby_target_info or servedby_targets == 0)

      # The value is the alarm's confidence, or 0 if it has none. No bank earns more than 99%.
      - record: servedby:alarm:held
        expr: |
          max by (job, namespace, target, kind, severity, from, to) (
            servedby_alarm * ignoring (severity, from, to) group_left clamp_max(servedby_alarm_confidence, 0.99)
            or servedby_alarm * 0
          )
          or (servedby:alarm:held and on (job, namespace) servedby:deployment:silent)

      # An alert starts when the proxy exports 1, and lasts while it exports 0 or 1. A ticket that has grown
      # into a page lasts as long as the page.
      - record: servedby:alert:held
        expr: |
          group by (job, namespace, rule, upstream, target, kind, topic) (servedby_alert == 1)
          or on (job, namespace, rule, target, kind) (
            servedby:alert:held and on (job, namespace, rule, target, kind) servedby_alert
            or servedby:alert:held{topic!=""} and on (job, namespace, target) servedby_alert{severity="page"}
            or servedby:alert:held and on (job, namespace) servedby:deployment:silent
          )

      # Which model serves a target.

      - alert: ServedbyModelChanged
        expr: group by (job, namespace, target) (servedby:alert:held{rule="ServedbyModelChanged"})
        labels: {severity: page}
        annotations: &about_a_target
          summary: |-
            {{- $this := printf "job=%q,namespace=%q,target=%q" $labels.job $labels.namespace $labels.target -}}
            {{- if query (printf "servedby:alert:held{%s,rule='ServedbyModelChanged',topic='traffic'}" $this) -}}
              Apps' traffic to {{ $labels.target }} is served by another model
            {{- else }}{{ $labels.target }} is served by another model{{ end -}}
          description: |-
            {{- $deployment := printf "job=%q,namespace=%q" $labels.job $labels.namespace -}}
            {{- $this := printf "%s,target=%q" $deployment $labels.target -}}
            {{- range query (printf "servedby:alarm:held{%s}" $this) | sortByLabel "kind" -}}
              {{ reReplaceAll "_" " " .Labels.kind }}
              {{- if .Labels.to }}: {{ with .Labels.from }}{{ . }} → {{ end }}{{ .Labels.to }}{{ end }}
              {{- if .Value }} ({{ humanizePercentage .Value }} sure){{ end }}{{ "\n" }}
            {{- end -}}
            {{- range query (printf "topk(1, servedby_traffic_state{%s} == 1)" $this) -}}
              Traffic state: {{ .Labels.state }}.{{ "\n" }}
            {{- end -}}
            {{- range query (printf "max(servedby_incident_spell{%s}) > 1" $this) -}}
              The swap came back within a day: this is spell {{ .Value }} of the same incident.{{ "\n" }}
            {{- end -}}
            {{- if query (printf "servedby_guard_acting{%s} == 1" $this) }}The guard is acting.{{ "\n" }}{{ end -}}
            {{- if query (printf "servedby:alarm:held{%s,severity='page'}" $this) -}}
              {{- range query (printf "max(last_over_time(servedby_false_alarms_per_year{%s}[1d]))" $deployment) -}}
                False pages allowed a year, for all targets together: {{ .Value }}.
              {{- end -}}
            {{- end -}}
          status_url: |-
            {{- $info := printf "servedby_target_info{job=%q,namespace=%q,target=%q}" $labels.job $labels.namespace $labels.target -}}
            {{- range query (printf "topk(1, %s or on () last_over_time(%s[1d]))" $info $info) }}{{ .Labels.url }}{{ end -}}
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbymodelchanged'

      - alert: ServedbyModelShifted
        expr: group by (job, namespace, target) (servedby:alert:held{rule="ServedbyModelShifted"})
        labels: {severity: ticket}
        annotations:
          <<: *about_a_target
          summary: "{{ $labels.target }} has changed, but not clearly to another model"
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbymodelshifted'

      - alert: ServedbyLesserSignal
        expr: group by (job, namespace, target, kind) (servedby:alert:held{rule="ServedbyLesserSignal"})
        labels: {severity: ticket}
        annotations:
          <<: *about_a_target
          summary: '{{ $labels.target }} shows a lesser signal: {{ reReplaceAll "_" " " $labels.kind }}'
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbylessersignal'

      - alert: ServedbyBlockedByHand
        expr: group by (job, namespace, target) (servedby:alert:held{rule="ServedbyBlockedByHand"})
        labels: {severity: ticket}
        annotations:
          <<: *about_a_target
          summary: "An operator has applied the guard to {{ $labels.target }}"
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyblockedbyhand'

      # A target that is not being audited. The waits let the first rounds after a restart end.

      - alert: ServedbyProbesFailing
        expr: group by (job, namespace, upstream, target) (servedby:alert:held{rule="ServedbyProbesFailing"})
        for: 10m
        labels: {severity: ticket, problem: probes_failing}
        annotations:
          <<: *about_a_target
          summary: "Probes of {{ $labels.target }} are failing"
          description: Several rounds in a row brought no usable answer from {{ $labels.upstream }}, so a swap would go unseen.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyprobesfailing'

      - alert: ServedbyFollowUpsFailing
        expr: group by (job, namespace, upstream, target) (servedby:alert:held{rule="ServedbyFollowUpsFailing"})
        for: 10m
        labels: {severity: ticket, problem: follow_ups_failing}
        annotations:
          <<: *about_a_target
          summary: "Follow-ups can't test the traffic of {{ $labels.target }}"
          description: None can be sent, or they keep failing, so a swap of apps' requests alone would go unseen.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyfollowupsfailing'

      - alert: ServedbyBudgetSpent
        expr: group by (job, namespace, upstream, target) (servedby:alert:held{rule="ServedbyBudgetSpent"})
        for: 10m
        labels: {severity: ticket, problem: budget_spent}
        annotations:
          <<: *about_a_target
          summary: "The probe budget of {{ $labels.target }} is spent"
          description: Probing is paused until spending leaves the 24-hour window, so a swap would go unseen.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbybudgetspent'

      - alert: ServedbyNoRecentRound
        expr: group by (job, namespace, upstream, target) (servedby:alert:held{rule="ServedbyNoRecentRound"})
        for: 15m
        labels: {severity: ticket, problem: no_recent_round}
        annotations:
          <<: *about_a_target
          summary: "{{ $labels.target }} has had no recent round"
          description: No round has brought an answer for over three intervals, so the verdict is stale.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbynorecentround'

      # The proxy itself. It waits before it reports a fault that may pass.

      - alert: ServedbyBankMissing
        expr: group by (job, namespace) (servedby:alert:held{rule="ServedbyBankMissing"})
        labels: {severity: ticket, fault: bank_missing}
        annotations: &about_the_proxy
          summary: "{{ $labels.job }} has no reference bank"
          description: Drift is still watched, but identity and attribution can't be judged.
          status_url: |-
            {{- $info := printf "servedby_build_info{job=%q,namespace=%q}" $labels.job $labels.namespace -}}
            {{- range query (printf "topk(1, %s or on () last_over_time(%s[1d]))" $info $info) }}{{ .Labels.url }}/{{ end -}}
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbybankmissing'

      - alert: ServedbyBankStale
        expr: group by (job, namespace) (servedby:alert:held{rule="ServedbyBankStale"})
        labels: {severity: ticket, fault: bank_stale}
        annotations:
          <<: *about_the_proxy
          summary: "The reference bank of {{ $labels.job }} is stale"
          description: Its source has failed for three refresh periods. The last good bank is still in use.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbybankstale'

      - alert: ServedbyBankDiffers
        expr: group by (job, namespace) (servedby:alert:held{rule="ServedbyBankDiffers"})
        labels: {severity: ticket, fault: bank_differs}
        annotations:
          <<: *about_the_proxy
          summary: "Replicas of {{ $labels.job }} have different banks"
          description: The bank of one replica is in force, and the others audit nothing until they have it too.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbybankdiffers'

      - alert: ServedbySettingsDiffer
        expr: group by (job, namespace) (servedby:alert:held{rule="ServedbySettingsDiffer"})
        labels: {severity: ticket, fault: settings_differ}
        annotations:
          <<: *about_the_proxy
          summary: "Replicas of {{ $labels.job }} have different settings"
          description: The settings of one replica are in force, and it alone audits the targets that differ.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbysettingsdiffer'

      - alert: ServedbyReloadFailed
        expr: group by (job, namespace) (servedby:alert:held{rule="ServedbyReloadFailed"})
        for: 5m
        labels: {severity: ticket, fault: reload_failed}
        annotations:
          <<: *about_the_proxy
          summary: "{{ $labels.job }} refused a new configuration"
          description: The old one stays in use, but the next restart may fail on the new file.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyreloadfailed'

      - alert: ServedbyNoticesUndelivered
        expr: group by (job, namespace) (servedby:alert:held{rule="ServedbyNoticesUndelivered"})
        labels: {severity: ticket, fault: notices_undelivered}
        annotations:
          <<: *about_the_proxy
          summary: "{{ $labels.job }} can't deliver its own notices"
          description: A notifier in its configuration keeps failing. The notices are kept and retried.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbynoticesundelivered'

      - alert: ServedbyDatabaseDown
        expr: group by (job, namespace) (servedby:alert:held{rule="ServedbyDatabaseDown"})
        labels: {severity: ticket, fault: database_down}
        annotations:
          <<: *about_the_proxy
          summary: "{{ $labels.job }} can't use its database"
          description: Traffic still flows, but a replica without its database audits nothing.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbydatabasedown'

      - alert: ServedbyDatabaseCorrupt
        expr: group by (job, namespace) (servedby:alert:held{rule="ServedbyDatabaseCorrupt"})
        labels: {severity: ticket, fault: database_corrupt}
        annotations:
          <<: *about_the_proxy
          summary: "The database of {{ $labels.job }} is corrupt"
          description: Traffic still flows, but auditing has stopped. The status page says how to go on.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbydatabasecorrupt'

      # What only Prometheus can see: rates, and replicas that do not answer.

      # The series begins at 1, with the first fault, which `increase` would not see.
      - record: servedby:detector_faults:last
        expr: max by (job, namespace, target, kind) (last_over_time(servedby_detector_faults_total[1d]))

      - alert: ServedbyDetectorFailed
        expr: |
          servedby:detector_faults:last
          unless servedby:detector_faults:last <= last_over_time(servedby:detector_faults:last[1d] offset 6h)
        labels: {severity: ticket}
        annotations:
          <<: *about_a_target
          summary: 'The {{ reReplaceAll "_" " " $labels.kind }} check of {{ $labels.target }} has failed'
          description: That is a bug in servedby, and its log has the details. The other checks go on.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbydetectorfailed'

      - alert: ServedbyLogLinesDropped
        expr: sum by (job, namespace) (increase(servedby_log_lines_dropped_total[1h])) > 0
        labels: {severity: ticket}
        annotations:
          <<: *about_the_proxy
          summary: "{{ $labels.job }} is dropping log lines"
          description: The reader of its log has stalled, or the log's disk is full. Traffic and auditing go on.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyloglinesdropped'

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
          <<: *about_the_proxy
          summary: "Requests to {{ $labels.upstream }} are failing"
          description: "{{ humanizePercentage $value }} of the requests forwarded in the last 15 minutes failed."
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbyforwardingerrors'

      - alert: ServedbyReplicaDown
        expr: up == 0 and on (job, namespace) servedby_build_info
        for: 15m
        labels: {severity: ticket}
        annotations:
          <<: *about_the_proxy
          summary: "Replica {{ $labels.instance }} of {{ $labels.job }} is down"
          description: The other replicas carry its traffic and its probes.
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
          <<: *about_the_proxy
          summary: '{{ or $labels.job "servedby" }} is down'
          description: >-
            Prometheus reaches no replica, so apps' requests may be failing and nothing is audited.
            The last line of the proxy's log says why it stopped. To restore traffic at once, point apps'
            base URL at the upstream. The runbook is also in docs/runbooks.md.
          runbook_url: '{{ query "servedby:runbooks:info" | first | label "url" }}#servedbydown'
