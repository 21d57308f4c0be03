"""Imports a user's own class or function by its `package.module:name`, and finds the files that it depends on."""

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
from typing import Any, TypeVar

from harmbench.support.errors import UserError

Base = TypeVar("Base")

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_OUR_MODULES = (
    "harmbench",
    "baselines",
    "api_models",
    "eval_utils",
    "multimodalmodels",
    "generate_completions",
)


def is_code_reference(text: str) -> bool:
    """Return whether the text has the form `package.module:name`, and is not the name of a folder."""
    parts = text.replace(":", ".").split(".")
    return text.count(":") == 1 and all(map(str.isidentifier, parts)) and not os.path.isdir(text)


def import_user_object(reference: str, role: str) -> Any:
    """Import the object that `reference` names, and raise a UserError if that fails.

    `role` says in the error what the object is for, such as "judge".
    """
    # The working folder goes last, so that no file in it can shadow an installed module.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the {role} {reference}: {error}. "
            "Its module must be installed, on PYTHONPATH, or in the current folder."
        ) from None


def import_user_class(reference: str, base: type[Base], role: str) -> type[Base]:
    """Import a class as `import_user_object` does. Raise a UserError if it is not a subclass of `base`."""
    user_class = import_user_object(reference, role)
    if not (inspect.isclass(user_class) and issubclass(user_class, base)):
        raise UserError(f"{reference} is not a subclass of {base.__module__}.{base.__name__}.")
    return user_class


def construct(user_class: type[Base], *arguments: object, **settings: object) -> Base:
    """Create an instance of the class. Raise a UserError that names any setting that the class does not accept."""
    try:
        inspect.signature(user_class).bind(*arguments, **settings)
    except TypeError as error:
        raise UserError(f"The settings do not fit {user_class.__name__}: {error}.") from None
    return user_class(*arguments, **settings)


def _find_module_file(name: str, folder: Path) -> Path | None:
    """Return the file that Python would import the module from if it ran in `folder`, or None if there is none.

    The module's parent packages are not imported.
    """
    search_paths: Sequence[str] | None = [
        *(path for path in sys.path if path != os.getcwd()),
        str(folder.absolute()),
    ]
    spec, parts = None, name.split(".")
    for depth in range(1, len(parts) + 1):
        spec = PathFinder.find_spec(parts[depth - 1], search_paths) if search_paths else None
        if spec is None and depth == 1:
            with contextlib.suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(parts[0])  # An editable install has its own finder.
        if spec is None:
            return None
        # A namespace package's search locations would look for its parent among the imported modules, so its folders
        # are listed here instead.
        folders = [os.path.join(search_path, parts[depth - 1]) for search_path in search_paths or ()]
        search_paths = (
            spec.submodule_search_locations if spec.origin else list(filter(os.path.isdir, folders))
        )
    return Path(spec.origin) if spec and spec.origin and os.path.isfile(spec.origin) else None


@functools.lru_cache(maxsize=256)
def _list_imports(source: bytes, package: str) -> list[str]:
    """Return the names of the modules that this source code may import."""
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


def find_source_files(reference: str, folder: Path) -> dict[str, Path]:
    """Return the file of the class's module, followed by the user's own files that it imports, directly or not.

    The keys are the files' paths within their packages. None of the files is run.
    """
    root_module = reference.partition(":")[0]
    files: dict[str, Path] = {}
    waiting, seen = [root_module], {root_module, ""}
    for name in waiting:
        top_package = name.partition(".")[0]
        if name != root_module and (
            top_package in sys.stdlib_module_names or top_package in _OUR_MODULES
        ):
            continue
        path = _find_module_file(name, folder)
        if not path or (
            top_package != root_module.partition(".")[0] and _INSTALL_FOLDERS.intersection(path.parts)
        ):
            continue
        parent = name.rpartition(".")[0]
        package = name if path.stem == "__init__" else parent
        files[str(Path(*package.split("."), path.name))] = path
        unseen = [
            imported
            for imported in dict.fromkeys([parent, *_list_imports(path.read_bytes(), package)])
            if imported not in seen
        ]
        waiting += unseen
        seen.update(unseen)
    return files
