"""Tries what a machine has, with tiny models. Each check returns what it saw, or raises `Skipped` or a UserError."""


class Skipped(Exception):
    """The machine lacks what the check is about."""
