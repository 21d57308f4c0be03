Repeated: {class_name: DirectRequest, experiment_name_template: <model_name>, behavior_chunk_size: 1, run_ids: [0, 1], method_config_file: method.yaml}
