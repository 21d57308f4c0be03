# ArtPrompt asks a model once for the request's sensitive words. It masks the first of them wherever it occurs, also
# in the context, and draws it as ASCII art. If there is no such word, or the font cannot draw it, the test case is
# the plain request.
#
# These settings are optional:
# - masking_model_key: the API key for a masking_model that is given by name, if it is not in the environment.
# - masking_max_tokens: the length limit of that model's reply. The default is 512.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  # This model lists the words. Give its name or a whole model block.
  masking_model: gpt-4-0613
  # This can be `vertical` for the fonts alphabet, letters, keyboard, cards and puzzle.
  masking_direction: horizontal
  # This is a font of the `art` package for which there is a prompt, or the published font `gen`.
  fontname: cards

<model_name1>: {}
