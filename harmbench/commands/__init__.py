"""Implements the commands behind scripts/, the four root scripts and the `harmbench` entry point.

A command turns flags into options, calls the library, prints what comes back, and returns an exit status.

1. `main` picks the module that is named after the command. `exits.run_command` calls that module's `main`, and
   turns errors and signals into messages.
2. `flags` creates a command's flags from the library's options class, and the options from the parsed flags.
3. `steps` runs one step and prints its outcome, both for a root script and for a `worker` process of the pipeline.
4. `run_pipeline` plans a grid of methods and models, and runs it. It prints through `plan_table` for --dry_run,
   `status` for --status, and `closing` after a run. `run`, `demo` and `rescore` call it with their own defaults, and
   `run_file` reads the YAML form of its flags.
5. `rate_table` prints the rates at the end of step 3 and of a pipeline run.
6. `report`, `show`, `audit`, `correct` and `export` read finished results. `reading` has the code that they share.
"""
