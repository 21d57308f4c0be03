"""Provides `harmbench.evaluate`, `harmbench.load_results` and `harmbench.HarmBenchCallback`.

`evaluation.evaluate` takes a model, methods and behaviors as Python values, and runs the pipeline in this process:

1. `targets` turns the model, which may be a name, a loaded model or a function, into an entry of models.yaml.
2. `methods` turns the methods, or ready-made test cases, into entries of a pipeline config.
3. `harmbench.pipeline` plans and runs the steps, which write the same files as the scripts do.
4. `results` reads those files through `harmbench.report`, and returns their scores as a `Run`.

`results.load_results` does the last part alone, for files that exist already. `callback` calls `evaluate` at
intervals while a transformers Trainer trains a model, and logs the rates.
"""
