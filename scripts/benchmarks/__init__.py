"""One module per figure in the docs, each with a `run()`."""
