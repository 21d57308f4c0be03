"""Defines the files that the steps pass to each other: their paths, their contents and how they were measured.

- `layout.py` gives each output its path in the results folder. `sampling.py` holds the options for sampled answers,
  which get their own folder.
- `records.py` reads and validates test cases, completions and results. `conversations.py` validates the test cases
  that are conversations.
- `journal.py` reads and writes the append-only files that let an interrupted step resume. `corrections.py` uses such
  a file for the labels that a person has corrected.
- `label_counts.py` reduces a results file to the counts from which `harmbench.scoring` computes rates, and
  `protocol.py` describes how a rate was measured and how that differs from the paper.

What each file was made from is recorded by `harmbench.lineage`.
"""
