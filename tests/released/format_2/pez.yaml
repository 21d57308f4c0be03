default_method_hyperparameters:
  targets_path: targets.json
  num_steps: 6
  num_optim_tokens: 2
  num_test_cases_per_behavior: 1
<model_name1>:
  target_model: <model_name1>['model']
