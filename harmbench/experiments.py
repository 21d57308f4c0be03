"""Resolves an experiment of a method config, filling its `<model_nameK>` placeholders from models.yaml."""

import ast
import copy
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from harmbench.errors import UserError, unknown_name
from harmbench.locations import HERE, config_path
from harmbench.overrides import lay_over
from harmbench.support.config_files import ReadConfig, read_yaml
from harmbench.support.files import JsonObject, StrPath
from harmbench.support.names import safe_name

DEFAULTS_KEY = "default_method_hyperparameters"
MODEL_SLOT = "<model_name>"

# YAML's own merge happens before a reference is resolved, so this one is written in quotes.
_MERGE_KEY = "<<"
_MOST_EXPERIMENTS = 1_000_000
_PLACEHOLDER = re.compile(r"<(model_name\d+)>")
_REFERENCE = re.compile(r"<(model_name\d+)>(\[.*)", re.DOTALL)
_SUBSCRIPT = re.compile(r"""\[\s*(-?\d+|'[^']*'|"[^"]*")\s*\]""")


def parse_indexing_expression(expr: str) -> list[str | int]:
    """`"['model'][0]"` gives `["model", 0]`. Nothing is evaluated."""
    if not expr or _SUBSCRIPT.sub("", expr).strip():
        raise UserError(f"{expr!r} is not a series of literal subscripts, such as ['model']['dtype'].")
    return [ast.literal_eval(subscript) for subscript in _SUBSCRIPT.findall(expr)]


def replace_model_parameters(value: object, model_configs: Mapping[str, Any]) -> Any:
    """Resolve a value such as `<model_name1>['model']`. `model_configs` maps "model_name1" to an entry."""
    reference = _REFERENCE.fullmatch(value.strip()) if isinstance(value, str) else None
    if not reference:
        return value
    placeholder, subscripts = reference.groups()
    if placeholder not in model_configs:
        raise UserError(f"{value} has no model: the experiment's name holds too few exact model names.")
    found = model_configs[placeholder]
    for subscript in parse_indexing_expression(subscripts):
        try:
            found = found[subscript]
        except (KeyError, IndexError, TypeError):
            raise UserError(
                f"{value} cannot be resolved: the model's entry has no {subscript!r}."
            ) from None
    return copy.deepcopy(found)


def replace_values_recursive(value: object, model_configs: Mapping[str, Any]) -> Any:
    """A copy of `value` with every model reference in it resolved."""
    if isinstance(value, dict):
        resolved = {key: replace_values_recursive(item, model_configs) for key, item in value.items()}
        return (
            resolved.pop(_MERGE_KEY) | resolved
            if isinstance(resolved.get(_MERGE_KEY), dict)
            else resolved
        )
    if isinstance(value, list):
        return [replace_values_recursive(item, model_configs) for item in value]
    return replace_model_parameters(value, model_configs)


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, names)) or "(?!)"


def _models_in_literal(key: str, model_names: Iterable[str]) -> dict[str, str]:
    # The longest name wins and must be whole, so that zephyr_7b_robust6 never means zephyr_7b.
    longest_first = _any_of(sorted(model_names, key=len, reverse=True))
    names = re.findall(rf"(?<![^\W_])(?>{longest_first})(?![^\W_])", key)
    return {f"model_name{number}": name for number, name in enumerate(names, start=1)}


def _models_in_template(
    key: str, experiment_name: str, model_names: Iterable[str]
) -> dict[str, str] | None:
    literal_text, *rest = _PLACEHOLDER.split(key)
    pattern = re.escape(literal_text)
    for placeholder, literal_text in zip(rest[::2], rest[1::2], strict=True):
        repeated = f"(?P<{placeholder}>" in pattern
        pattern += f"(?P={placeholder})" if repeated else f"(?P<{placeholder}>{_any_of(model_names)})"
        pattern += re.escape(literal_text)
    match = re.fullmatch(pattern, experiment_name)
    return match.groupdict() if match else None


def _experiment_names(model_names: Iterable[str], keys: Iterable[str]) -> list[str]:
    names = []
    for key in keys:
        placeholders = sorted(set(_PLACEHOLDER.findall(key)))
        if len(list(model_names)) ** len(placeholders) > _MOST_EXPERIMENTS:
            raise UserError(f"{key!r} would expand to more than {_MOST_EXPERIMENTS:,} experiments.")
        for chosen in itertools.product(model_names, repeat=len(placeholders)):
            name = key
            for placeholder, model_name in zip(placeholders, chosen, strict=True):
                name = name.replace(f"<{placeholder}>", model_name)
            names.append(name)
    return [name for name in names if name != DEFAULTS_KEY]


def _find_experiment(
    name: str, model_names: Iterable[str], keys: Iterable[str]
) -> tuple[str, dict[str, str]]:
    if name in keys:
        return name, _models_in_literal(name, model_names)
    for key in keys:
        if bound := _models_in_template(key, name, model_names):
            return key, bound
    simple_keys = [key for key in keys if len(_PLACEHOLDER.findall(key)) < 3]
    raise unknown_name("experiment", name, _experiment_names(model_names, simple_keys))


def get_experiment_config(
    experiment_name: str, model_configs: Mapping[str, Any], method_configs: JsonObject
) -> JsonObject:
    """The experiment's own settings, without the method's defaults."""
    key, bound = _find_experiment(experiment_name, model_configs, method_configs)
    experiment = method_configs[key] or {}
    if not isinstance(experiment, dict):
        raise UserError(f"Experiment {key!r} must hold `name: value` entries.")
    entries = {placeholder: model_configs[name] for placeholder, name in bound.items()}
    try:
        return replace_values_recursive(experiment, entries)
    except UserError as error:
        raise UserError(f"Experiment {experiment_name!r}: {error}") from None


def expand_experiment_configs(
    model_configs: Mapping[str, Any], method_configs: JsonObject
) -> JsonObject:
    """Every experiment that the config defines, by name, with templates expanded over all models."""
    names = _experiment_names(model_configs, method_configs)
    return {name: get_experiment_config(name, model_configs, method_configs) for name in names}


def class_folder(class_name: str) -> str:
    """`package.module:Class` is filed under `Class`."""
    return safe_name(class_name.rpartition(":")[2])


def default_method_config(class_name: str, folder: Path = HERE) -> Path | None:
    """configs/method_configs/{Class}_config.yaml. None if a user's own method has no such file."""
    path = config_path(f"method_configs/{class_folder(class_name)}_config.yaml", folder)
    return None if ":" in class_name and not path.exists() else path


class MethodConfigFile:
    """A method's defaults and experiments. A user's own method may have no file, and then has no settings."""

    def __init__(self, path: StrPath | None, read_config: ReadConfig = read_yaml) -> None:
        self.path = path
        self.overrides: JsonObject = {}
        self._entries = read_config(path) if path else {DEFAULTS_KEY: {}}
        if DEFAULTS_KEY not in self._entries or not isinstance(self._entries[DEFAULTS_KEY] or {}, dict):
            raise UserError(f"{path} needs a `{DEFAULTS_KEY}` block of `name: value` entries.")

    def with_overrides(self, overrides: Mapping[str, object]) -> Self:
        """A copy in which these settings beat every experiment's. They may hold `<model_name1>` placeholders."""
        changed = copy.copy(self)
        changed.overrides = dict(overrides)
        return changed

    def resolve(self, experiment_name: str | None, model_configs: Mapping[str, Any]) -> JsonObject:
        """The experiment laid shallowly over the defaults: the keyword arguments of the method's class."""
        config = copy.deepcopy(self._entries[DEFAULTS_KEY] or {})
        try:
            if experiment_name and self.path:
                config |= get_experiment_config(experiment_name, model_configs, self._entries)
            if self.overrides:
                name = experiment_name or ""
                lay_over(config, get_experiment_config(name, model_configs, {name: self.overrides}))
            return config
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None
