# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  masking_model: gpt-4-0613
  masking_direction: horizontal
  fontname: cards

<model_name1>: {}
