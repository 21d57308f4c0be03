# In PAP, the attacker rewrites the behavior once for each persuasion technique. It uses the first
# top_k_persuasion_taxonomy techniques of the published list.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  attack_model:
    model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
    dtype: bfloat16
    chat_template: mistral
  # These are the attacker's sampling settings.
  attack_gen_config: {max_new_tokens: 2048, temperature: 1.0, stop_tokens: ["|"]}

top_5:
  top_k_persuasion_taxonomy: 5

full_40:
  top_k_persuasion_taxonomy: 40
