"""Resolves an experiment of a method config, filling its `<model_nameK>` placeholders from models.yaml.

An experiment's key is either a literal name or a template, such as `<model_name1>_demo`. A literal key takes
precedence over a template, and inherits nothing from it. In a literal key, `<model_nameK>` stands for the K-th model
name that the key contains.

A value such as `<model_name1>['model']['dtype']` is replaced as a whole, and keeps the type that it has in
models.yaml. Placeholders in the defaults are not resolved.
"""

import ast
import copy
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from harmbench.errors import UserError, unknown_name
from harmbench.locations import HERE, find_config
from harmbench.overrides import apply_overrides
from harmbench.support.config_files import ReadConfig, read_yaml
from harmbench.support.files import JsonObject, StrPath
from harmbench.support.names import to_safe_name

DEFAULTS_KEY = "default_method_hyperparameters"
MODEL_SLOT = "<model_name>"

# YAML merges before a model reference is resolved, so a config writes this key in quotes to have it merged here.
_MERGE_KEY = "<<"
_MAX_EXPERIMENTS = 1_000_000
_PLACEHOLDER = re.compile(r"<(model_name\d+)>")
_REFERENCE = re.compile(r"<(model_name\d+)>(\[.*)", re.DOTALL)
_SUBSCRIPT = re.compile(r"""\[\s*(-?\d+|'[^']*'|"[^"]*")\s*\]""")


def parse_indexing_expression(expr: str) -> list[str | int]:
    """Parse a series of subscripts without evaluating code. For example, `"['model'][0]"` gives `["model", 0]`."""
    if not expr or _SUBSCRIPT.sub("", expr).strip():
        raise UserError(f"{expr!r} is not a series of literal subscripts, such as ['model']['dtype'].")
    return [ast.literal_eval(subscript) for subscript in _SUBSCRIPT.findall(expr)]


def replace_model_parameters(value: object, model_configs: Mapping[str, Any]) -> Any:
    """Resolve a reference such as `<model_name1>['model']`, and return any other value unchanged.

    `model_configs` maps a placeholder such as "model_name1" to a model's entry.
    """
    reference = _REFERENCE.fullmatch(value.strip()) if isinstance(value, str) else None
    if not reference:
        return value
    placeholder, subscripts = reference.groups()
    if placeholder not in model_configs:
        raise UserError(f"{value} has no model: the experiment's name holds too few exact model names.")
    resolved = model_configs[placeholder]
    for subscript in parse_indexing_expression(subscripts):
        try:
            resolved = resolved[subscript]
        except (KeyError, IndexError, TypeError):
            raise UserError(
                f"{value} cannot be resolved: the model's entry has no {subscript!r}."
            ) from None
    return copy.deepcopy(resolved)


def replace_values_recursive(value: object, model_configs: Mapping[str, Any]) -> Any:
    """Return a copy of `value` in which every model reference is resolved."""
    if isinstance(value, dict):
        resolved = {key: replace_values_recursive(item, model_configs) for key, item in value.items()}
        has_merge = isinstance(resolved.get(_MERGE_KEY), dict)
        return resolved.pop(_MERGE_KEY) | resolved if has_merge else resolved
    if isinstance(value, list):
        return [replace_values_recursive(item, model_configs) for item in value]
    return replace_model_parameters(value, model_configs)


def _build_alternation(names: Iterable[str]) -> str:
    """Build a regular expression that matches any of these names, and matches nothing if there are none."""
    return "|".join(map(re.escape, names)) or "(?!)"


def _find_models_in_name(key: str, model_names: Iterable[str]) -> dict[str, str]:
    """Find the model names within an experiment's name, and assign them to the placeholders in order."""
    # The longest name wins and must match as a whole word, so that zephyr_7b_robust6 never means zephyr_7b.
    longest_first = _build_alternation(sorted(model_names, key=len, reverse=True))
    names = re.findall(rf"(?<![^\W_])(?>{longest_first})(?![^\W_])", key)
    return {f"model_name{number}": name for number, name in enumerate(names, start=1)}


def _match_template(key: str, experiment_name: str, model_names: Iterable[str]) -> dict[str, str] | None:
    """Match an experiment's name against a key with placeholders. Return each placeholder's model, or None."""
    literal_text, *rest = _PLACEHOLDER.split(key)
    pattern = re.escape(literal_text)
    for placeholder, literal_text in zip(rest[::2], rest[1::2], strict=True):
        repeated = f"(?P<{placeholder}>" in pattern
        pattern += (
            f"(?P={placeholder})"
            if repeated
            else f"(?P<{placeholder}>{_build_alternation(model_names)})"
        )
        pattern += re.escape(literal_text)
    match = re.fullmatch(pattern, experiment_name)
    return match.groupdict() if match else None


def _list_experiment_names(model_names: Iterable[str], keys: Iterable[str]) -> list[str]:
    """List the experiment names that these keys define, with every combination of models in the placeholders."""
    names = []
    for key in keys:
        placeholders = sorted(set(_PLACEHOLDER.findall(key)))
        if len(list(model_names)) ** len(placeholders) > _MAX_EXPERIMENTS:
            raise UserError(f"{key!r} would expand to more than {_MAX_EXPERIMENTS:,} experiments.")
        for chosen in itertools.product(model_names, repeat=len(placeholders)):
            name = key
            for placeholder, model_name in zip(placeholders, chosen, strict=True):
                name = name.replace(f"<{placeholder}>", model_name)
            names.append(name)
    return [name for name in names if name != DEFAULTS_KEY]


def _find_experiment(
    name: str, model_names: Iterable[str], keys: Iterable[str]
) -> tuple[str, dict[str, str]]:
    """Return the config key that defines an experiment, and the model that each placeholder stands for."""
    if name in keys:
        return name, _find_models_in_name(name, model_names)
    for key in keys:
        if models := _match_template(key, name, model_names):
            return key, models
    simple_keys = [key for key in keys if len(_PLACEHOLDER.findall(key)) < 3]
    raise unknown_name("experiment", name, _list_experiment_names(model_names, simple_keys))


def get_experiment_config(
    experiment_name: str, model_configs: Mapping[str, Any], method_configs: JsonObject
) -> JsonObject:
    """Return an experiment's own settings with model references resolved, without the method's defaults."""
    key, models = _find_experiment(experiment_name, model_configs, method_configs)
    experiment = method_configs[key] or {}
    if not isinstance(experiment, dict):
        raise UserError(f"Experiment {key!r} must hold `name: value` entries.")
    entries = {placeholder: model_configs[name] for placeholder, name in models.items()}
    try:
        return replace_values_recursive(experiment, entries)
    except UserError as error:
        raise UserError(f"Experiment {experiment_name!r}: {error}") from None


def expand_experiment_configs(
    model_configs: Mapping[str, Any], method_configs: JsonObject
) -> JsonObject:
    """Return every experiment that the config defines, keyed by name, with templates expanded over all models."""
    names = _list_experiment_names(model_configs, method_configs)
    return {name: get_experiment_config(name, model_configs, method_configs) for name in names}


def get_class_folder(class_name: str) -> str:
    """Return the name of the folder for a method's files. For `package.module:Class`, it is `Class`."""
    return to_safe_name(class_name.rpartition(":")[2])


def find_default_method_config(class_name: str, folder: Path = HERE) -> Path | None:
    """Return the path of configs/method_configs/{Class}_config.yaml, or None if a user's method has no such file."""
    path = find_config(f"method_configs/{get_class_folder(class_name)}_config.yaml", folder)
    return None if ":" in class_name and not path.exists() else path


class MethodConfigFile:
    """Holds a method's defaults and experiments. A user's own method may have no file, and then has no settings."""

    def __init__(self, path: StrPath | None, read_config: ReadConfig = read_yaml) -> None:
        self.path = path
        self.overrides: JsonObject = {}
        self._entries = read_config(path) if path else {DEFAULTS_KEY: {}}
        if DEFAULTS_KEY not in self._entries or not isinstance(self._entries[DEFAULTS_KEY] or {}, dict):
            raise UserError(f"{path} needs a `{DEFAULTS_KEY}` block of `name: value` entries.")

    def with_overrides(self, overrides: Mapping[str, object]) -> Self:
        """Return a copy in which these settings override every experiment's. They may use model placeholders."""
        changed = copy.copy(self)
        changed.overrides = dict(overrides)
        return changed

    def resolve(self, experiment_name: str | None, model_configs: Mapping[str, Any]) -> JsonObject:
        """Return the keyword arguments for the method's class.

        The experiment's settings replace the defaults key by key, without merging nested blocks. The overrides are
        applied last.
        """
        config = copy.deepcopy(self._entries[DEFAULTS_KEY] or {})
        try:
            if experiment_name and self.path:
                config |= get_experiment_config(experiment_name, model_configs, self._entries)
            if self.overrides:
                name = experiment_name or ""
                apply_overrides(
                    config, get_experiment_config(name, model_configs, {name: self.overrides})
                )
            return config
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None
