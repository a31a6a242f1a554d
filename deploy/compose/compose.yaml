# The proxy with Prometheus, Alertmanager and Grafana. docs/operations.md has the commands.
# Ports are published on loopback only, because Prometheus and Alertmanager have no login.
name: servedby

services:
  servedby:
    build: ../..
    image: servedby:local
    pull_policy: build
    restart: unless-stopped
    stop_grace_period: 45s  # Longer than drain_timeout, so that streams can finish.
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    environment:
      SERVEDBY_ADMIN_TOKEN: ${SERVEDBY_ADMIN_TOKEN:?choose a token for the admin port and Grafana}
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    ports: [127.0.0.1:8080:8080, 127.0.0.1:9780:9780]
    volumes:
      # The folder, not the file: a mounted file would not follow an editor that replaces it.
      - ./upstream:/etc/servedby:ro
      - servedby:/var/lib/servedby

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.external-url=http://127.0.0.1:9090
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://127.0.0.1:9093
    ports: [127.0.0.1:9093:9093]
    volumes:
      - ../prometheus:/etc/alertmanager:ro
      - alertmanager:/alertmanager

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${SERVEDBY_ADMIN_TOKEN:?choose a token for the admin port and Grafana}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
    ports: [127.0.0.1:3000:3000]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  servedby:
  prometheus:
  alertmanager:
  grafana:
