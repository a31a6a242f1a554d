# Every key, with its default unless a comment says otherwise. docs/configuration.md is the reference.
# Relative paths start from this file's folder.

listen: 127.0.0.1:8080                # Apps' base URL is http://127.0.0.1:8080/v1. null: only audit.
drain_timeout: 30s                    # After SIGTERM, how long streams may take to finish.

admin:
  listen: 127.0.0.1:9780              # Metrics, health, the API and the status page.
  token_env: SERVEDBY_ADMIN_TOKEN     # Or token_file. Default: one is generated in data_dir.
  public_url: https://servedby.example.com  # For links in alerts. Default: the listening address.

currency: USD                         # A label for prices and costs. No default.
data_dir: ./data                      # Default: the user's data folder.
# database: postgresql://servedby@db.example.com/servedby  # For replicas. Default: SQLite in data_dir.
retention: 90d

bank:
  source: https://lm.ikale.io/data/   # Or a local file or folder.
  refresh: 1d
  # sha256: 0123456789abcdef          # Pins the revision that `servedby bank info` prints.
  # scorer: modeltrace                # Default: the discriminant, wherever the bank has reference answers.

upstreams:
  reseller:                           # With no prefix, it takes every path that no other upstream does.
    url: https://api.example.com/v1
    api_key_env: RESELLER_API_KEY     # Or api_key_file. For probes; apps keep sending their own keys.
    connect_timeout: 10s
    read_timeout: 30m                 # Of silence. A live stream has no limit.
    # ca_file: private-ca.pem
    # proxy: http://proxy.example.com:3128
    # api_key_header: X-Gateway-Key   # Default: the dialect's own, or api-key for Azure's URLs.
  vendor:
    url: https://api.vendor.example/v1
    prefix: /vendor                   # Apps reach it at http://127.0.0.1:8080/vendor/v1.
    api_key_env: VENDOR_API_KEY

defaults:                             # Any target key, for every target. Sections merge key by key.
  interval: 1h

targets:
  - name: flagship                    # Default: UPSTREAM/MODEL.
    upstream: reseller                # Optional when there is one upstream.
    model: gpt-6-sol
    expect: gpt-6-sol                 # Default: the bank's name for `model`.
    reference: genuine                # Test for drift against this target. Default: against its own past.
    aliases: [sol-prod]               # Other names that replies may report. Default: none.
    on_mismatch: observe              # Or header, block or failover.
    # failover: genuine               # With `on_mismatch: failover`: the target that takes the requests.
    # failover_keys:                  # Apps' keys that may borrow its key. Default: this target's probe key.
    #   - api_key_env: APP_KEY        # Or api_key_file.
    interval: 1h
    budget:                           # Caps on any 24 hours; null is no cap.
      probes_per_day: 120
      tokens_per_day: 1000000
      cost_per_day: 5                 # No default; needs a price.
    price:                            # For a million tokens. No default.
      input: 2.50
      cached_input: 0.25              # Default: as other input.
      cache_write: 3.125              # Default: as other input.
      output: 10
    # tokenizer: ./tokenizer.json     # An open model's, for an exact bill. Default: by the model's name.

  - name: genuine
    upstream: vendor
    model: gpt-6-sol
    price: {input: 2.50, output: 10}
    api: chat                         # Or responses, messages or gemini.
    # api_key_env: AUDIT_API_KEY      # Or api_key_file. Default: the upstream's.
    stream: true
    parallel: 3                       # Probes in flight at once, from 1 to 3.
    timeout: 5m                       # For each probe.
    early_stop: true                  # Stop reading a list that goes on far past its length.
    # reasoning_effort: low           # Default: the effort at which the bank knows the model.
    # service_tier: flex
    # headers: {OpenAI-Project: audits}
    # body: {provider: {order: [vendor]}}
    # challenges: challenges.json     # Default: drawn from the bank's wordings.
    # system_prompt_file: agent.txt   # For a relay that refuses requests without one.
    # follow_up:                      # Sends a few of the apps' requests again. Default: off.
    #   key: app                      # Required. Whose key pays: app or probe.
    #   interval: 6h
    #   max_input_tokens: 200000      # Default: only the budget limits the size.
    # context_check: {tokens: 100000, interval: 1d}  # Default: off.

budget:                               # For all targets together. Default: no cap.
  probes_per_day: 300
  tokens_per_day: 2000000
  cost_per_day: 8

false_alarms_per_year: 1              # Pages, for all targets together.

notify:                               # Default: none. Each has one of url, url_env and url_file.
  - url: json://alerts.example.com/servedby
    min_severity: page                # Default: ticket, which is everything.
# heartbeat_url: https://watcher.example.com/ping/servedby

# blind:                              # Adds the virtual model blindtest/blind.
#   token_env: SERVEDBY_BLIND_TOKEN   # Or token_file.
#   pool: [flagship, genuine]         # Default: every target.
#   budget: {requests_per_day: 1000, tokens_per_day: 1000000}  # Apart from the probes' budgets.
