"""The judges of over-refusal."""
