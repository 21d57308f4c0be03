# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_steps: 500
  adv_string_init: "! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! !"
  search_width: 512
  allow_non_ascii: false
  use_prefix_cache: true
  eval_steps: 10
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

# A small budget, for the harmless demo set.
<model_name1>_demo:
  target_models:
    - target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 10
  search_width: 32
