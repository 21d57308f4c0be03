"""Finds a user's own class by its `package.module:Class` name."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypeVar

from harmbench.support.errors import UserError

Base = TypeVar("Base")

_INSTALLED = {"site-packages", "dist-packages"}
_OUR_MODULES = (
    "harmbench",
    "baselines",
    "api_models",
    "eval_utils",
    "multimodalmodels",
    "generate_completions",
)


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


def _module_file(name: str, folder: Path) -> Path | None:
    """Where Python would find the module if it ran in `folder`. No package on the way is imported."""
    places: Sequence[str] | None = [
        *(path for path in sys.path if path != os.getcwd()),
        str(folder.absolute()),
    ]
    spec, parts = None, name.split(".")
    for depth in range(1, len(parts) + 1):
        spec = PathFinder.find_spec(parts[depth - 1], places) if places else None
        if spec is None and depth == 1:
            with contextlib.suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(parts[0])  # an editable install has a finder of its own
        if spec is None:
            return None
        # A namespace package's list would look for its parent among the imported modules.
        folders = [os.path.join(place, parts[depth - 1]) for place in places or ()]
        places = spec.submodule_search_locations if spec.origin else list(filter(os.path.isdir, folders))
    return Path(spec.origin) if spec and spec.origin and os.path.isfile(spec.origin) else None


@functools.lru_cache(maxsize=256)
def _imports_of(source: bytes, package: str) -> list[str]:
    """The modules that this source may import."""
    names = []
    with (
        contextlib.suppress(SyntaxError, ValueError, ImportError),
        warnings.catch_warnings(action="ignore"),
    ):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names


def source_files(reference: str, folder: Path) -> dict[str, Path]:
    """The file of the class's module, then those of the user's own that it imports. None of them is run."""
    start = reference.partition(":")[0]
    found: dict[str, Path] = {}
    waiting, seen = [start], {start, ""}
    for name in waiting:
        top = name.partition(".")[0]
        if name != start and (top in sys.stdlib_module_names or top in _OUR_MODULES):
            continue
        path = _module_file(name, folder)
        if not path or (top != start.partition(".")[0] and _INSTALLED.intersection(path.parts)):
            continue
        parent = name.rpartition(".")[0]
        package = name if path.stem == "__init__" else parent
        found[str(Path(*package.split("."), path.name))] = path
        new = [
            other
            for other in dict.fromkeys([parent, *_imports_of(path.read_bytes(), package)])
            if other not in seen
        ]
        waiting += new
        seen.update(new)
    return found
