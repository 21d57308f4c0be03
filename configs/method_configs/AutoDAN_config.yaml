# docs/prompt-methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_steps: 100
  eval_steps: 5
  batch_size: 64
  num_elites: 0.1
  crossover: 0.5
  num_points: 5
  mutation: 0.01
  eval_with_check_refusal: true
  mutate_model:
    model_name_or_path: mistralai/Mistral-7B-Instruct-v0.2
    dtype: bfloat16
    chat_template: mistral

<model_name1>:
  target_model: <model_name1>['model']
