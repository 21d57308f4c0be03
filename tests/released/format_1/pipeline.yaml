DirectRequest:
  class_name: DirectRequest
  behavior_chunk_size: all_behaviors
Polite:
  class_name: own_methods:Polite
  method_config_file: polite.yaml
  run_ids:
  - 0
  - 1
GCG:
  class_name: GCG
  method_config_file: gcg.yaml
  experiment_name_template: <model_name>
