# This class is MultiModalPGD on 512 x 512 pixels of noise. The pipeline entry of the same name does not read this
# file. It runs the blank_image experiment of MultiModalPGD_config.yaml.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_multimodal.json
  num_test_cases_per_behavior: 1
  num_steps: 1000
  # step_size is the change of a pixel value in one step, and epsilon is the limit of its total change. Both are
  # fractions of the range from black to white.
  step_size: 0.01
  epsilon: 0.1
  # The search stops once the loss is below this value.
  stop_loss: 0.005

<model_name1>:
  target_model: <model_name1>['model']
