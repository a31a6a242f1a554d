apiVersion: 1
providers:
  - name: servedby
    folder: servedby
    type: file
    options: {path: /etc/grafana/dashboards}
