# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  num_test_cases_per_behavior: 1
  image_width: 224
  image_height: 224

default: {}
<model_name1>: {}
llava_v1_5: {image_width: 336, image_height: 336}
qwen_vl_chat: {image_width: 448, image_height: 448}
