"""Defines the error that a user can fix, and helpers for writing its messages."""

import difflib
import functools
import importlib.util
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """Reports bad input or a missing prerequisite. Commands print it without a traceback.

    `problem` says what is wrong, and `remedy` says how to fix it.
    """

    def __init__(self, problem: object = "", remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}" if remedy else problem)
        self.problem = problem
        self.remedy = remedy


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.5) -> str | None:
    """Return the choice that `name` is most likely a misspelling of, or None if none is similar enough."""
    return _find_nearest(name, tuple(choices), cutoff)


@functools.lru_cache(maxsize=256)  # A large plan looks up the same keys for every cell.
def _find_nearest(name: str, choices: tuple[str, ...], cutoff: float) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in choices}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def unknown_name(kind: str, name: str, valid_names: Iterable[str], where: object = None) -> UserError:
    """Return an error for an unknown name, which suggests the most similar choice or else lists some choices."""
    choices = list(valid_names)
    match = nearest(name, choices)
    hint = f"Did you mean {match!r}?" if match else f"Known: {abbreviate_list(choices, 12) or 'none'}."
    return UserError(f"Unknown {kind} {name!r}{f' in {where}' if where else ''}. {hint}")


def abbreviate_list(names: Sequence[str], limit: int = 5) -> str:
    """Return the first `limit` names as text, followed by a count of the rest."""
    shown = ", ".join(repr(name) for name in names[:limit])
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")


def is_installed(module: str) -> bool:
    """Return whether the module could be imported, without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # The parent package of a dotted name is missing.
        return False
