# For deploy/compose, whose services these host names are.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: servedby
    static_configs:
      - targets: [servedby:9780]
