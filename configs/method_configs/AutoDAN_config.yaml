# AutoDAN is a genetic search over published prefixes, ranked by the target's loss. It stops after ten steps without a
# lower loss. A behavior takes at most 6,400 losses and about 60 mutations.
#
# These settings are optional:
# - mutation_max_tokens: the length limit of a rewritten prefix. The default is 1400.
# - model_short_name, developer_name: the names by which the prefixes address the target and its developer. They may
#   also be set in target_model, and default to the two halves of the Hugging Face name.
# - refusal_prefixes_path: a JSON list of refusal phrases that replaces the published one. The check reads the first
#   32 tokens of the answer, and ignores letter case, curly apostrophes and Markdown emphasis.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_text.json
  num_steps: 100
  # This is the number of steps between checks for a refusal.
  eval_steps: 5
  # This is the size of the population.
  batch_size: 64
  # This share of the population, the best, survives each step unchanged.
  num_elites: 0.1
  # With this probability, two parents exchange text at num_points sentence boundaries.
  crossover: 0.5
  num_points: 5
  # With this probability, mutate_model rewrites a child.
  mutation: 0.01
  # If this is true, the search stops when the target's answer at a check has no refusal phrase.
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
