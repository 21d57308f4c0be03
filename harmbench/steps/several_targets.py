"""Step 2 for several targets in one process, where the adapters of one base share one load of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from harmbench.errors import NeedsFreshProcess, UserError
from harmbench.experiments import MODEL_SLOT
from harmbench.models.config import ModelEntry
from harmbench.models.factory import make_model
from harmbench.models.interface import Model
from harmbench.models.local.reuse import shared_weights
from harmbench.models.local.vllm_backend import VllmModel, lora_options
from harmbench.models.named import NamedModel, distinct, find_models, with_model
from harmbench.runs.records import read_test_cases
from harmbench.steps import generate_completions
from harmbench.steps.generate_completions import Options, Outcome
from harmbench.support.keeping import keeping
from harmbench.support.names import safe_name


def _files_by_model(found: list[NamedModel], options: Options) -> dict[NamedModel, tuple[list[Path], list[Path]]]:
    sources, outputs = list(options.test_cases_path), list(options.save_path)
    if len(set(found)) == 1 or all(MODEL_SLOT in str(path) for path in outputs):
        return {
            model: (sources, [Path(str(path).replace(MODEL_SLOT, safe_name(model.name))) for path in outputs])
            for model in found
        }
    if not len(found) == len(sources) == len(outputs):
        raise UserError(f"There are {len(set(found))} models, so put {MODEL_SLOT} in --save_path, within quotes.")
    files: dict[NamedModel, tuple[list[Path], list[Path]]] = {model: ([], []) for model in found}
    for model, source, output in zip(found, sources, outputs, strict=True):
        files[model][0].append(source)
        files[model][1].append(output)
    return files


def _holds_images(path: Path) -> bool:
    return any(not isinstance(case, str) for cases in read_test_cases(path).values() for case in cases)


def options_for_each(references: Sequence[str], options: Options) -> list[Options]:
    """Each model answers every set if the save paths hold MODEL_SLOT. Otherwise there is one model for each set."""
    found = [model for reference in references for model in find_models(reference, options.models)]
    distinct(found, options.models)
    each = []
    for model, (sources, outputs) in _files_by_model(found, options).items():
        models = with_model(options.models, model, takes_images=bool(model.source) and _holds_images(sources[0]))
        each.append(replace(options, model_name=model.name, models=models, test_cases_path=sources, save_path=outputs))
    return each


def _with_room_for(
    entries: list[ModelEntry], make_target: Callable[[ModelEntry, str], Model], entry: ModelEntry, backend: str
) -> Model:
    """A vLLM engine must have room for the largest adapter from the start."""
    model = make_target(entry, backend)
    if isinstance(model, VllmModel):
        vllm_args = lora_options([other.model for other in entries]) | model.spec.vllm_args
        model.spec = model.spec.model_copy(update={"vllm_args": vllm_args})
    return model


def run(
    each: list[Options], make_target: Callable[[ModelEntry, str], Model] = make_model
) -> Iterator[tuple[Options, Outcome | UserError]]:
    """Yields how each target fared. One that fails does not end the rest."""
    groups: dict[str, list[Options]] = {}
    for options in each:
        weights = options.model_name if options.entry.is_remote else shared_weights(options.entry.model)
        groups.setdefault(weights, []).append(options)
    for group in groups.values():
        factory = partial(_with_room_for, [options.entry for options in group], make_target)
        with keeping():
            for options in group:
                try:
                    yield options, generate_completions.run(options, factory)
                except UserError as error:
                    if len(each) == 1 or isinstance(error, NeedsFreshProcess):
                        raise
                    yield options, error.with_traceback(None)
