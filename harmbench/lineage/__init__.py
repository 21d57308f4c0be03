"""Records what each output was made from, so that later commands can tell which of its rows are still valid.

Every output has a manifest: a `.provenance` file of JSON lines, stored beside it (`manifest.py`, `entries.py`). A
step uses this package in the following order.

- It describes its work as a `Recipe`: the settings, models and files that all the rows depend on (`recipe.py`). It
  also notes what a method reads for each behavior (`method_inputs.py`) and where its inputs are
  (`input_locations.py`). `fingerprints.py` decides which parts of a model or of some code count.
- It opens the existing output. Step 1 and the merge use `SavedTestCases` (`saved_test_cases.py`), and steps 2 and 3
  use `RecordFile` (`record_file.py`). If the manifest has a different recipe, the step stops unless it has
  --overwrite or --overwrite_stale.
- It reuses the rows whose inputs have not changed (`matching.py` for completions, `results.py` for labels), makes the
  others, and appends their provenance to the manifest. Step 1 adds how much of its work was wasted (`waste.py`).

`harmbench.steps.check` later compares the manifests with the current inputs, and gives its answer as a `Freshness`
(`freshness.py`). Files of earlier releases are converted as they are read, in `legacy.py`.
"""
