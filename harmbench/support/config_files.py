"""Loads and validates YAML configs. Error messages never quote a value, since it could be a secret."""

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
from harmbench.support.files import MAX_CONFIG_BYTES, JsonObject, StrPath, read_text

# This is the type of `read_yaml`, and of functions that can be used in its place.
ReadConfig = Callable[[StrPath], JsonObject]
_MERGE_TAG = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    pass


# YAML 1.1 reads 1e-3 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^-?\d+[eE][-+]\d+$"), "-0123456789"
)


def _reject_repeated_keys(node: yaml.Node, path: str, visited: set[int]) -> None:
    """Raise a UserError if a key is repeated with a different value. YAML would silently keep the last one."""
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _reject_repeated_keys(item, path, visited)
        return
    values: dict[str, yaml.Node] = {}
    for key, value in node.value:
        first = values.setdefault(str(key.value), value)
        if (
            first is not value
            and key.tag != _MERGE_TAG
            and yaml.serialize(first) != yaml.serialize(value)
        ):
            line = key.start_mark.line + 1
            raise UserError(
                f"{path}, line {line}: {key.value!r} is repeated with another value. Keep one of them."
            )
        _reject_repeated_keys(value, path, visited)


def _measure_expanded_size(node: yaml.Node, sizes: dict[int, float]) -> float:
    """Count the values and characters that the node would have with every alias expanded."""
    if id(node) not in sizes:
        sizes[id(node)] = math.inf  # An alias that refers to the node from inside it sees this value.
        if isinstance(node, yaml.ScalarNode):
            sizes[id(node)] = 1 + len(node.value)
        else:
            children = (
                chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            )
            sizes[id(node)] = 1 + sum(_measure_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def read_yaml(path: StrPath) -> JsonObject:
    """Read a YAML file of `name: value` entries. Raise a UserError if it is missing, invalid or too large."""
    return copy.deepcopy(_parse_yaml(read_text(path, most_bytes=MAX_CONFIG_BYTES), str(path)))


@functools.lru_cache(maxsize=64)
def _parse_yaml(text: str, path: str) -> JsonObject:
    """Parse a YAML mapping. The result is cached, since parsing is slow and a command reads each file many times."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must hold `name: value` entries.")
        if _measure_expanded_size(root, {}) > MAX_CONFIG_BYTES:
            raise UserError(
                f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB once its aliases are written out."
            )
        _reject_repeated_keys(root, path, set())
        return {str(name): value for name, value in loader.construct_document(root).items()}
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may contain an API key.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = re.sub(r"'[^']{8,}'", "...", error.problem or "")
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        raise UserError(f"{path}, line {line}: not valid YAML ({problem}).{hint}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None


def parse_yaml_value(text: str, where: str) -> object:
    """Parse one value as it would be parsed in a config file. `where` names its source in an error."""
    return copy.deepcopy(_parse_yaml(f"value: {text}", where)["value"])


class Operational:
    """Marks a setting that cannot change an answer, as in `timeout: Annotated[float, Operational()]`.

    If `keys` are given, the setting is a dictionary, and only those keys are marked.
    """

    def __init__(self, *keys: str) -> None:
        self.keys = keys


class Config(pydantic.BaseModel):
    """Validates a block of settings. A misspelled key is an error, since ignoring it would change the measurement."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: object) -> object:
        """Reject unknown keys, and drop keys whose value is None so that they get their defaults."""
        if not isinstance(values, dict):
            return values
        for key in values.keys() - cls.model_fields.keys():
            match = nearest(str(key), cls.model_fields, cutoff=0.6)
            hint = f"did you mean {match!r}?" if match else f"the keys are {', '.join(cls.model_fields)}"
            # `token:sk-...` without a space is parsed as one key, so only the part before the separator is shown.
            raise ValueError(f"unknown key {re.split(r'[:= ]', str(key))[0]!r}; {hint}")
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def get_operational_fields(cls) -> dict[str, Any]:
        """Return the settings that are marked `Operational`, in the form that pydantic's `exclude` takes."""
        marks = ((name, mark) for name, field in cls.model_fields.items() for mark in field.metadata)
        return {name: set(mark.keys) or True for name, mark in marks if isinstance(mark, Operational)}

    @classmethod
    def parse(cls, values: object, where: str) -> Self:
        """Validate the values. Raise a UserError that starts with `where` and lists every problem."""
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
