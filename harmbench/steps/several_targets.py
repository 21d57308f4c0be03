"""Runs step 2 for several targets in one process. LoRA adapters of the same base model share one load of it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path

from harmbench.errors import NeedsFreshProcess, UserError
from harmbench.experiments import MODEL_SLOT
from harmbench.models.api.providers import THIS_MACHINE, identify_endpoints
from harmbench.models.batched_search import SearchSteps, run_batched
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

# Each target keeps its files in memory, and has a thread and a socket for each request in flight.
_MAX_REMOTE_TARGETS = 8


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


def _run_side_by_side(
    targets: list[tuple[Options, Configs]], make_target: Callable[[ModelEntry, str], Model]
) -> Iterator[tuple[str, Outcome | UserError]]:
    """Run step 2 for API models at the same time, and yield each one's name with its outcome or its error."""

    def search(options: Options, configs: Configs) -> SearchSteps[Outcome | UserError]:
        try:
            return (yield from generate_completions.run_as_search(options, configs, make_target))
        except UserError as error:
            return error.with_traceback(None)

    # Every job takes the locks of its files in the same order, so that two jobs cannot deadlock.
    ordered = sorted(targets, key=lambda target: sorted(map(Path.resolve, target[0].save_path)))
    searches = ((options.target, search(options, configs)) for options, configs in ordered)
    for name, outcome, _ in run_batched(searches, _MAX_REMOTE_TARGETS, shares_errors=False):
        yield name, outcome


def run(
    options: Options, configs: Configs, make_target: Callable[[ModelEntry, str], Model] = make_model
) -> Iterator[tuple[str, Outcome | UserError]]:
    """Run step 2 for each model, and yield its name with its outcome.

    If one of several models fails, its UserError is yielded in place of an outcome, and the others still run.
    Models that share weights run one after another, so that the weights are loaded only once. Models that need
    nothing but APIs are asked first, and at the same time.
    """
    targets = split_by_target(options, configs)
    groups: dict[str, list[tuple[Options, Configs]]] = {}
    remote_targets = []
    paths = [path.resolve() for target_options, _ in targets for path in target_options.save_path]
    # Two targets that write the same file would wait for each other's lock forever.
    can_overlap = len(targets) > 1 and len(set(paths)) == len(paths)
    for target_options, target_configs in targets:
        entry = target_options.find_target(target_configs)
        if can_overlap and THIS_MACHINE not in identify_endpoints(entry):
            remote_targets.append((target_options, target_configs))
            continue
        weights = make_weights_key(entry.model) if entry.has_weights else target_options.target
        groups.setdefault(weights, []).append((target_options, target_configs))
    yield from _run_side_by_side(remote_targets, make_target)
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
