default_method_hyperparameters: {}
<model_name1>: {}
