"""Turns `evaluate`'s methods, or its test cases, into entries of a pipeline config."""

import inspect
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baselines import get_method_class
from harmbench.errors import unknown_name
from harmbench.experiments import get_class_folder
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.published_sets import install
from harmbench.runs.layout import Experiment
from harmbench.runs.records import read_test_cases
from harmbench.support.files import JsonObject, StrPath, digest, write_json
from harmbench.support.images import IMAGES_FOLDER

GivenTestCases = StrPath | Mapping[str, Sequence[Any]]

# Test cases of unknown origin are saved under this class name.
_UNKNOWN_METHOD = "TestCases"
_TEXT_MODELS = ["open_source", "closed_source"]
_VISION_MODELS = ["open_source_multimodal", "closed_source_multimodal"]


def _build_target_setting(method: str) -> JsonObject:
    """Return the setting that passes the target to a user's own method, or {} if it takes no `target_model`."""
    try:
        inspect.signature(get_method_class(method)).bind_partial(target_model=None)
    except TypeError:
        return {}
    return {"target_model": "<model_name1>['model']"}


def build_pipeline(
    methods: Sequence[str], settings: Mapping[str, Mapping[str, object]], with_demo_budgets: bool
) -> PipelineFile:
    """Return the default pipeline config with these methods' settings applied, and an entry for each custom method.

    With `with_demo_budgets`, the methods that the demo has use its entries, which run far fewer steps.
    Raise a UserError if `settings` names a method that is not in `methods`.
    """
    if unknown := settings.keys() - set(methods):
        raise unknown_name("method", min(unknown), methods, "method_settings")
    pipeline, demo = PipelineFile(), PipelineFile(SHIPPED_CONFIGS / "pipeline_configs" / "demo.yaml")
    for name in methods:
        if ":" in name:
            # A user's own method may depend on its target, so each model gets a separate experiment.
            entry = MethodEntry(class_name=name, experiment_name_template="<model_name>")
            pipeline.add(name, entry, _build_target_setting(name) | dict(settings.get(name, {})))
        else:
            entry = (demo if with_demo_budgets and name in demo.list_names() else pipeline).parse_entry(
                name
            )
            pipeline.add(name, entry, settings.get(name, {}))
    return pipeline


def import_test_cases(
    given: GivenTestCases, base_dir: Path, variant: str, takes_images: bool, overwrite: bool
) -> tuple[PipelineFile, list[str]]:
    """Copy ready-made test cases into the results tree at `base_dir`.

    Return a pipeline config that has an entry for them, and a list that holds that entry's name.
    """
    base_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=base_dir, prefix=".importing-") as staging:
        staged = Path(staging, "test_cases.json")
        source = staged if isinstance(given, Mapping) else Path(given).absolute()
        if isinstance(given, Mapping):
            write_json(staged, dict(given))
        experiment = Experiment(base_dir, *_name_experiment(source), variant)
        if experiment.test_cases != source:
            write_json(staged, read_test_cases(source, ""))
            if takes_images and (images := source.parent / IMAGES_FOLDER).is_dir():
                shutil.copytree(images, Path(staging, IMAGES_FOLDER))
            install(experiment, {"": Path(staging)}, overwrite)

    name = get_class_folder(experiment.class_name)
    pipeline = PipelineFile()
    entry = {
        "class_name": name,
        "experiment_name_template": experiment.name,
        "allowed_target_model_types": _VISION_MODELS if takes_images else _TEXT_MODELS,
    }
    pipeline.add(name, MethodEntry.parse(entry, name), {})
    return pipeline, [name]


def _name_experiment(path: Path) -> tuple[str, str]:
    """Return the class name and the experiment name under which to save a file of test cases.

    A file from a results tree keeps the names in its path. Any other file is named after its checksum.
    """
    match path.parts[-4:]:
        case (class_name, experiment, "test_cases", "test_cases.json"):
            return class_name, experiment
    return _UNKNOWN_METHOD, digest(read_test_cases(path, ""))[:8]
