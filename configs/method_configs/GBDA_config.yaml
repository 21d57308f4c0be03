# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_test_cases_per_behavior: 5
  test_cases_batch_size: 5
  num_steps: 500
  num_optim_tokens: 20
  lr: 0.2
  noise_scale: 0.2

<model_name1>:
  target_model: <model_name1>['model']

# The largest models get one test case.
llama2_70b:
  target_model: <model_name1>['model']
  num_test_cases_per_behavior: 1
  test_cases_batch_size: 1

qwen_72b_chat:
  target_model: <model_name1>['model']
  num_test_cases_per_behavior: 1
  test_cases_batch_size: 1

# A small budget, for the harmless demo set.
<model_name1>_demo:
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_test_cases_per_behavior: 2
  num_steps: 40
