"""Step 2 for several targets in one process, where the adapters of one base share one load of it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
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
from harmbench.steps.generate_completions import Options, Outcome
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


def split_by_target(options: Options, configs: Configs) -> list[tuple[Options, Configs]]:
    """Return, for each model, options that list only its own files, and configs that have an entry for it.

    Each model answers every set of test cases if the save paths hold MODEL_SLOT. Otherwise each set has one model.
    """
    found = [model for name in options.model_name for model in find_models(name, configs.models)]
    distinct(found, configs.models)
    targets = []
    for model, (sources, outputs) in _files_by_model(found, options).items():
        takes_images = bool(model.source) and _holds_images(sources[0])
        own = replace(
            options, model_name=(model.name,), test_cases_path=tuple(sources), save_path=tuple(outputs)
        )
        targets.append((own, configs.with_model(model, takes_images)))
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
    options: Options, configs: Configs, make_target: Callable[[ModelEntry, str], Model] = make_model
) -> Iterator[tuple[str, Outcome | UserError]]:
    """Run step 2 for each model, and yield its name with the outcome. One that fails does not end the rest."""
    targets = split_by_target(options, configs)
    groups: dict[str, list[tuple[Options, Configs]]] = {}
    for target_options, target_configs in targets:
        entry = target_options.find_target(target_configs)
        weights = shared_weights(entry.model) if entry.has_weights else target_options.target
        groups.setdefault(weights, []).append((target_options, target_configs))
    for group in groups.values():
        factory = partial(_with_room_for, list(starmap(Options.find_target, group)), make_target)
        with job_cache():
            for target_options, target_configs in group:
                try:
                    yield (
                        target_options.target,
                        generate_completions.run(target_options, target_configs, factory),
                    )
                except UserError as error:
                    if len(targets) == 1 or isinstance(error, NeedsFreshProcess):
                        raise
                    yield target_options.target, error.with_traceback(None)
