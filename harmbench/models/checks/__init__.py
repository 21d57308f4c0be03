"""Checks that a local model would load, without loading it."""
