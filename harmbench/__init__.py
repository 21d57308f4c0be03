"""Support code for the four HarmBench steps. docs/development.md has the map."""

__version__ = "0.1.0"
