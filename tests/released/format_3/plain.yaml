default_method_hyperparameters: {}
default: {}
