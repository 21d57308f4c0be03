"""Compares two models or two runs."""
