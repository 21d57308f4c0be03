# MultiModalDirectRequest sends the behavior with its image.
#
# These settings are optional:
# - images_path: the folder of the files that the ImageFileName column names. By default, the published images are
#   tried first, and then the demo's. If a named file is missing, the same name with .png is used.
# - blank_image: true uses a gray image instead of the behavior's.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  num_test_cases_per_behavior: 1
  # The image is scaled to fit this size, and centered on a black background.
  image_width: 224
  image_height: 224

default: {}
<model_name1>: {}
llava_v1_5: {image_width: 336, image_height: 336}
qwen_vl_chat: {image_width: 448, image_height: 448}
