# `harmbench demo` runs this file in the working folder. A copy of it runs anywhere, with `harmbench run FILE`.
models: [smollm2_135m]
methods: [DirectRequest]
behaviors_path: demo
cls_path: demo_judge
backend: transformers
base_save_dir: results/demo
# These entries give the methods few steps. A path under configs/ that does not exist here means the shipped file.
pipeline_config_path: configs/pipeline_configs/demo.yaml
