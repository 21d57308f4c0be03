"""The backends that run in this process, and how their weights are loaded."""
