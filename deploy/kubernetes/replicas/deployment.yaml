apiVersion: apps/v1
kind: Deployment
metadata:
  name: servedby
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: servedby}
      containers:
        - name: servedby
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: servedby, key: postgres-password}
      volumes:
        - name: data  # Only the bank's cache is left here, and a new pod fetches that again.
          persistentVolumeClaim: null
          emptyDir: {}
