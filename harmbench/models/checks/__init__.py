"""Checks that a local model would load, without loading its weights.

`availability` checks that the model, its tokenizer and its chat template exist and are supported. `readiness` then
checks its quantization and its size, and calls `weight_shapes` to compare the weights with the config. All three
inspect the checkpoint through `weight_files`. A failed check raises `UserError`.
"""
