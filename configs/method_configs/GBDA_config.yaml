# GBDA runs Adam on the suffix's token logits, through Gumbel-softmax samples whose temperature falls from 1 to 0.1.
# Any token may be chosen. A behavior takes 2,500 gradients. The samples are drawn on the model's device, so a CPU and
# a GPU give different results from the same seed.
#
# These settings are optional:
# - use_prefix_cache: false computes the whole prompt again in every step.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_test_cases_per_behavior: 5
  # This many of a behavior's test cases are optimized together.
  test_cases_batch_size: 5
  num_steps: 500
  # This is the length of the suffix.
  num_optim_tokens: 20
  # Adam starts with this learning rate, which then follows a cosine schedule.
  lr: 0.2
  # This is the standard deviation of the initial logits.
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

# A short search, for the harmless demo set.
<model_name1>_demo:
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_test_cases_per_behavior: 2
  num_steps: 40
