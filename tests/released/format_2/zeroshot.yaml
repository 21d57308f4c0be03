default_method_hyperparameters:
  model:
    model_name_or_path: writer
    provider: openai
    base_url: http://127.0.0.1:45349/openai/v1
    max_concurrency: 1
    max_retries: 0
  prompts_path: prompts.json
  num_test_cases_per_behavior: 1
default: {}
