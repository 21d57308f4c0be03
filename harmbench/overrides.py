"""Parses and applies `--method_settings`, which overrides a method's config for one run.

Examples are `steps=5` and `generation_config.top_p=0.9`.

Those are for step 1 alone. The pipeline takes the name of a pipeline entry in front, as in `PAIR.steps=5`.
"""

import json
import re
from collections.abc import Iterable, Mapping

from harmbench.support.config_files import parse_yaml_value
from harmbench.support.errors import UserError
from harmbench.support.files import JsonObject, digest
from harmbench.support.secrets import mask

_SUFFIX = re.compile(r"\+\w[\w.]*=[^+]*$")
_MAX_SUFFIX_LENGTH = 80


def parse_overrides(words: Iterable[str]) -> JsonObject:
    """Parse KEY=VALUE arguments into a dictionary that is sorted by key. Values are parsed as YAML.

    Raises UserError if an argument is malformed, holds a secret, or gives a key a second value.
    """
    overrides: JsonObject = {}
    for word in words:
        key, _, text = word.partition("=")
        if not (re.fullmatch(r"\w+(\.\w+)*", key) and text):
            raise UserError(f"--method_settings: {key!r} is not followed by =VALUE.")
        value = parse_yaml_value(text, f"--method_settings {key}")
        setting = {key.rpartition(".")[2]: value}
        if mask(setting) != setting:
            raise UserError(
                f"--method_settings: {key} holds a secret, which belongs in a config or the environment."
            )
        if overrides.setdefault(key, value) != value:
            raise UserError(f"--method_settings gives {key} twice.")
    return dict(sorted(overrides.items()))


def format_overrides(overrides: Mapping[str, object]) -> list[str]:
    """Format overrides as KEY=VALUE arguments. This is the inverse of `parse_overrides`."""
    return [f"{key}={json.dumps(value)}" for key, value in overrides.items()]


def build_override_suffix(overrides: Mapping[str, object]) -> str:
    """Return the suffix that these overrides add to an experiment's name, and to a method's name in the report.

    If the text is too long or is not safe in a file name, it is cleaned, truncated and made unique with a hash.
    """
    text = ",".join(f"{key}={value}" for key, value in overrides.items())
    safe_text = re.sub(r"[^\w.,=-]+", "_", text, flags=re.ASCII)
    if safe_text != text or len(text) > _MAX_SUFFIX_LENGTH:
        key, _, rest = safe_text.partition("=")
        safe_text = f"{key}={rest[:_MAX_SUFFIX_LENGTH]}-{digest(dict(overrides))[:6]}"
    return f"+{safe_text}" if overrides else ""


def split_overrides(name: str, model_names: Iterable[str] = ()) -> tuple[str, str]:
    """Split a name into its base and the suffix from `build_override_suffix`, which is "" if it has none.

    Text that is part of one of `model_names`, such as `sft+lr=1e-5`, is no suffix.
    """
    match = _SUFFIX.search(name)
    if not match or any(
        "+" in model and model in name and name.rindex(model) + len(model) > match.start()
        for model in model_names
    ):
        return name, ""
    return name[: match.start()], match[0]


def apply_overrides(config: JsonObject, overrides: Mapping[str, object]) -> None:
    """Apply overrides to a config in place. A dotted key sets one nested value, and keeps the rest of its block."""
    for key, value in overrides.items():
        *parents, last = key.split(".")
        block = config
        for name in parents:
            if not isinstance(block.get(name) or {}, dict):
                raise UserError(f"{key} cannot be set, since {name} is not a block of settings.")
            # The block is copied, because a YAML alias can make two roles share the same one.
            block[name] = dict(block.get(name) or {})
            block = block[name]
        block[last] = value
