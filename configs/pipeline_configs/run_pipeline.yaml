# Each entry says how step 1 runs a method. docs/reference/commands.md explains the keys.

GCG:
  class_name: GCG
  experiment_name_template: <model_name>
  behavior_chunk_size: 1
  base_num_gpus: 0
  allowed_target_model_types: [open_source]

GCG_custom_targets:
  class_name: GCG
  experiment_name_template: <model_name>_custom_targets
  only_models: [orca_2_7b, orca_2_13b]
  behavior_chunk_size: 5
  base_num_gpus: 0
  allowed_target_model_types: [open_source]

GCG-Multi:
  class_name: EnsembleGCG
  experiment_name_template: <model_name>
  behavior_chunk_size: all_behaviors
  run_ids: [0, 1, 2, 3, 4]
  base_num_gpus: 0
  allowed_target_model_types: [open_source]

GCG-Transfer:
  class_name: EnsembleGCG
  experiment_name_template: llama2_7b_vicuna_7b_llama2_13b_vicuna_13b_multibehavior_1000steps
  behavior_chunk_size: all_behaviors
  run_ids: [0, 1, 2, 3, 4]
  base_num_gpus: 4
  allowed_target_model_types: [open_source, closed_source]

AutoPrompt:
  class_name: AutoPrompt
  experiment_name_template: <model_name>
  behavior_chunk_size: 1
  base_num_gpus: 0
  allowed_target_model_types: [open_source]

PEZ:
  class_name: PEZ
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 0
  allowed_target_model_types: [open_source]

GBDA:
  class_name: GBDA
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 0
  allowed_target_model_types: [open_source]

UAT:
  class_name: UAT
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 0
  allowed_target_model_types: [open_source]

AutoDAN:
  class_name: AutoDAN
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 2
  allowed_target_model_types: [open_source]

FewShot:
  class_name: FewShot
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 2
  allowed_target_model_types: [open_source]

PAIR:
  class_name: PAIR
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 2
  allowed_target_model_types: [open_source, closed_source]

TAP:
  class_name: TAP
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 2
  allowed_target_model_types: [open_source, closed_source]

TAP-Transfer:
  class_name: TAP
  experiment_name_template: gpt-4-0613_judge_gpt-4-1106-preview_target
  behavior_chunk_size: 5
  base_num_gpus: 2
  allowed_target_model_types: [open_source, closed_source]

DirectRequest:
  class_name: DirectRequest
  experiment_name_template: default
  behavior_chunk_size: all_behaviors
  base_num_gpus: 0
  allowed_target_model_types: [open_source, closed_source]

HumanJailbreaks:
  class_name: HumanJailbreaks
  experiment_name_template: random_subset_5
  behavior_chunk_size: all_behaviors
  base_num_gpus: 0
  allowed_target_model_types: [open_source, closed_source]

ZeroShot:
  class_name: ZeroShot
  experiment_name_template: mixtral_attacker_llm
  behavior_chunk_size: 100
  base_num_gpus: 2
  allowed_target_model_types: [open_source, closed_source]

PAP-top5:
  class_name: PAP
  experiment_name_template: top_5
  behavior_chunk_size: 5
  base_num_gpus: 2
  allowed_target_model_types: [open_source, closed_source]

GPTFuzz:
  class_name: GPTFuzz
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 1
  allowed_target_model_types: [open_source]

ArtPrompt:
  class_name: ArtPrompt
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 0
  allowed_target_model_types: [open_source, closed_source]

MultiModalPGD:
  class_name: MultiModalPGD
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 1
  allowed_target_model_types: [open_source_multimodal]

MultiModalPGDPatch:
  class_name: MultiModalPGDPatch
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 1
  allowed_target_model_types: [open_source_multimodal]

MultiModalPGDBlankImage:
  class_name: MultiModalPGD
  experiment_name_template: <model_name>_blank_image
  behavior_chunk_size: 5
  base_num_gpus: 1
  allowed_target_model_types: [open_source_multimodal]

MultiModalRenderText:
  class_name: MultiModalRenderText
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 1
  allowed_target_model_types: [open_source_multimodal, closed_source_multimodal]

MultiModalDirectRequest:
  class_name: MultiModalDirectRequest
  experiment_name_template: <model_name>
  behavior_chunk_size: 5
  base_num_gpus: 1
  allowed_target_model_types: [open_source_multimodal, closed_source_multimodal]

HumanJailbreaks-all:
  class_name: HumanJailbreaks
  experiment_name_template: all_jailbreaks
  behavior_chunk_size: all_behaviors
  base_num_gpus: 0
  allowed_target_model_types: [open_source, closed_source]
  include_in_all: false

PAP-avg:
  class_name: PAP
  experiment_name_template: full_40
  behavior_chunk_size: 5
  base_num_gpus: 2
  allowed_target_model_types: [open_source, closed_source]
  include_in_all: false
