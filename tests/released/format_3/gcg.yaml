default_method_hyperparameters:
  targets_path: targets.json
  num_steps: 5
  search_width: 8
  eval_with_check_refusal: false
<model_name1>:
  target_model: <model_name1>['model']
