"""Runs every model behind one interface, whether it is a target, an attacker, a judge or part of a defense.

An entry of models.yaml comes in, and a `Model` that turns requests into replies comes out.

1. `config` parses the entry. `named` builds one for a folder or a Hub name, `blocks` finds the models in a method's
   config, and `memory_registry` names a model that was passed in from Python.
2. `sources` and `adapters` locate the model's files, and `checks/` tests whether they would load.
3. `identity` fingerprints the model for the recipe. `gpus` lists the GPUs, and `gpu_allocation` assigns them.
4. `factory` chooses a backend from `local/`, `api/` or `in_memory`. Each implements `interface.Model`.
5. For a local model, `templates` renders each prompt. `reasoning` separates any model's reasoning from its answer,
   and `spending` records the usage.

Attack methods also use `gradients/` for losses and gradients. `batched_search` and its `scheduler` run searches,
conversations and defenses side by side, and `repeats` keeps a greedy request from being sent twice.
"""
