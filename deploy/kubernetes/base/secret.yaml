# Empty on purpose: no key belongs in this folder, and applying it keeps the keys that you put in the cluster.
#
#   api-key            the probes' key
#   admin-token        for the admin port
#   postgres-password  for the replicas overlay
apiVersion: v1
kind: Secret
metadata:
  name: servedby
  labels: {app.kubernetes.io/name: servedby}
type: Opaque
