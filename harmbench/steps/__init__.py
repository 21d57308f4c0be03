"""The four steps. Each module's `run` takes typed options and returns a typed outcome."""
