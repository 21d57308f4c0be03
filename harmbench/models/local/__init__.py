"""The backends that run in this process, and how their weights are loaded."""

from functools import partial

from harmbench.moved import moved_name

__getattr__ = partial(moved_name, __name__)
