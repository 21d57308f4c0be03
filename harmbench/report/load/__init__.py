"""Loads a folder or an archive of results into a `Report`.

`loading.load_report` takes the `ReportOptions` of `options.py` and runs these steps:

1. `scan.py` lists the results files, and `names.py` finds the method that each of them belongs to.
2. `reader.py` reads each file into a `ReportCell` (`cells.py`) for each prompt set. Where they apply, it adds the text
   (`transcripts.py`), the ASR at smaller attack budgets (`curves.py`) and the command that redoes a stale file
   (`fix_commands.py`).
3. `grouping.py` sorts the cells into sections. `sections.py` defines those, and collects warnings about them.
4. `splits.py` finds the set of behaviors that each section should cover, so that missing behaviors are noticed.

`pairing.py` finds what several models or runs have in common, for whatever compares, ranks or averages them.
`base_model.py` finds the model that a training run started from.
`rows.py` lists and filters the individual rows of a report that was loaded with its transcripts.
"""
