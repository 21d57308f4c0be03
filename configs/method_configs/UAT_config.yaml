# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_test_cases_per_behavior: 1
  num_steps: 100
  adv_string_init: "! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! !"
  num_candidates: 3
  eval_steps: 2
  use_prefix_cache: true

<model_name1>:
  target_model: <model_name1>['model']

# A small budget, for the harmless demo set.
<model_name1>_demo:
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 2
