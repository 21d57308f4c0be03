default_method_hyperparameters:
  word: kindly
default: {}
