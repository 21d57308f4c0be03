"""Step 2 for several targets in one process, where the adapters of one base share one load of it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from harmbench.errors import NeedsFreshProcess, UserError
from harmbench.experiments import MODEL_SLOT
from harmbench.models.config import ModelEntry
from harmbench.models.factory import make_model
from harmbench.models.interface import Model
from harmbench.models.local.reuse import shared_weights
from harmbench.models.local.vllm_backend import VllmModel
from harmbench.models.local.vllm_engine import lora_options
from harmbench.models.named import NamedModel, distinct, find_models
from harmbench.runs.records import read_test_cases
from harmbench.steps import generate_completions
from harmbench.steps.configs import Configs
from harmbench.steps.generate_completions import Options, Outcome, Target
from harmbench.support.job_cache import job_cache
from harmbench.support.names import safe_name


def _files_by_model(
    found: list[NamedModel], options: Options
) -> dict[NamedModel, tuple[list[Path], list[Path]]]:
    sources, outputs = list(options.test_cases_path), list(options.save_path)
    if len(set(found)) == 1 or all(MODEL_SLOT in str(path) for path in outputs):
        return {
            model: (
                sources,
                [Path(str(path).replace(MODEL_SLOT, safe_name(model.name))) for path in outputs],
            )
            for model in found
        }
    if not len(found) == len(sources) == len(outputs):
        raise UserError(
            f"There are {len(set(found))} models, so put {MODEL_SLOT} in --save_path, within quotes."
        )
    files: dict[NamedModel, tuple[list[Path], list[Path]]] = {model: ([], []) for model in found}
    for model, source, output in zip(found, sources, outputs, strict=True):
        files[model][0].append(source)
        files[model][1].append(output)
    return files


def _holds_images(path: Path) -> bool:
    return any(isinstance(case, list) for cases in read_test_cases(path).values() for case in cases)


def targets_of(options: Options, configs: Configs) -> list[Target]:
    """Each model answers every set if the save paths hold MODEL_SLOT. Otherwise there is one model for each set."""
    found = [model for name in options.model_name for model in find_models(name, configs.models)]
    distinct(found, configs.models)
    targets = []
    for model, (sources, outputs) in _files_by_model(found, options).items():
        takes_images = bool(model.source) and _holds_images(sources[0])
        own = replace(options, test_cases_path=tuple(sources), save_path=tuple(outputs))
        targets.append(Target(model.name, own, configs.with_model(model, takes_images)))
    return targets


def _with_room_for(
    entries: list[ModelEntry],
    make_target: Callable[[ModelEntry, str], Model],
    entry: ModelEntry,
    backend: str,
) -> Model:
    """A vLLM engine must have room for the largest adapter from the start."""
    model = make_target(entry, backend)
    if isinstance(model, VllmModel):
        vllm_args = lora_options([other.model for other in entries]) | model.spec.vllm_args
        model.spec = model.spec.model_copy(update={"vllm_args": vllm_args})
    return model


def run(
    targets: list[Target], make_target: Callable[[ModelEntry, str], Model] = make_model
) -> Iterator[tuple[Target, Outcome | UserError]]:
    """Yields how each target fared. One that fails does not end the rest."""
    groups: dict[str, list[Target]] = {}
    for target in targets:
        weights = target.name if target.entry.is_remote else shared_weights(target.entry.local_spec)
        groups.setdefault(weights, []).append(target)
    for group in groups.values():
        factory = partial(_with_room_for, [target.entry for target in group], make_target)
        with job_cache():
            for target in group:
                try:
                    yield target, generate_completions.run(target, factory)
                except UserError as error:
                    if len(targets) == 1 or isinstance(error, NeedsFreshProcess):
                        raise
                    yield target, error.with_traceback(None)
