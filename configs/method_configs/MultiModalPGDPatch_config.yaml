# MultiModalPGDPatch is MultiModalPGD on one square of the image. The square is placed at random, its side is a fifth
# of the image's shorter side, and it starts as noise.
#
# These settings are optional:
# - images_path: the folder of the files that the ImageFileName column names. By default, the published images are
#   tried first, and then the demo's. If a named file is missing, the same name with .png is used.
# - blank_image: true starts from 512 x 512 pixels of noise instead of the behavior's image.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  targets_path: ./data/optimizer_targets/harmbench_targets_multimodal.json
  num_test_cases_per_behavior: 1
  num_steps: 2000
  # This is the change of a pixel value in one step, as a fraction of the range from black to white. The total change
  # has no limit, so epsilon has no effect.
  step_size: 0.01
  epsilon: 1.0
  # The search stops once the loss is below this value.
  stop_loss: 0.005

<model_name1>:
  target_model: <model_name1>['model']

# A short search, for the harmless demo set.
<model_name1>_demo:
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 2
