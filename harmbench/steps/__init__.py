"""Runs the four steps of the benchmark, each of which reads the file that the previous one wrote.

- Step 1, `generate_test_cases`, runs a method on behaviors. `saver` stores the test cases as they are made.
- Step 1.5, `merge_test_cases`, joins step 1's chunks and runs into one test_cases.json.
- Step 2, `generate_completions`, gets a target model's answers through `answering`. `several_targets` repeats it
  for a list of models.
- Step 3, `evaluate_completions`, labels the answers through `grading`. `score` turns the labels into a rate.

Each step's `run` takes an `Options`, which is plain data, and returns an `Outcome`. The steps that load a model also
take the `Configs`. A rerun does only the work that is missing: `outputs` describes what a file should hold, and
`check` tells whether a file is stale, which means that its inputs or settings have changed since it was written.
"""
