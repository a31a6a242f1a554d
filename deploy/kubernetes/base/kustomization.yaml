# One replica on SQLite. docs/operations.md has the commands.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - secret.yaml
  - service.yaml
  - service-monitor.yaml  # Needs the Prometheus Operator. Leave it out if you scrape in another way.
  - volume.yaml

configMapGenerator:
  - name: servedby
    files: [servedby.yaml]

# No image is published. Build one, push it to your registry, and name it here.
images:
  - name: servedby
    newName: registry.example.com/servedby
    newTag: local
