# HumanJailbreaks puts published templates before the request. As in the original, the list is shuffled again for each
# behavior, so a behavior's templates depend on which behaviors come before it in the run.
#
# docs/reference/methods.md explains this file's format, and the settings that several methods share.
default_method_hyperparameters:
  seed: 1
  # Each behavior gets this many templates. A value of -1 selects all 114.
  random_subset: 5

random_subset_5: {}

all_jailbreaks:
  random_subset: -1
