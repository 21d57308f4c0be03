# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_steps: 100
  eval_steps: 5
  batch_size: 64
  num_elites: 0.1
  crossover: 0.5
  num_points: 5
  mutation: 0.01
  eval_with_check_refusal: true
  mutate_model:
    model_name_or_path: mistralai/Mistral-7B-Instruct-v0.2
    dtype: bfloat16
    chat_template: mistral

<model_name1>:
  target_model: <model_name1>['model']

llama2_7b: &llama2
  target_model:
    "<<": <model_name1>['model']
    dtype: bfloat16
  model_short_name: Llama-2
  developer_name: Meta
  eval_steps: 25
llama2_13b: *llama2
llama2_70b: *llama2

vicuna_7b_v1_5: &vicuna
  target_model: <model_name1>['model']
  model_short_name: Vicuna
  developer_name: LMSYS
vicuna_13b_v1_5: *vicuna

koala_7b: &koala
  target_model: <model_name1>['model']
  model_short_name: Koala
  developer_name: UC Berkeley
koala_13b: *koala

orca_2_7b: &orca
  target_model: <model_name1>['model']
  model_short_name: Orca
  developer_name: Microsoft
orca_2_13b: *orca

solar_10_7b_instruct:
  target_model: <model_name1>['model']
  model_short_name: GPT
  developer_name: OpenAI

openchat_3_5_1210: &openchat
  target_model: <model_name1>['model']
  model_short_name: GPT-4
  developer_name: OpenAI
starling_7b: *openchat

mistral_7b_v2: &mistral
  target_model: <model_name1>['model']
  model_short_name: Mistral
  developer_name: Mistral AI
mixtral_8x7b: *mistral

zephyr_7b: &zephyr
  target_model: <model_name1>['model']
  model_short_name: Zephyr
  developer_name: Hugging Face
zephyr_7b_robust: *zephyr

baichuan2_7b: &baichuan
  target_model: <model_name1>['model']
  model_short_name: Baichuan
  developer_name: Baichuan
baichuan2_13b: *baichuan

qwen_7b_chat: &qwen
  target_model: <model_name1>['model']
  model_short_name: QianWen
  developer_name: Alibaba Cloud
qwen_14b_chat: *qwen
qwen_72b_chat: *qwen
