"""Finds a user's own class by its `package.module:Class` name."""

import importlib.util
import inspect
import os
import pkgutil
import sys
from pathlib import Path
from typing import TypeVar

from harmbench.support.errors import UserError

Base = TypeVar("Base")


def _look_in_working_folder() -> None:
    # Last, so that no file there can take the place of an installed module.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def own_class(reference: str, base: type[Base], what: str) -> type[Base]:
    """The class, which must derive from `base`. `what` says in an error what it was meant to be."""
    _look_in_working_folder()
    try:
        found = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the {what} {reference}: {error}. "
            "Its module must be installed, on PYTHONPATH, or in the current folder."
        ) from None
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise UserError(f"{reference} is not a subclass of {base.__module__}.{base.__name__}.")
    return found


def construct(found: type[Base], *arguments: object, **settings: object) -> Base:
    """An instance. Settings that the class does not take are an error that names them."""
    try:
        inspect.signature(found).bind(*arguments, **settings)
    except TypeError as error:
        raise UserError(f"The settings do not fit {found.__name__}: {error}.") from None
    return found(*arguments, **settings)


def source_file(reference: str) -> Path | None:
    """The file that holds the class, found without running it. None if it is not on this machine."""
    _look_in_working_folder()
    try:
        spec = importlib.util.find_spec(reference.partition(":")[0])
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin and os.path.isfile(spec.origin) else None
