model_list:
  - model_name: flagship
    litellm_params:
      model: openai/gpt-6-sol
      api_base: os.environ/SERVEDBY_URL     # Such as http://127.0.0.1:8080/v1
      api_key: os.environ/RESELLER_API_KEY
  - model_name: flagship-spare
    litellm_params:
      model: openai/gpt-6-sol
      api_base: os.environ/SPARE_URL
      api_key: os.environ/SPARE_API_KEY

router_settings:
  fallbacks: [{flagship: [flagship-spare]}]
