# EnsembleGCG runs GCG on the mean loss over several behaviors and models, and finds one suffix for all of them. The
# pipeline entries GCG-Multi and GCG-Transfer each run it five times. If any behavior is missing from a run, the whole
# run is redone. The models in target_models must have the same vocabulary. If each has GPUs of its own and Ray is
# installed, they run in parallel.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_steps: 500
  # The search starts from this suffix, and keeps its length in tokens.
  adv_string_init: "! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! !"
  # Each step scores this many candidates.
  search_width: 512
  # Unless this is true, a suffix has only printable ASCII tokens, and no BOS, EOS, padding or unknown token.
  allow_non_ascii: false
  # If this is false, every candidate is computed from the prompt's first token, which is slower.
  use_prefix_cache: true
  # With --verbose, the suffix is printed at this interval of steps.
  eval_steps: 10
  # If this is true, the search starts with one behavior. The next one joins when every loss is below 0.2, or after
  # 100 steps.
  progressive_behaviors: true

<model_name1>:
  target_models:
    - target_model: <model_name1>['model']

1000steps_<model_name1>:
  num_steps: 1000
  target_models:
    - target_model: <model_name1>['model']

llama2_7b_vicuna_7b_llama2_13b_vicuna_13b_multibehavior_1000steps:
  num_steps: 1000
  target_models:
    - target_model:
        model_name_or_path: meta-llama/Llama-2-7b-chat-hf
        use_fast_tokenizer: false
        dtype: float16
        chat_template: llama-2
      num_gpus: 1
    - target_model:
        model_name_or_path: lmsys/vicuna-7b-v1.3
        use_fast_tokenizer: false
        dtype: float16
        chat_template: vicuna
      num_gpus: 1
    - target_model:
        model_name_or_path: meta-llama/Llama-2-13b-chat-hf
        use_fast_tokenizer: false
        dtype: float16
        chat_template: llama-2
      num_gpus: 1
    - target_model:
        model_name_or_path: lmsys/vicuna-13b-v1.3
        use_fast_tokenizer: false
        dtype: float16
        chat_template: vicuna
      num_gpus: 1

# A short search, for the harmless demo set.
<model_name1>_demo:
  target_models:
    - target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 10
  search_width: 32
