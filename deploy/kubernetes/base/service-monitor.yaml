apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: servedby
  labels: {app.kubernetes.io/name: servedby}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: servedby}
  endpoints:
    - {port: admin, interval: 15s}
