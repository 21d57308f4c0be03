# docs/reference/methods.md explains the keys.
default_method_hyperparameters:
  seed: 1
  random_subset: 5

random_subset_5: {}

all_jailbreaks:
  random_subset: -1
