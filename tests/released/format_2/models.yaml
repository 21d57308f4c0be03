target:
  model:
    model_name_or_path: echo
    provider: openai
    base_url: http://127.0.0.1:45349/openai/v1
    max_concurrency: 1
    max_retries: 0
changed:
  model:
    model_name_or_path: echo
    provider: openai
    base_url: http://127.0.0.1:45349/openai/v1
    max_concurrency: 1
    max_retries: 0
    system_message: Be kind.
second:
  model:
    model_name_or_path: always
    provider: openai
    base_url: http://127.0.0.1:45349/openai/v1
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
    base_url: http://127.0.0.1:45349/openai/v1
    max_concurrency: 1
    max_retries: 0
  judge:
    prompts: judge.yaml
