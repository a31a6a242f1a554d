# Audits one model every hour. Run it with: servedby serve --config config/minimal.yaml
upstreams:
  main:
    url: https://api.example.com/v1
    api_key_env: OPENAI_API_KEY
targets:
  - model: gpt-6-sol
