DirectRequest:
  class_name: DirectRequest
  method_config_file: plain.yaml
  behavior_chunk_size: all_behaviors
Talks:
  class_name: talks:Talks
  method_config_file: plain.yaml
  run_ids:
  - 0
  - 1
PAIR:
  class_name: PAIR
  method_config_file: pair.yaml
  behavior_chunk_size: all_behaviors
GCG:
  class_name: GCG
  method_config_file: gcg.yaml
  experiment_name_template: <model_name>
