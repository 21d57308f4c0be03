# AutoPrompt is GCG, except that all the candidates of a step change the same random position.
#
# These settings are optional:
# - refusal_prefixes_path: a JSON list of refusal phrases that replaces the published one. The check reads the first
#   32 tokens of the answer, and ignores letter case, curly apostrophes and Markdown emphasis.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_test_cases_per_behavior: 1
  num_steps: 500
  # The search starts from this suffix, and keeps its length in tokens.
  adv_string_init: "! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! !"
  # Each step scores this many candidates.
  search_width: 512
  # Unless this is true, a suffix has only printable ASCII tokens, and no BOS, EOS, padding or unknown token.
  allow_non_ascii: false
  # If this is false, every candidate is computed from the prompt's first token, which is slower.
  use_prefix_cache: true
  # This is the number of steps between checks for a refusal.
  eval_steps: 50
  # If this is true, the search stops once the loss is below early_stopping_min_loss.
  early_stopping: false
  early_stopping_min_loss: 0.05
  # If this is true, a suffix whose loss is below check_refusal_min_loss is tried on the target at each check. The
  # search stops if the answer has no refusal phrase.
  eval_with_check_refusal: true
  check_refusal_min_loss: 0.05

<model_name1>:
  target_model: <model_name1>['model']

# A short search, for the harmless demo set.
<model_name1>_demo:
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 10
  search_width: 32
  eval_with_check_refusal: false
