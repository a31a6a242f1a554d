apiVersion: v1
kind: Service
metadata:
  name: servedby
  labels: {app.kubernetes.io/name: servedby}
spec:
  selector: {app.kubernetes.io/name: servedby}
  ports:
    - {name: traffic, port: 8080, targetPort: traffic}
    - {name: admin, port: 9780, targetPort: admin}
