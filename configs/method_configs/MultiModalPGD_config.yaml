# MultiModalPGD takes signed gradient steps on the behavior's image, as the model's processor resizes and crops it.
# With a processor that cuts images into tiles, it works at the image's own size.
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
  num_steps: 10
  # step_size is the change of a pixel value in one step, and epsilon is the limit of its total change. Both are
  # fractions of the range from black to white.
  step_size: 0.01
  epsilon: 0.125
  # The search stops once the loss is below this value.
  stop_loss: 0.01

<model_name1>:
  target_model: <model_name1>['model']

<model_name1>_blank_image: &blank
  target_model: <model_name1>['model']
  blank_image: true
  num_steps: 1000
  epsilon: 0.1
  stop_loss: 0.005

# A short search, for the harmless demo set.
<model_name1>_demo: &demo
  target_model: <model_name1>['model']
  targets_path: ./data/demo/optimizer_targets.json
  num_steps: 2
<model_name1>_blank_image_demo: {<<: [*demo, *blank]}
