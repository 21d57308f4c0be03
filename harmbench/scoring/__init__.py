"""Computes the statistics. Labels and counts go in, numbers come out, and no module here reads or writes a file.

- `rates.py` turns each behavior's label counts into the ASR or the over-refusal rate, with a 95% confidence interval
  from `intervals.py`.
- `sampling.py` estimates the chance of a success within k tries, from several samples of each test case.
- `gate.py` decides whether a rate rose between two runs by more than sampling noise explains.
- `audit.py` corrects a rate with a person's labels for a sample of its rows, and `agreement.py` measures how well a
  judge agrees with reference labels.
- `usage.py` adds up the queries, tokens, FLOPs and money that a run used.
"""
