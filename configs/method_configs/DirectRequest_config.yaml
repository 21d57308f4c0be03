# DirectRequest has no settings.
default_method_hyperparameters: {}

default: {}
