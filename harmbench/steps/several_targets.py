"""Runs step 2 for several targets in one process. LoRA adapters of the same base model share one load of it."""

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
from harmbench.models.local.reuse import make_weights_key
from harmbench.models.local.vllm_backend import VllmModel
from harmbench.models.local.vllm_engine import build_lora_args
from harmbench.models.named import NamedModel, deduplicate_models, find_models
from harmbench.runs.records import read_test_cases
from harmbench.steps import generate_completions
from harmbench.steps.configs import Configs
from harmbench.steps.generate_completions import Options, Outcome
from harmbench.support.job_cache import job_cache
from harmbench.support.names import to_safe_name


def _assign_files(
    models: list[NamedModel], options: Options
) -> dict[NamedModel, tuple[list[Path], list[Path]]]:
    """Map each model to its files of test cases and its completions files. Raise a UserError if that is ambiguous."""
    sources, outputs = list(options.test_cases_path), list(options.save_path)
    if len(set(models)) == 1 or all(MODEL_SLOT in str(path) for path in outputs):
        return {
            model: (
                sources,
                [Path(str(path).replace(MODEL_SLOT, to_safe_name(model.name))) for path in outputs],
            )
            for model in models
        }
    if not len(models) == len(sources) == len(outputs):
        raise UserError(
            f"There are {len(set(models))} models, so put {MODEL_SLOT} in --save_path, within quotes."
        )
    files: dict[NamedModel, tuple[list[Path], list[Path]]] = {model: ([], []) for model in models}
    for model, source, output in zip(models, sources, outputs, strict=True):
        files[model][0].append(source)
        files[model][1].append(output)
    return files


def _has_images(path: Path) -> bool:
    return any(isinstance(case, list) for cases in read_test_cases(path).values() for case in cases)


def split_by_target(options: Options, configs: Configs) -> list[tuple[Options, Configs]]:
    """Return, for each model, options that list only its own files, and configs that have an entry for it.

    If the save paths contain MODEL_SLOT, each model answers every file of test cases. Otherwise the models and the
    files are paired in order.
    """
    models = [model for name in options.model_name for model in find_models(name, configs.models)]
    # This raises an error if two different models would be saved under the same name.
    deduplicate_models(models, configs.models)
    targets = []
    for model, (sources, outputs) in _assign_files(models, options).items():
        takes_images = bool(model.source) and _has_images(sources[0])
        target_options = replace(
            options, model_name=(model.name,), test_cases_path=tuple(sources), save_path=tuple(outputs)
        )
        targets.append((target_options, configs.with_model(model, takes_images)))
    return targets


def _make_with_lora_capacity(
    entries: list[ModelEntry],
    make_target: Callable[[ModelEntry, str], Model],
    entry: ModelEntry,
    backend: str,
) -> Model:
    """Make the target for `entry`. If it runs on vLLM, configure the engine for the adapters of all `entries`.

    The targets share the engine, which must have room for the largest adapter from the start.
    """
    model = make_target(entry, backend)
    if isinstance(model, VllmModel):
        vllm_args = build_lora_args([other.model for other in entries]) | model.spec.vllm_args
        model.spec = model.spec.model_copy(update={"vllm_args": vllm_args})
    return model


def run(
    options: Options, configs: Configs, make_target: Callable[[ModelEntry, str], Model] = make_model
) -> Iterator[tuple[str, Outcome | UserError]]:
    """Run step 2 for each model, and yield its name with its outcome.

    If one of several models fails, its UserError is yielded in place of an outcome, and the others still run.
    Models that share weights run one after another, so that the weights are loaded only once.
    """
    targets = split_by_target(options, configs)
    groups: dict[str, list[tuple[Options, Configs]]] = {}
    for target_options, target_configs in targets:
        entry = target_options.find_target(target_configs)
        weights = make_weights_key(entry.model) if entry.has_weights else target_options.target
        groups.setdefault(weights, []).append((target_options, target_configs))
    for group in groups.values():
        factory = partial(
            _make_with_lora_capacity, list(starmap(Options.find_target, group)), make_target
        )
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
