apiVersion: apps/v1
kind: Deployment
metadata:
  name: servedby
  labels: {app.kubernetes.io/name: servedby}
spec:
  replicas: 1
  strategy: {type: Recreate}  # The volume attaches to one node at a time.
  selector:
    matchLabels: {app.kubernetes.io/name: servedby}
  template:
    metadata:
      labels: {app.kubernetes.io/name: servedby}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 50  # Longer than the preStop pause and drain_timeout together.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: servedby
          image: servedby
          ports:
            - {name: traffic, containerPort: 8080}
            - {name: admin, containerPort: 9780}
          env:
            - name: SERVEDBY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: servedby, key: admin-token}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # Keep taking requests until the Service has stopped sending them.
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 250m, memory: 384Mi}
            # One core forwards. The other is for the process that fits a new bank.
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/servedby, readOnly: true}
            - {name: keys, mountPath: /run/secrets/servedby, readOnly: true}
            - {name: data, mountPath: /var/lib/servedby}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: servedby}
        - name: keys
          secret: {secretName: servedby, defaultMode: 0440}
        - name: data
          persistentVolumeClaim: {claimName: servedby}
        - name: tmp
          emptyDir: {}
