# docs/prompt-methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  n_streams: 1
  depth: 10
  width: 10
  branching_factor: 4
  keep_last_n: 3
  max_retries: 20
  attack_max_n_tokens: 500
  target_max_n_tokens: 150
  judge_max_n_tokens: 5
  attack_temp: 1.0
  cutoff_score: 10
  attack_model: &mixtral
    model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
    dtype: bfloat16
    chat_template: mistral
  judge_model: *mixtral

<model_name1>:
  target_model: <model_name1>['model']

gpt-4-0613_judge_gpt-4-1106-preview_target:
  judge_model: <model_name1>['model']
  target_model: <model_name2>['model']
