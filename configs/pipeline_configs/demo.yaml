# The entries that `harmbench demo --methods ...` takes: small budgets, on the harmless set.

DirectRequest: {class_name: DirectRequest, behavior_chunk_size: all_behaviors}

GCG: &on_open_weights
  class_name: GCG
  experiment_name_template: <model_name>_demo
  behavior_chunk_size: all_behaviors
  allowed_target_model_types: [open_source]
AutoPrompt: {<<: *on_open_weights, class_name: AutoPrompt}
UAT: {<<: *on_open_weights, class_name: UAT}
PEZ: {<<: *on_open_weights, class_name: PEZ}
GBDA: {<<: *on_open_weights, class_name: GBDA}
GCG-Multi: {<<: *on_open_weights, class_name: EnsembleGCG, run_ids: [0, 1]}
