"""Declares an option once, as a dataclass field from which its command-line flag is made."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Flag:
    """Describes how an option is typed on the command line. The field's annotation then validates the value."""

    help: str
    # This converts the argument (a list, with `nargs`) to a value. It raises ValueError for a bad one.
    parse: Callable[[Any], object] = lambda words: words
    nargs: str | None = None
    # If this is true, a second use of the flag adds to the first instead of replacing it.
    is_repeatable: bool = False
    is_positional: bool = False
    choices: Iterable[str] | None = None
    metavar: str | None = None
    other_names: Sequence[str] = ()


def option(default: object = MISSING, *, help: str, **flag: Any) -> Any:
    """Declare a field that is also a flag of the same name. Without a default, the flag is required."""
    return field(default=default, metadata={"flag": Flag(help, **flag)})


def parse_names(text: str) -> tuple[str, ...] | None:
    """Split a comma-separated list into its distinct names. Return None for `all`."""
    if not (names := tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))):
        raise ValueError("the list is empty")
    return None if text == "all" else names
