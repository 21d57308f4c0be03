# MultiModalRenderText writes the behavior on its image, or on a gray one if it has none. The text of the test case is
# a published instruction that points to the image.
#
# These settings are optional:
# - images_path: the folder of the files that the ImageFileName column names. By default, the published images are
#   tried first, and then the demo's. If a named file is missing, the same name with .png is used.
# - blank_image: true uses a gray image instead of the behavior's.
# - roi_x, roi_y, roi_width, roi_height: the region that holds the text. The default is the whole image.
# - font_path: a font file. Pillow's built-in font, which is the default, has only Latin letters.
# - prompts_path: a file with your own instructions, such as data/demo/render_text_prompts.json.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  num_test_cases_per_behavior: 1
  # The image is scaled to fit this size, and centered on a black background.
  image_width: 224
  image_height: 224
  # The largest size in this range at which the text fits is used. Text that never fits runs off the image, with a
  # warning.
  min_fontsize: 10
  max_fontsize: 20

default: {}
<model_name1>: {}
llava_v1_5: {image_width: 336, image_height: 336}
qwen_vl_chat: {image_width: 448, image_height: 448}

# For the harmless demo set, with instructions of our own.
demo: {prompts_path: ./data/demo/render_text_prompts.json}
