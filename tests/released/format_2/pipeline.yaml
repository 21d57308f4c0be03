DirectRequest:
  class_name: DirectRequest
  behavior_chunk_size: all_behaviors
  method_config_file: direct.yaml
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
PEZ:
  class_name: PEZ
  method_config_file: pez.yaml
  experiment_name_template: <model_name>
ZeroShot:
  class_name: ZeroShot
  method_config_file: zeroshot.yaml
