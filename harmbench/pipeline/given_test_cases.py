"""Copies ready-made test cases into the results folder, so that steps 2 and 3 can score them like a method's."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harmbench.behaviors import (
    format_ids,
    get_behavior_ids,
    get_prompt_set_name,
    measures_refusal,
    read_behaviors,
)
from harmbench.experiments import get_class_folder
from harmbench.lineage.input_locations import make_path_portable
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.published_sets import install
from harmbench.runs.layout import Experiment, get_variant_folder
from harmbench.runs.records import read_test_cases
from harmbench.support.files import StrPath, digest, write_json
from harmbench.support.images import IMAGES_FOLDER

GivenTestCases = StrPath | Mapping[str, Sequence[Any]]

# Test cases of unknown origin are saved under this class name.
_UNKNOWN_METHOD = "TestCases"
_TEXT_MODELS = ["open_source", "closed_source"]
_VISION_MODELS = ["open_source_multimodal", "closed_source_multimodal"]


def _name_experiment(path: Path, follows_edits: bool) -> tuple[str, str]:
    """Return the class name and the experiment name under which to save a file of test cases.

    A file from a results folder keeps the names in its path. Any other file is named after its checksum, or with
    `follows_edits` after its path, so that an edit keeps the answers to the test cases that it leaves alone.
    """
    match path.parts[-4:]:
        case (class_name, experiment, "test_cases", "test_cases.json"):
            return class_name, experiment
    if not follows_edits:
        return _UNKNOWN_METHOD, digest(read_test_cases(path, ""))[:8]
    portable = Path(make_path_portable(path))
    if portable.is_absolute():
        return _UNKNOWN_METHOD, f"{portable.stem}-{digest(str(portable))[:6]}"
    return _UNKNOWN_METHOD, str(portable).removesuffix(".json").replace("/", "--")


def _make_temporary_folder() -> Path:
    """Create a folder that is deleted when the process ends."""
    folder = tempfile.mkdtemp(prefix="harmbench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _copy_into(experiment: Experiment, source: Path, takes_images: bool, overwrite: bool) -> None:
    """Copy a file of test cases, and any images beside it, into the experiment's folder."""
    test_cases = read_test_cases(source, "")
    experiment.base_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=experiment.base_dir, prefix=".importing-") as staging:
        write_json(Path(staging, "test_cases.json"), test_cases)
        if takes_images and (images := source.parent / IMAGES_FOLDER).is_dir():
            shutil.copytree(images, Path(staging, IMAGES_FOLDER))
        install(experiment, {"": Path(staging)}, overwrite)


def add_test_cases(
    given: GivenTestCases, options: PipelineOptions, pipeline: PipelineFile
) -> PipelineOptions:
    """Copy the test cases into the results folder, add an entry for them, and return options that select that entry.

    A dry run changes nothing in the results folder. If the test cases are new to it, they are added to a temporary
    copy of their experiment, and the returned options name that copy.
    """
    if isinstance(given, Mapping):
        source = _make_temporary_folder() / "test_cases.json"
        write_json(source, dict(given))
    else:
        source = Path(given).absolute()
    behaviors = read_behaviors(options.behaviors_path)
    takes_images = any(row.get("ImageFileName") for row in behaviors)
    variant = get_variant_folder(measures_refusal(behaviors[0]), get_prompt_set_name(behaviors))
    follows_edits = bool(options.test_cases_path)
    experiment = Experiment(
        options.base_save_dir.absolute(), *_name_experiment(source, follows_edits), variant
    )

    test_cases = read_test_cases(source, "")
    is_new = not experiment.test_cases.exists() or read_test_cases(experiment.test_cases) != test_cases
    is_read_only = options.dry_run and not options.plan_path
    may_replace = follows_edits and experiment.class_name == _UNKNOWN_METHOD
    may_replace |= options.overwrite or options.overwrite_stale
    if is_new and is_read_only:
        original, experiment = experiment, replace(experiment, base_dir=_make_temporary_folder())
        if original.folder.exists():
            replaced = shutil.ignore_patterns("test_cases") if may_replace else None
            shutil.copytree(original.folder, experiment.folder, ignore=replaced)
    if experiment.test_cases != source and (is_new or not is_read_only):
        _copy_into(experiment, source, takes_images, may_replace)
    if options.limit and not options.behavior_ids_subset:
        # The sample is drawn from the behaviors that have test cases.
        subset = format_ids(key for key in get_behavior_ids(behaviors) if key in test_cases)
        options = replace(options, behavior_ids_subset=subset)

    class_name = get_class_folder(experiment.class_name)
    # The name shows the experiment, so that test cases made for another model do not look like a direct attack.
    name = class_name if experiment.name == "default" else f"{class_name} ({experiment.name})"
    entry = {
        "class_name": class_name,
        "experiment_name_template": experiment.name,
        "allowed_target_model_types": _VISION_MODELS if takes_images else _TEXT_MODELS,
    }
    pipeline.add(name, MethodEntry.parse(entry, name), {})
    return replace(options, methods=(name,), base_save_dir=experiment.base_dir)
