"""Compares two models, or two runs of the same models.

1. `flips.load_comparison` loads the baseline and the candidate as reports.
2. `differences.py` pairs their cells with `load/pairing.py`, and computes each pair's change.
3. `gate.py` decides whether every rate, and every increase, is within its limit from `limits.py`. It also works on a
   single report.
4. `flips.py` finds the behaviors whose outcome changed, with the answer on each side.
5. `tables.py` lays the changes out as tables, and `findings.py` summarizes them, or a single report, in sentences.
"""
