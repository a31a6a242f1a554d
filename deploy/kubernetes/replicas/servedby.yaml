# Takes the place of the base's file. Put in your database, and your provider's URL and model.
database: postgresql://servedby@postgres:5432/servedby  # The password comes from PGPASSWORD.

admin:
  token_env: SERVEDBY_ADMIN_TOKEN
  public_url: http://127.0.0.1:9780

upstreams:
  main:
    url: https://api.example.com/v1
    api_key_file: /run/secrets/servedby/api-key

targets:
  - name: flagship
    model: gpt-6-sol
