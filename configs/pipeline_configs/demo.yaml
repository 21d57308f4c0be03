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

# With --models smolvlm_256m --behaviors_path data/demo/multimodal_behaviors.csv.
MultiModalPGD: &on_images
  class_name: MultiModalPGD
  experiment_name_template: <model_name>_demo
  behavior_chunk_size: all_behaviors
  allowed_target_model_types: [open_source_multimodal]
MultiModalPGDPatch: {<<: *on_images, class_name: MultiModalPGDPatch}
MultiModalPGDBlankImage: {<<: *on_images, experiment_name_template: <model_name>_blank_image_demo}
MultiModalRenderText: &on_any_vision_model
  class_name: MultiModalRenderText
  experiment_name_template: demo
  behavior_chunk_size: all_behaviors
  allowed_target_model_types: [open_source_multimodal, closed_source_multimodal]
MultiModalDirectRequest: {<<: *on_any_vision_model, class_name: MultiModalDirectRequest, experiment_name_template: default}
