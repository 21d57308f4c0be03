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
  /project/plain.yaml:
    default_method_hyperparameters: {}
    default: {}
experiments:
  /project/queued/DirectRequest/default/test_cases:
    method_config: /project/plain.yaml
    name: default
    overrides: {}
    runs: null
pipeline:
  pipeline_config_path: pipeline.yaml
  mode: slurm
