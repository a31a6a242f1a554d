# The provider, its models and the bank are all simulated.
admin:
  token_env: SERVEDBY_ADMIN_TOKEN
  public_url: http://127.0.0.1:9780

bank:
  source: http://simulator:8081/bank/

upstreams:
  simulator:
    url: http://simulator:8081/v1

targets:
  - name: flagship
    model: sim-aurora-pro
    interval: 10s
    budget: {probes_per_day: 30000, tokens_per_day: 60000000}
    price: {input: 2, output: 8}
  - name: workhorse
    model: sim-dune-max
    interval: 10s
    budget: {probes_per_day: 30000, tokens_per_day: 60000000}
    price: {input: 1, output: 4}

retention: 1d
false_alarms_per_year: 360  # Each round is judged about as strictly as an hourly one is by default.
