"""Writes a report in each output format."""
