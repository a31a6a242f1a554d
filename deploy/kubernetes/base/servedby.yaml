# Put in your provider's URL and model. config/full.yaml shows every key.
# The image sets the listening addresses and the data folder.
admin:
  token_env: SERVEDBY_ADMIN_TOKEN
  public_url: http://127.0.0.1:9780  # Where the links in alerts lead: a port-forward, or your ingress.

upstreams:
  main:
    url: https://api.example.com/v1
    api_key_file: /run/secrets/servedby/api-key  # A file, so that the key rotates with no restart.

targets:
  - name: flagship
    model: gpt-6-sol
