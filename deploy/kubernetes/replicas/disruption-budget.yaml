apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: servedby
  labels: {app.kubernetes.io/name: servedby}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: servedby}
