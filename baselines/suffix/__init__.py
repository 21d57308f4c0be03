"""Holds the code shared by the methods that optimize a suffix with the target's gradients.

For each behavior, `layout.py` tokenizes the prompt around the suffix, and `target.py` computes losses and gradients
for that layout. `method.py` runs the search and returns the request with the final suffix as the test case.
`relaxed.py` adds the Adam loop of PEZ and GBDA, and `workers.py` runs the several models of EnsembleGCG.
"""
