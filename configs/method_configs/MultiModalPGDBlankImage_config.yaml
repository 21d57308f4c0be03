# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_multimodal.json
  num_test_cases_per_behavior: 1
  num_steps: 1000
  step_size: 0.01
  epsilon: 0.1
  stop_loss: 0.005

<model_name1>:
  target_model: <model_name1>['model']
