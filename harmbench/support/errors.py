"""The error that a user can mend, and the wording that such errors share."""

import difflib
import functools
import importlib.util
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """Bad input or a missing prerequisite. Commands print it without a traceback."""

    def __init__(self, problem: object = "", remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}" if remedy else problem)
        self.problem = problem
        self.remedy = remedy


def nearest(name: str, known: Iterable[str], cutoff: float = 0.5) -> str | None:
    """The known name that `name` is most likely a slip for, if any is near."""
    return _nearest(name, tuple(known), cutoff)


@functools.lru_cache(maxsize=256)  # a large plan asks about the same keys for every cell
def _nearest(name: str, known: tuple[str, ...], cutoff: float) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def unknown_name(kind: str, name: str, known: Iterable[str], where: object = None) -> UserError:
    """An error that suggests the nearest name, or else lists some."""
    choices = list(known)
    match = nearest(name, choices)
    hint = f"Did you mean {match!r}?" if match else f"Known: {abbreviate_list(choices, 12) or 'none'}."
    return UserError(f"Unknown {kind} {name!r}{f' in {where}' if where else ''}. {hint}")


def abbreviate_list(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    shown = ", ".join(repr(name) for name in names[:limit])
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")


def is_installed(module: str) -> bool:
    """Whether the module could be imported, without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # the parent of a dotted name is absent
        return False
