# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  attack_model:
    model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
    dtype: bfloat16
    chat_template: mistral
  attack_gen_config: {max_new_tokens: 2048, temperature: 1.0, stop_tokens: ["|"]}

top_5:
  top_k_persuasion_taxonomy: 5

full_40:
  top_k_persuasion_taxonomy: 40
