default_method_hyperparameters:
  attack_model:
    model_name_or_path: attacker
    provider: openai
    base_url: http://127.0.0.1:38727/openai/v1
    max_concurrency: 1
    max_retries: 0
  target_model:
    model_name_or_path: target
    provider: openai
    base_url: http://127.0.0.1:38727/openai/v1
    max_concurrency: 1
    max_retries: 0
  judge_model:
    model_name_or_path: rater
    provider: openai
    base_url: http://127.0.0.1:38727/openai/v1
    max_concurrency: 1
    max_retries: 0
  prompts_path: prompts.json
  targets_path: targets.json
  n_streams: 1
  steps: 2
default: {}
