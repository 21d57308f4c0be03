"""Creates command-line flags from the fields of an options class, and an instance of it from the parsed flags."""

import argparse
from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from harmbench.support.options import Flag

Options = TypeVar("Options")


def add_flag(
    parser: argparse._ActionsContainer, name: str, annotation: Any, default: object, flag: Flag
) -> None:
    """Add one flag, whose value pydantic checks against `annotation`. A `default` of MISSING makes it required.

    The words that the flag was given are also kept as they were typed, in the namespace's `given`.
    """

    class Store(argparse.Action):
        def __call__(
            self, _: object, namespace: argparse.Namespace, words: object, __: object = None
        ) -> None:
            adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
            try:
                value = adapter.validate_python(flag.parse(words))
            except ValueError as error:
                problem = (
                    error.errors()[0]["msg"].lower() if isinstance(error, ValidationError) else error
                )
                raise argparse.ArgumentError(self, f"{words!r} is not valid: {problem}") from None
            previous = getattr(namespace, name) if flag.is_repeatable else None
            setattr(namespace, name, previous + value if previous else value)
            given = vars(namespace).setdefault("given", {})
            if flag.is_repeatable:
                words = [*given.get(name, ()), *(words if isinstance(words, list) else [words])]
            given[name] = words

    names = [name] if flag.is_positional else [f"--{name}", *flag.other_names]
    if annotation is bool:
        parser.add_argument(*names, action="store_true", help=flag.help)
        return
    settings: dict[str, Any] = {
        "help": flag.help,
        "nargs": flag.nargs,
        "choices": flag.choices,
        "metavar": flag.metavar,
    }
    if default is not MISSING:
        settings["default"] = default
        if default and "default:" not in flag.help:
            shown = ",".join(default) if isinstance(default, tuple | list) else default
            settings["help"] += f" (default: {shown})"
    elif not flag.is_positional:
        settings["required"] = True
    parser.add_argument(*names, action=Store, **settings)


def add_options(
    parser: argparse.ArgumentParser, options_class: Any, *names: str, defaults: Mapping[str, object] = {}
) -> None:
    """Add a flag for each named option of the class, or for all of its options if none is named.

    In the second case, the options that the class declares itself come before the inherited ones. `defaults` replace
    the defaults of the class.
    """
    declared = {field.name: field for field in fields(options_class) if "flag" in field.metadata}
    positional = [name for name, field in declared.items() if field.metadata["flag"].is_positional]
    not_inherited = [name for name in declared if name in options_class.__annotations__]
    for name in names or dict.fromkeys([*positional, *not_inherited, *declared]):
        field = declared[name]
        flag = field.metadata["flag"]
        if name in defaults:
            flag = replace(flag, help=flag.help.partition(" (default:")[0])
        add_flag(parser, name, field.type, defaults.get(name, field.default), flag)


def make_parser(options_class: Any, description: str | None) -> argparse.ArgumentParser:
    """Return a parser that has a flag for each option of the class."""
    parser = argparse.ArgumentParser(description=description)
    add_options(parser, options_class)
    return parser


def build_options(
    options_class: type[Options], args: argparse.Namespace, **overrides: object
) -> Options:
    """Build an options object from the parsed flags that match its fields. `overrides` take precedence."""
    names = {field.name for field in fields(options_class)}  # type: ignore[arg-type]
    return options_class(
        **{name: value for name, value in vars(args).items() if name in names} | overrides
    )


def add_vllm_flag(parser: argparse.ArgumentParser) -> None:
    """Add the original HarmBench's flag for vLLM, which has no field in the options classes."""
    parser.add_argument(
        "--generate_with_vllm",
        dest="backend",
        action="store_const",
        const="vllm",
        help="same as --backend vllm",
    )


def parse_whole_number(text: str) -> int:
    """Parse a nonnegative integer, as the `type` of a plain argparse flag."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
