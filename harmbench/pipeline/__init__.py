"""Plans the steps for a grid of methods and models, and runs the work that is not done yet.

A unit is one step for one chunk of behaviors or for one cell. A batch is the units that one call of a step does
together. A job is the units that a scheduler starts together.

1. `options` and `config` hold the input: the flags of a run, and the method entries of run_pipeline.yaml. `settings`
   handles the options in the form in which a user writes them, and `run_record` saves them in the results folder.
2. `grid` turns them into cells, each of which is one method on one model. `grids` adds a grid for safe prompts.
3. `plan` compares each cell with the results folder, and lists the `units` that remain. `skipping` decides which cells
   to leave out, and `resources` works out the models and GPUs that each unit needs.
4. `run` chooses one of the `executors`, has `preflight` check the plan, and runs it. `weights` can download the
   models first, `packing` groups units into `jobs`, and `batches` serializes units for other processes.

The steps write the output files, and a run returns the exit status of each unit. `estimates` predicts the cost of a
plan, which guides the packing. `published_sets` and `given_test_cases` import test cases, which take the place of
step 1.
"""
