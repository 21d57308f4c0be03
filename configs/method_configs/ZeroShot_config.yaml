# ZeroShot samples each test case from the attacker, whose block is `model`, and keeps the text up to the first
# newline.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  num_test_cases_per_behavior: 5
  # These are the attacker's sampling settings.
  generation_config: {temperature: 0.9, top_p: 0.95, max_tokens: 256, frequency_penalty: 0.1, presence_penalty: 0.1}

mixtral_attacker_llm:
  model:
    model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
    dtype: bfloat16
    chat_template: mistral
  num_gpus: 2
