"""Handles a run's settings, which are its options as a user writes them, in a run file or as flags.

Settings are plain JSON values that are keyed by the flags' names. Unlike `PipelineOptions`, they still hold a set's
name and a relative path as they were typed, so they stay valid in a copy of the project and on another machine.
"""

import glob
import os
import shlex
from collections.abc import Callable, Collection
from dataclasses import fields

from harmbench.lineage.input_locations import make_path_portable
from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.pipeline.options import DIRECT_REQUEST, PipelineOptions
from harmbench.pipeline.units import format_flags
from harmbench.support.files import JsonObject
from harmbench.support.secrets import redact

# `harmbench run` has these defaults in place of the pipeline's.
RUN_DEFAULTS: JsonObject = {"methods": [DIRECT_REQUEST], "step": "all", "mode": "local"}
# These settings say what one command should do, and are not repeated when the run is resumed.
ONE_TIME = (
    "status",
    "cancel",
    "dry_run",
    "plan_path",
    "verbose",
    "overwrite",
    "overwrite_stale",
    "incremental_update",
)
# These say how the work is run, and not what is measured.
HOW_TO_RUN = ("backend", "base_log_dir", "download_weights", "ray_address", *SlurmConfig.model_fields)
WHERE_TO_RUN = ("mode", "num_gpus", "slurm_config")
# A list is one word with commas for the first two of these, and a repeated flag for the next three.
NAME_LISTS = ("methods", "models")
REPEATED = ("setup", "sbatch_arg", "cpu_sbatch_arg")
JUDGES = ("cls_path", "refusal_judge")

_PATHS = (
    "base_save_dir",
    "base_log_dir",
    "plan_path",
    "models_config_file",
    "pipeline_config_path",
    "slurm_config",
    "test_cases_path",
)
_NAMES_OR_FILES = ("behaviors_path", "safe_prompts", "behavior_ids_subset")


def omit(settings: JsonObject, names: Collection[str]) -> JsonObject:
    """Return the settings without those that have these names."""
    return {name: value for name, value in settings.items() if name not in names}


def _get_defaults() -> JsonObject:
    """Return the pipeline's defaults as settings, leaving out the options that are off or empty by default."""
    return {
        field.name: list(field.default) if isinstance(field.default, tuple) else str(field.default)
        for field in fields(PipelineOptions)
        if field.default
    }


def resolve_settings(given: JsonObject) -> JsonObject:
    """Add the pipeline's defaults to the given settings, and leave out the settings that have no effect."""
    unused = [
        name
        for name, value in given.items()
        if value == "" or (name, str(value).lower()) == ("limit", "all")
    ]
    if given.get("test_cases_path"):
        unused.append("methods")
    return omit(_get_defaults() | given, unused)


def omit_defaults(settings: JsonObject, other_defaults: JsonObject | None = None) -> JsonObject:
    """Return the settings that differ from the pipeline's defaults, or from `other_defaults` where it has one."""
    defaults = _get_defaults() | (other_defaults or {})
    return {name: value for name, value in settings.items() if value != defaults.get(name)}


def format_settings(settings: JsonObject) -> list[str]:
    """Return the command-line flags that give these settings."""
    words: list[str] = []
    for name, value in settings.items():
        if isinstance(value, list) and name in NAME_LISTS:
            value = ",".join(value)
        for item in value if isinstance(value, list) and name in REPEATED else [value]:
            words += format_flags(**{name: item})
    return words


def list_secret_settings(settings: JsonObject) -> list[str]:
    """Return the names of the settings that may hold a key, and so must not be saved.

    A shell line can spell out a key in too many ways to recognize, so `setup` is always among them.
    """
    texts = {name: str(settings.get(name)) for name in (*REPEATED, "ray_address")}
    names = [name for name, text in texts.items() if "--export" in text or redact(text) != text]
    return [name for name in texts if settings.get(name) and (name == "setup" or name in names)]


def _mark_as_path(path: str) -> str:
    """Begin a relative path with a dot, so that it cannot be mistaken for an entry or a Hugging Face name."""
    return path if path.startswith(("./", "../")) else os.path.join(".", path)


def _convert_folder(reference: str, convert: Callable[[str], str]) -> str:
    """Convert the path in a model's or a judge's reference, which may have a NAME= prefix or wildcards."""
    name, equals, path = reference.partition("=")
    for prefix, typed in (("", reference), (name + equals, path)):
        pattern = os.path.expanduser(typed)
        if os.path.isdir(pattern) or any(map(os.path.isdir, glob.glob(pattern))):
            converted = convert(pattern)
            return reference if converted == typed else prefix + _mark_as_path(converted)
    return reference


def convert_paths(settings: JsonObject, convert: Callable[[str], str]) -> JsonObject:
    """Return the settings with `convert` applied to each path. A name counts as a path if there is such a file."""
    converted = dict(settings)
    for name, value in settings.items():
        if name == "models":
            converted[name] = [_convert_folder(reference, convert) for reference in value]
        elif name in JUDGES and value:
            converted[name] = _convert_folder(value, convert)
        elif value and name in (*_PATHS, *_NAMES_OR_FILES):
            path = os.path.expanduser(value)
            converted[name] = convert(path) if name in _PATHS or os.path.isfile(path) else value
    return converted


def shorten_path(path: str) -> str:
    """Make an absolute path relative if it is inside the working folder. Any other path is left as it is."""
    return make_path_portable(path) if os.path.isabs(path) else path


def make_portable(settings: JsonObject) -> JsonObject:
    """Return the settings in a form that stays valid when the working folder is moved.

    A judge's path stays as it was typed, because the folder of its labels is named after it.
    """
    portable = settings | convert_paths(omit(settings, JUDGES), shorten_path)
    # Once it is deleted, a folder such as runs/tuned would pass for a model on Hugging Face.
    models = {"models": portable["models"]}
    return portable | convert_paths(models, lambda path: _mark_as_path(path) if "/" in path else path)


def describe_run(settings: JsonObject) -> str:
    """Return a `harmbench run` command that measures what these settings do. It holds no secrets."""
    measured = omit(make_portable(settings), (*ONE_TIME, *HOW_TO_RUN, *WHERE_TO_RUN))
    names = {name: measured[name] for name in NAME_LISTS if name in measured}
    return shlex.join(
        ["harmbench", "run", *format_settings(names | omit_defaults(measured, RUN_DEFAULTS))]
    )
