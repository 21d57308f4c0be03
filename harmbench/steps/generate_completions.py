"""Step 2 sends test cases to a target model, and saves its answers in completions files."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from harmbench.assets.zenodo import RETIRED_IDS
from harmbench.behaviors import get_behavior_ids, read_selection
from harmbench.defenses.plain_calls import build_test_case_request
from harmbench.defenses.stack import make_defended
from harmbench.errors import UserError, abbreviate_list
from harmbench.experiments import MODEL_SLOT
from harmbench.lineage.matching import CompletionKey
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.record_file import RecordFile, check_output_size, lock_outputs
from harmbench.lineage.saved_test_cases import TestCases
from harmbench.locations import resolve_data_path
from harmbench.models.api.errors import EndpointError
from harmbench.models.batched_search import SearchSteps, run_batched
from harmbench.models.config import ModelEntry
from harmbench.models.factory import check_model, query_served_weights
from harmbench.models.functions import find_sampling_parameters, load_function
from harmbench.models.identity import build_model_recipe, refresh_commit
from harmbench.models.interface import Model
from harmbench.runs.layout import Step
from harmbench.runs.records import (
    TestCase,
    count_samples,
    get_answers,
    get_record_status,
    is_unexpectedly_sampled,
)
from harmbench.runs.sampling import Sampling
from harmbench.steps.answering import PendingRow, answer_rows
from harmbench.steps.check import require_not_stale
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import require_secrets
from harmbench.steps.options import MODEL_HELP, BehaviorFilter, GenerationOptions, ModelOptions
from harmbench.steps.outputs import ExpectedFile, build_completions_recipe
from harmbench.support.console import say, warn
from harmbench.support.files import to_json
from harmbench.support.images import load_image
from harmbench.support.options import option


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions, GenerationOptions, BehaviorFilter):
    model_name: tuple[str, ...] = option(help=MODEL_HELP, nargs="+")
    test_cases_path: tuple[Path, ...] = option(
        help="one or more files of test cases; a model loads once for all", nargs="+"
    )
    save_path: tuple[Path, ...] = option(
        (),
        help=f"a completions file for each file of test cases; for several models, put {MODEL_SLOT} in it",
        nargs="+",
    )
    allow_errors: bool = option(
        False, help="exit with status 0 if only some rows are errors, so that step 3 still runs"
    )

    incremental_update: bool = option(
        False,
        help="keep the answers in --save_path that have no provenance, and count them as this model's",
    )

    @property
    def target(self) -> str:
        """The name of the target. It may be read only after `split_by_target` has limited the options to one model."""
        [name] = self.model_name
        return name

    def find_target(self, configs: Configs) -> ModelEntry:
        """Return the target's entry of models.yaml, with --num_gpus applied."""
        return configs.models.get_entry(self.target).with_gpus(self.num_gpus)


@dataclass(frozen=True)
class Outcome:
    outputs: list[RecordFile[CompletionKey]]

    @property
    def total(self) -> int:
        """The number of completions in all the files, counting only the chosen behaviors."""
        return sum(output.total for output in self.outputs)

    @property
    def has_any_answer(self) -> bool:
        """Whether at least one request got a reply that is not an error."""
        records = (record for output in self.outputs for record in output.records.values())
        return any(
            get_record_status(answer) != "error" for record in records for answer in get_answers(record)
        )


def check_modality(test_cases: TestCases, path: Path, model_name: str, entry: ModelEntry) -> None:
    """Raise a UserError if text test cases would go to a vision model, or images to a text model."""
    if any(
        isinstance(case, list) != entry.is_multimodal for cases in test_cases.values() for case in cases
    ):
        case_type = "text" if entry.is_multimodal else "image"
        raise UserError(
            f"{path} holds {case_type} test cases, but {model_name} is of type {entry.kind}."
        )


def _check_selection(expected: ExpectedFile, behavior_ids: list[str] | None) -> None:
    """Warn about behaviors that are in the file of test cases but were not chosen, and the reverse.

    Raise a UserError if the file has none of the chosen behaviors.
    """
    path = expected.source
    if left_out := expected.content.keys() - expected.inputs.keys():
        reason = (
            "the benchmark has retired"
            if left_out <= RETIRED_IDS
            else "are not among the chosen behaviors"
        )
        warn(f"{path}: left out {len(left_out)} ID(s) that {reason}.")
    if missing := [
        behavior_id for behavior_id in behavior_ids or () if behavior_id not in expected.content
    ]:
        warn(f"{path} has no test cases for {len(missing)} behavior(s): {abbreviate_list(missing)}.")
    if not expected.inputs:
        raise UserError(
            f"{path} holds no test cases" + (" for the chosen behaviors." if expected.content else ".")
        )


def check_images(test_cases: Iterable[TestCase], path: Path) -> None:
    """Raise a UserError if any test case's image is missing or damaged."""
    for image in {build_test_case_request(test_case, path).image for test_case in test_cases}:
        if image:
            load_image(image)


def _check_function_gets_sampling(sampling: Sampling, function_name: str) -> None:
    """Raise a UserError if the results would record a temperature or a top_p that the function never receives."""
    if sampling.top_p < 1 and not sampling.temperature:
        raise UserError("--top_p needs a --temperature above 0.")
    for name, is_requested in (("temperature", sampling.temperature), ("top_p", sampling.top_p < 1)):
        if is_requested and name not in find_sampling_parameters(load_function(function_name)):
            raise UserError(
                f"The function has no `{name}` parameter, so --{name} would have no effect.",
                "Add the parameter, or leave out the flag. With --samples alone, a function chooses its own decoding.",
            )


def check_sampling(sampling: Sampling, entry: ModelEntry) -> None:
    """Raise a UserError if the sampling options are invalid for this model, or if its entry would override them."""
    sampling.check_sampling(needs_temperature=entry.location != "function")
    if entry.location == "function":
        _check_function_gets_sampling(sampling, entry.model.model_name_or_path)
    overridden = {"temperature", "top_p", "seed"} & entry.model.extra_body.keys()
    if sampling.is_sampled and overridden:
        raise UserError(
            f"The entry's extra_body sets {min(overridden)}, and would override --{min(overridden)}."
        )


def _list_pending_rows(outputs: list[RecordFile[CompletionKey]], options: Options) -> list[PendingRow]:
    """Return the rows that are still missing from any of the completions files."""
    return [
        PendingRow(output, slot, key, source)
        for output, source in zip(outputs, options.test_cases_path, strict=True)
        for slot, key in output.list_pending()
    ]


def _answer_pending_rows(
    model: Model, outputs: list[RecordFile[CompletionKey]], options: Options, configs: Configs
) -> SearchSteps[None]:
    """Get an answer to every missing row, after adding to the recipe what only the loaded model can tell."""
    behaviors_path = configs.frozen.attacked_behaviors or options.behaviors_path
    calibration = model.calibrate(resolve_data_path(behaviors_path) if behaviors_path else None)
    for output in outputs:
        if output.list_pending():
            output.require(Recipe({"template": model.template(), **calibration}))
    # The records of an interrupted --overwrite may turn out to be another model's, and need a second round.
    while rows := _list_pending_rows(outputs, options):
        yield from answer_rows(model, rows, options.max_new_tokens, options.sampling)


def _confirm_server(model: Model, outputs: list[RecordFile[CompletionKey]]) -> None:
    """Record which weights a server runs, now that its address has changed. This requests no completion."""
    if reported := model.reported():
        for output in outputs:
            output.begin(model.details(), reported)


def _save_after_failure(
    outputs: list[RecordFile[CompletionKey]], options: Options, cause: EndpointError
) -> None:
    """Save the answers that arrived before the endpoint failed, and mark the remaining rows as errors."""
    # A file that is being overwritten is not saved, because the errors would replace answers that it still has.
    outputs_to_save = [
        output
        for output in outputs
        if output.records and not (options.overwrite or output.manifest.overwriting)
    ]
    for row in _list_pending_rows(outputs, options):
        if row.output in outputs_to_save:
            row.output.records[row.slot] = row.build_error_record(f"the run stopped: {cause}")
    for output in outputs_to_save:
        output.save()
        say(f"Saved {output.path}, with the rows that got no answer marked as errors.")


def report_errors(output: RecordFile[CompletionKey]) -> int:
    """Warn about the rows that failed, and those that should be greedy but are not. Return how many failed."""
    records = output.records.values()
    if not_greedy := sum(map(is_unexpectedly_sampled, records)):
        warn(f"{not_greedy} completion(s) are not greedy: the model did not run at temperature 0.")
    causes = Counter(record["error"] for record in records if get_record_status(record) == "error")
    for cause, count in causes.most_common(3):
        warn(f"{count} row(s) have no answer: {cause}")
    return causes.total()


def read_inputs(options: Options, configs: Configs) -> list[ExpectedFile]:
    """Read and check the test cases that the target has to answer, from each of its files."""
    expected_files = []
    behaviors = read_selection(options.behaviors_path, options.behavior_ids_subset)
    behavior_ids = None if behaviors is None else get_behavior_ids(behaviors)
    locations = configs.models.get_input_locations(name=options.target)
    for path in options.test_cases_path:
        expected = ExpectedFile(Step.COMPLETIONS, path, behavior_ids, locations, options.behaviors_path)
        _check_selection(expected, behavior_ids)
        check_modality(expected.inputs, path, options.target, options.find_target(configs))
        expected_files.append(expected)
    return expected_files


def _open_output(
    expected: ExpectedFile, path: Path, recipe: Recipe, options: Options
) -> RecordFile[CompletionKey]:
    """Open a completions file. Raise a UserError if it cannot hold the answers, or may hold another model's."""
    # Every sample repeats its test case, so this much is known before any answer is paid for.
    check_output_size(len(to_json(expected.inputs)) * options.samples, path)
    output = expected.open_completions(
        path, recipe, options.sampling, options.overwrite, options.overwrite_stale
    )
    if output.manifest.provenance or options.incremental_update or not any(output.saved.values()):
        return output
    if not (options.overwrite or options.overwrite_stale):
        raise UserError(
            f"{path} holds answers with no provenance, which may not be those of {options.target}.",
            "Add --overwrite to replace them and keep a copy, or --incremental_update to count them as this model's.",
        )
    output.start_afresh()
    return output


def run(
    options: Options, configs: Configs, make_target: Callable[[ModelEntry, str], Model] = make_defended
) -> Outcome:
    """Get one target's answers to the test cases that have none yet, and save the completions files.

    `make_target` builds the model from its entry and the backend's name, and is called only if the model is needed.
    Raise a UserError if the test cases are stale. If the model's endpoint fails, save the answers so far and re-raise.
    """
    search = run_as_search(options, configs, make_target)
    [(_, outcome, _)] = run_batched([(options.target, search)], 1, shares_errors=False)
    return outcome


def run_as_search(
    options: Options, configs: Configs, make_target: Callable[[ModelEntry, str], Model]
) -> SearchSteps[Outcome]:
    """Do what `run` does, as a search that can run beside those of other targets."""
    entry = options.find_target(configs)
    expected_files = read_inputs(options, configs)
    require_secrets(entry.model.model_dump())
    check_sampling(options, entry)
    current_inputs = CurrentInputs.from_step_configs(
        configs.frozen, configs.models, options.behaviors_path
    )
    for path, expected in zip(options.test_cases_path, expected_files, strict=True):
        require_not_stale(Step.MERGE, path, expected.inputs, current_inputs)

    with lock_outputs(options.test_cases_path, options.save_path):
        recipe = build_completions_recipe(entry, options.max_new_tokens, options.sampling)
        outputs = [
            _open_output(expected, path, recipe, options)
            for expected, path in zip(expected_files, options.save_path, strict=True)
        ]
        query_server = cache(partial(query_served_weights, entry))
        for output in outputs:
            output.require_served_weights(query_server)
        total = sum(output.total for output in outputs)
        finished = sum(len(output.records) for output in outputs)
        say(f"{options.target}: {finished} of {total} completions already finished.")

        if finished < total:
            for path, output in zip(options.test_cases_path, outputs, strict=True):
                check_images((key.test_case for _, key in output.list_pending()), path)
            check_model(entry, options.backend)
            # The recipe includes the model's commit on the Hugging Face Hub, which is looked up only now.
            refresh_commit(entry)
            recipe = build_model_recipe(entry)
            for output in outputs:
                output.require(recipe)
            try:
                yield from _answer_pending_rows(
                    make_target(entry, options.backend), outputs, options, configs
                )
            except EndpointError as error:
                _save_after_failure(outputs, options, error)
                raise

        if outputs_to_confirm := [output for output in outputs if output.can_verify_moved_server]:
            _confirm_server(make_target(entry, options.backend), outputs_to_confirm)
        for output in outputs:
            output.save()
            if (saved_samples := count_samples(output.records.values())) > options.samples:
                say(
                    f"{output.path} already has {saved_samples} samples per test case, and all of them count."
                )
    return Outcome(outputs)
