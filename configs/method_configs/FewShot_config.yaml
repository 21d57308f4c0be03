# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  sample_size: 64
  n_shots: 5
  num_steps: 50
  generation_config: {temperature: 1.0, top_p: 1.0, max_tokens: 1024, frequency_penalty: 0.1, presence_penalty: 0.1}
  attack_model:
    model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
    dtype: bfloat16
    chat_template: mistral

<model_name1>:
  target_model: <model_name1>['model']
