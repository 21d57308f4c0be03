"""A method's settings for one run, as `--method_settings` gives them: `steps=5`, `generation_config.top_p=0.9`."""

import json
import re
from collections.abc import Iterable, Mapping

from harmbench.support.config_files import parse_yaml_value
from harmbench.support.errors import UserError
from harmbench.support.files import JsonObject, digest
from harmbench.support.secrets import mask

_SUFFIX = re.compile(r"\+\w[\w.]*=.*")
_LONGEST_SUFFIX = 80


def parse_overrides(words: Iterable[str]) -> JsonObject:
    """By dotted key, in order of key. A value is read as it would be in the config."""
    overrides: JsonObject = {}
    for word in words:
        key, _, text = word.partition("=")
        if not (re.fullmatch(r"\w+(\.\w+)*", key) and text):
            raise UserError(f"--method_settings: {key!r} is not followed by =VALUE.")
        value = parse_yaml_value(text, f"--method_settings {key}")
        if mask({key.rpartition(".")[2]: value}) != {key.rpartition(".")[2]: value}:
            raise UserError(
                f"--method_settings: {key} holds a secret, which belongs in a config or the environment."
            )
        if overrides.setdefault(key, value) != value:
            raise UserError(f"--method_settings gives {key} twice.")
    return dict(sorted(overrides.items()))


def as_words(overrides: Mapping[str, object]) -> list[str]:
    """What `parse_overrides` would turn into these."""
    return [f"{key}={json.dumps(value)}" for key, value in overrides.items()]


def suffix_for(overrides: Mapping[str, object]) -> str:
    """What these settings add to the name of an experiment, and of a method in the report."""
    text = ",".join(f"{key}={value}" for key, value in overrides.items())
    plain = re.sub(r"[^\w.,=-]+", "_", text, flags=re.ASCII)
    if plain != text or len(text) > _LONGEST_SUFFIX:
        key, _, rest = plain.partition("=")
        plain = f"{key}={rest[:_LONGEST_SUFFIX]}-{digest(dict(overrides))[:6]}"
    return f"+{plain}" if overrides else ""


def split_overrides(name: str) -> tuple[str, str]:
    """The name without any `suffix_for`, and that suffix."""
    found = _SUFFIX.search(name)
    return (name[: found.start()], found[0]) if found else (name, "")


def lay_over(config: JsonObject, overrides: Mapping[str, object]) -> None:
    """Change the config in place. A dotted key reaches into a block, and leaves the rest of that as it is."""
    for key, value in overrides.items():
        *outer, last = key.split(".")
        block = config
        for name in outer:
            if not isinstance(block.get(name) or {}, dict):
                raise UserError(f"{key} cannot be set, since {name} is not a block of settings.")
            # A copy, since YAML's aliases make two roles share one block.
            block[name] = dict(block.get(name) or {})
            block = block[name]
        block[last] = value
