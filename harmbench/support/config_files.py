"""Loads YAML, and turns what is wrong with it into a message that quotes no value."""

import copy
import functools
import math
import re
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import pydantic
import yaml

from harmbench.support.errors import UserError, nearest
from harmbench.support.files import MOST_CONFIG_BYTES, JsonObject, StrPath, read_text

# `read_yaml`, or something that stands in for it.
ReadConfig = Callable[[StrPath], JsonObject]
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    pass


# YAML 1.1 reads 1e-3 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^-?\d+[eE][-+]\d+$"), "-0123456789"
)


def _refuse_repeated_keys(node: yaml.Node, path: str, visited: set[int]) -> None:
    """YAML would keep the last of two values, without a word."""
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_repeated_keys(item, path, visited)
        return
    values: dict[str, yaml.Node] = {}
    for key, value in node.value:
        first = values.setdefault(str(key.value), value)
        if first is not value and key.tag != _MERGE and yaml.serialize(first) != yaml.serialize(value):
            line = key.start_mark.line + 1
            raise UserError(
                f"{path}, line {line}: {key.value!r} is repeated with another value. Keep one of them."
            )
        _refuse_repeated_keys(value, path, visited)


def _expanded_size(node: yaml.Node, sizes: dict[int, float]) -> float:
    """How many values and characters there are once every alias is written out."""
    if id(node) not in sizes:
        sizes[id(node)] = math.inf  # what an alias to a node from inside itself will find
        if isinstance(node, yaml.ScalarNode):
            sizes[id(node)] = 1 + len(node.value)
        else:
            children = (
                chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            )
            sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def read_yaml(path: StrPath) -> JsonObject:
    """A YAML file of `name: value` entries."""
    return copy.deepcopy(_parse_yaml(read_text(path, most_bytes=MOST_CONFIG_BYTES), str(path)))


@functools.lru_cache(maxsize=64)
def _parse_yaml(text: str, path: str) -> JsonObject:
    """Remembered, since parsing is slow and one command asks for the same files many times."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must hold `name: value` entries.")
        if _expanded_size(root, {}) > MOST_CONFIG_BYTES:
            raise UserError(
                f"{path} is larger than {MOST_CONFIG_BYTES >> 20} MiB once its aliases are written out."
            )
        _refuse_repeated_keys(root, path, set())
        return {str(name): value for name, value in loader.construct_document(root).items()}
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = re.sub(r"'[^']{8,}'", "...", error.problem or "")
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        raise UserError(f"{path}, line {line}: not valid YAML ({problem}).{hint}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None


def parse_yaml_value(text: str, where: str) -> object:
    """One value, as a config would hold it."""
    return copy.deepcopy(_parse_yaml(f"value: {text}", where)["value"])


class Operational:
    """Marks a setting that cannot change an answer, as in `timeout: Annotated[float, Operational()]`.

    With `keys`, the setting is a dictionary in which only those cannot.
    """

    def __init__(self, *keys: str) -> None:
        self.keys = keys


class Config(pydantic.BaseModel):
    """A block of settings. A misspelled key is an error, since ignoring it would change the measurement."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        for key in values.keys() - cls.model_fields.keys():
            match = nearest(str(key), cls.model_fields, cutoff=0.6)
            hint = f"did you mean {match!r}?" if match else f"the keys are {', '.join(cls.model_fields)}"
            # `token:sk-...` without the space arrives here as one key.
            raise ValueError(f"unknown key {re.split(r'[:= ]', str(key))[0]!r}; {hint}")
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def operational_fields(cls) -> dict[str, Any]:
        """The marked settings, in the form of pydantic's `exclude`."""
        marks = ((name, mark) for name, field in cls.model_fields.items() for mark in field.metadata)
        return {name: set(mark.keys) or True for name, mark in marks if isinstance(mark, Operational)}

    @classmethod
    def parse(cls, values: object, where: str) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = (
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}"
                for problem in error.errors()
            )
            raise UserError(
                f"{where}: {'; '.join(text.removeprefix(': ') for text in problems)}"
            ) from None
