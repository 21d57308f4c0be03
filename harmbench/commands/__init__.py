"""The commands behind scripts/ and the `harmbench` entry point."""
