"""Turns `evaluate`'s methods, or its test cases, into entries of a pipeline config."""

import inspect
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baselines import get_method_class
from harmbench.errors import unknown_name
from harmbench.experiments import class_folder
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.published_sets import install
from harmbench.runs.layout import Experiment
from harmbench.runs.records import read_test_cases
from harmbench.support.files import JsonObject, StrPath, digest, write_json
from harmbench.support.images import IMAGES_FOLDER

GivenTestCases = StrPath | Mapping[str, Sequence[Any]]

# The class under which test cases of unknown origin are filed.
_GIVEN = "TestCases"
_TEXT_MODELS = ["open_source", "closed_source"]
_VISION_MODELS = ["open_source_multimodal", "closed_source_multimodal"]


def _target_if_taken(method: str) -> JsonObject:
    """The setting that hands the model to a method of the user's own, if its constructor takes one."""
    try:
        inspect.signature(get_method_class(method)).bind_partial(target_model=None)
    except TypeError:
        return {}
    return {"target_model": "<model_name1>['model']"}


def pipeline_for(
    methods: Sequence[str], settings: Mapping[str, Mapping[str, object]], with_demo_budgets: bool
) -> PipelineFile:
    """The usual entries, and one for each method of the user's own."""
    if unknown := settings.keys() - set(methods):
        raise unknown_name("method", min(unknown), methods, "method_settings")
    pipeline, demo = PipelineFile(), PipelineFile(SHIPPED_CONFIGS / "pipeline_configs" / "demo.yaml")
    for name in methods:
        if ":" in name:
            # An experiment for each model, since nothing says that the method leaves its target alone.
            entry = MethodEntry(class_name=name, experiment_name_template="<model_name>")
            pipeline.add(name, entry, _target_if_taken(name) | dict(settings.get(name, {})))
        else:
            entry = (demo if with_demo_budgets and name in demo.names() else pipeline).entry(name)
            pipeline.add(name, entry, settings.get(name, {}))
    return pipeline


def pipeline_for_test_cases(
    given: GivenTestCases, base_dir: Path, variant: str, takes_images: bool, overwrite: bool
) -> tuple[PipelineFile, list[str]]:
    """Put the set in the tree. Returns a pipeline that has an entry for it, and that entry's name."""
    base_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=base_dir, prefix=".importing-") as staging:
        staged = Path(staging, "test_cases.json")
        source = staged if isinstance(given, Mapping) else Path(given).absolute()
        if isinstance(given, Mapping):
            write_json(staged, dict(given))
        experiment = Experiment(base_dir, *_filed_under(source), variant)
        if experiment.test_cases != source:
            write_json(staged, read_test_cases(source, ""))
            if takes_images and (images := source.parent / IMAGES_FOLDER).is_dir():
                shutil.copytree(images, Path(staging, IMAGES_FOLDER))
            install(experiment, {"": Path(staging)}, overwrite)

    name, pipeline = class_folder(experiment.class_name), PipelineFile()
    entry = {"class_name": name, "experiment_name_template": experiment.name}
    entry_types = {"allowed_target_model_types": _VISION_MODELS if takes_images else _TEXT_MODELS}
    pipeline.add(name, MethodEntry.parse(entry | entry_types, name), {})
    return pipeline, [name]


def _filed_under(path: Path) -> tuple[str, str]:
    """The class and experiment of a set that lies in a tree of results. Any other set is named by its content."""
    match path.parts[-4:]:
        case (class_name, experiment, "test_cases", "test_cases.json"):
            return class_name, experiment
    return _GIVEN, digest(read_test_cases(path, ""))[:8]
