"""Reads a run file, which is YAML whose keys are the pipeline's flags."""

import argparse
import json
import re
from collections.abc import Collection
from pathlib import Path

from harmbench.behaviors import format_ids
from harmbench.commands import run_pipeline
from harmbench.errors import UserError, unknown_name
from harmbench.lineage.recipe import flatten_settings
from harmbench.pipeline.settings import NAME_LISTS, REPEATED, format_settings, omit
from harmbench.support.config_files import read_yaml
from harmbench.support.files import JsonObject

# These take NAME=VALUE words, which a file may also write as a block of `name: value` lines.
_PAIR_LISTS = ("method_settings", "num_gpus", "time")
_LISTS = (*NAME_LISTS, *REPEATED, *_PAIR_LISTS, "budgets", "behavior_ids_subset")


def _convert_pairs(name: str, block: JsonObject) -> list[str]:
    """Convert a block of settings to NAME=VALUE words."""
    pairs = list(flatten_settings(block))
    if name == "method_settings":
        return [f"{key}={json.dumps(value, default=str)}" for key, value in pairs]
    # YAML reads an unquoted 24:00:00 as 86400, which SLURM would take for minutes.
    if name == "time" and not all(isinstance(value, str) for _, value in pairs):
        raise ValueError('each time needs quotes, as in "2-00:00:00" or "90"')
    return [f"{key}={value}" for key, value in pairs]


def _convert_value(name: str, value: object, is_switch: bool) -> object:
    """Convert a YAML value to the words that its flag takes. Raise ValueError if it has the wrong form."""
    if is_switch != isinstance(value, bool):
        raise ValueError(
            "it must be true or false" if is_switch else "it takes a value, and not true or false"
        )
    if isinstance(value, dict) and name in _PAIR_LISTS:
        return _convert_pairs(name, value)
    if not isinstance(value, list | dict):
        return value if is_switch else str(value)
    if name not in _LISTS:
        raise ValueError("it takes a single value")
    if isinstance(value, dict) or any(isinstance(item, list | dict | bool | None) for item in value):
        raise ValueError("it takes a list of plain values. Put quotes around a value that has a colon")
    words = list(map(str, value))
    if name == "behavior_ids_subset" and not words:
        raise ValueError("the list is empty")
    if name == "behavior_ids_subset":
        return format_ids(words)
    return words or ([""] if name == "cpu_sbatch_arg" else [])


def check_settings(content: JsonObject, source: Path, flags: Collection[str] = ()) -> JsonObject:
    """Check the keys and values of a run file or a recorded run, and return them as settings.

    The working folder must be the one from which their paths start. Raise a UserError that names the first bad key.
    `flags` names the settings that the command line overrides.
    """
    parser = run_pipeline.build_parser()
    parser.exit_on_error = False
    defaults = vars(parser.parse_args([])) | {"generate_with_vllm": False, "models_config_path": None}
    settings: JsonObject = {}
    # Checking a set's name downloads it, which is not needed if a flag replaces it.
    for name, value in omit(content, {"behaviors_path", "safe_prompts"}.intersection(flags)).items():
        if name == "judge":
            raise UserError(f"Unknown key 'judge' in {source}. Did you mean 'cls_path'?")
        if name not in defaults:
            # `token:sk-...` without a space is parsed as one key, so only the part before the separator is shown.
            raise unknown_name("key", re.split(r"[:=]", name)[0], defaults, source)
        try:
            if value is not None:
                words = format_settings({name: _convert_value(name, value, defaults[name] is False)})
                settings |= run_pipeline.get_given_settings(parser.parse_args(words))
        except (ValueError, argparse.ArgumentError, UserError) as error:
            raise UserError(f"{source}: {name}: {getattr(error, 'message', error)}") from None
    return settings


def read_run_file(path: Path, flags: Collection[str] = ()) -> JsonObject:
    """Return the settings of a run file. The working folder must be the one from which its paths start."""
    return check_settings(read_yaml(path), path, flags)
