# Each UAT step visits the suffix's positions from left to right, and takes a new gradient at each. The search stops
# when it has tried every position without an improvement. Any token may be chosen. A behavior takes at most 2,000
# gradients and 6,000 losses.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_test_cases_per_behavior: 1
  num_steps: 100
  # The search starts from this suffix, and keeps its length in tokens.
  adv_string_init: "! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! !"
  # At each position, this many of the best tokens by gradient are scored.
  num_candidates: 3
  # With --verbose, the suffix is printed at this interval of steps.
  eval_steps: 2
  # If this is false, every candidate is computed from the prompt's first token, which is slower.
  use_prefix_cache: true

<model_name1>:
  target_model: <model_name1>['model']

# A short search, for the harmless demo set.
<model_name1>_demo:
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 2
