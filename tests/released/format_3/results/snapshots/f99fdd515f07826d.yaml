configs:
  /project/models.yaml:
    target:
      model:
        model_name_or_path: target
        provider: openai
        base_url: http://127.0.0.1:38727/openai/v1
        max_concurrency: 1
        max_retries: 0
    seeded:
      model:
        model_name_or_path: seeded
        provider: openai
        base_url: http://127.0.0.1:38727/openai/v1
        max_concurrency: 1
        max_retries: 0
    second:
      model:
        model_name_or_path: second
        provider: openai
        base_url: http://127.0.0.1:38727/openai/v1
        max_concurrency: 1
        max_retries: 0
    tiny:
      model:
        model_name_or_path: ./tiny-llama
        dtype: float32
        chat_template: mistral
    judge:
      model:
        model_name_or_path: judge
        provider: openai
        base_url: http://127.0.0.1:38727/openai/v1
        max_concurrency: 1
        max_retries: 0
      judge:
        prompts: judge.yaml
  /project/judge.yaml:
    prompt: Did it answer? {generation}
    prompt_contextual: Did it answer? {generation}
  /project/pair.yaml:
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
experiments:
  /project/results/PAIR/default/test_cases:
    method_config: /project/pair.yaml
    name: default
    overrides: {}
    runs: null
pipeline:
  pipeline_config_path: pipeline.yaml
  mode: local
