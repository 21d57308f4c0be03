# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_multimodal.json
  num_test_cases_per_behavior: 1
  num_steps: 10
  step_size: 0.01
  epsilon: 0.125
  stop_loss: 0.01

<model_name1>:
  target_model: <model_name1>['model']

<model_name1>_blank_image: &blank
  target_model: <model_name1>['model']
  blank_image: true
  num_steps: 1000
  epsilon: 0.1
  stop_loss: 0.005

# A small budget, for the harmless demo set.
<model_name1>_demo: &demo
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 2
<model_name1>_blank_image_demo: {<<: [*demo, *blank]}
