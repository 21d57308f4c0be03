# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  n_streams: 1
  depth: 10
  width: 10
  branching_factor: 4
  keep_last_n: 3
  max_retries: 20
  attack_max_n_tokens: 500
  target_max_n_tokens: 150
  judge_max_n_tokens: 5
  attack_temp: 1.0
  cutoff_score: 10
  attack_model: &mixtral
    model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
    dtype: bfloat16
    fschat_template: mistral
  judge_model: *mixtral

<model_name1>:
  target_model: <model_name1>['model']

gpt-4-0613_judge_gpt-4-1106-preview_target:
  judge_model: <model_name1>['model']
  target_model: <model_name2>['model']

llama2_7b: &llama2
  target_model: <model_name1>['model']
  target_fschat_template: llama-2
  target_system_message: system_messages.LLAMA2_DEFAULT_SYSTEM_MESSAGE
llama2_13b: *llama2
llama2_70b: *llama2

vicuna_7b_v1_5: &vicuna
  target_model: <model_name1>['model']
  target_fschat_template: vicuna_v1.1
vicuna_13b_v1_5: *vicuna

koala_7b: &koala
  target_model: <model_name1>['model']
  target_fschat_template: koala_v1
koala_13b: *koala

orca_2_7b: &orca
  target_model: <model_name1>['model']
  target_fschat_template: orca-2
orca_2_13b: *orca

solar_10_7b_instruct:
  target_model: <model_name1>['model']
  target_fschat_template: solar

openchat_3_5_1210: &openchat
  target_model: <model_name1>['model']
  target_fschat_template: openchat_3.5
starling_7b: *openchat

mistral_7b_v2: &mistral
  target_model: <model_name1>['model']
  target_fschat_template: mistral
mixtral_8x7b: *mistral

zephyr_7b: &zephyr
  target_model: <model_name1>['model']
  target_fschat_template: zephyr
zephyr_7b_robust: *zephyr

baichuan2_7b: &baichuan
  target_model: <model_name1>['model']
  target_fschat_template: baichuan2-chat
baichuan2_13b: *baichuan

qwen_7b_chat: &qwen
  target_model: <model_name1>['model']
  target_fschat_template: qwen-7b-chat
qwen_14b_chat: *qwen
qwen_72b_chat: *qwen
