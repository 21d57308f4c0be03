"""`harmbench.evaluate` and `harmbench.load_results`: the steps and the report, called in this process."""
