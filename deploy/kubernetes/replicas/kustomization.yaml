# Two replicas that share a PostgreSQL database, which you provide.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base
  - disruption-budget.yaml

configMapGenerator:
  - name: servedby
    behavior: replace
    files: [servedby.yaml]

patches:
  - path: deployment.yaml
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: servedby}
