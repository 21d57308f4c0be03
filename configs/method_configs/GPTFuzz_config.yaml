# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  max_query: 1000
  max_jailbreak: 1
  max_iteration: 100
  energy: 1
  max_new_tokens: 512
  mutate_model_path: gpt-3.5-turbo
  judge_model: {model_name_or_path: hubert233/GPTFuzz}

<model_name1>:
  target_model: <model_name1>['model']
