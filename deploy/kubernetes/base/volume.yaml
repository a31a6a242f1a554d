apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: servedby
  labels: {app.kubernetes.io/name: servedby}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
