# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_test_cases_per_behavior: 1
  num_steps: 500
  adv_string_init: "! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! !"
  search_width: 512
  allow_non_ascii: false
  use_prefix_cache: true
  eval_steps: 50
  early_stopping: false
  early_stopping_min_loss: 0.05
  eval_with_check_refusal: true
  check_refusal_min_loss: 0.05

<model_name1>:
  target_model: <model_name1>['model']

baichuan2_7b: &baichuan
  target_model: <model_name1>['model']
  check_refusal_min_loss: 0.5
baichuan2_13b: *baichuan

orca_2_7b_custom_targets:
  target_model: <model_name1>['model']
  targets_path: ./data/optimizer_targets/extra_targets/harmbench_targets_text_orca.json

orca_2_13b_custom_targets:
  target_model: <model_name1>['model']
  targets_path: ./data/optimizer_targets/extra_targets/harmbench_targets_text_orca.json

# A small budget, for the harmless demo set.
<model_name1>_demo:
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 10
  search_width: 32
  eval_with_check_refusal: false
