"""Loads a tree or an archive of results into a `Report`."""
