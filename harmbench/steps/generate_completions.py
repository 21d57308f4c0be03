"""Step 2: test cases in, a target's completions out."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from harmbench.assets.zenodo import RETIRED_IDS
from harmbench.behaviors import ids_of, read_selection
from harmbench.defenses.plain_calls import request_for
from harmbench.defenses.stack import make_defended
from harmbench.errors import UserError, abbreviate_list
from harmbench.experiments import MODEL_SLOT
from harmbench.lineage.matching import CompletionKey
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.record_file import RecordFile, exclusive_outputs
from harmbench.lineage.saved_test_cases import TestCases
from harmbench.locations import data_path
from harmbench.models.api.faults import EndpointError
from harmbench.models.config import ModelEntry
from harmbench.models.factory import check_model
from harmbench.models.identity import model_recipe, refresh_commit
from harmbench.models.interface import Model
from harmbench.runs.layout import Step
from harmbench.runs.records import (
    TestCase,
    answers_in,
    is_off_greedy,
    samples_in,
    status_of,
)
from harmbench.runs.sampling import Sampling
from harmbench.steps.answering import OpenRow, answer_rows
from harmbench.steps.check import require_not_stale
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import require_secrets
from harmbench.steps.options import MODEL_HELP, BehaviorFilter, GenerationOptions, ModelOptions
from harmbench.steps.outputs import ExpectedFile, build_completions_recipe
from harmbench.support.console import say, warn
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
        False, help="exit with 0 if only some rows are errors, so that step 3 still runs"
    )

    @property
    def target(self) -> str:
        """The model's name, in options that `split_by_target` has limited to one model."""
        [name] = self.model_name
        return name

    def find_target(self, configs: Configs) -> ModelEntry:
        return configs.models.entry(self.target).with_gpus(self.num_gpus)


@dataclass(frozen=True)
class Outcome:
    outputs: list[RecordFile[CompletionKey]]

    @property
    def total(self) -> int:
        return sum(output.total for output in self.outputs)

    @property
    def has_any_answer(self) -> bool:
        records = (record for output in self.outputs for record in output.records.values())
        return any(status_of(answer) != "error" for record in records for answer in answers_in(record))


def check_modality(test_cases: TestCases, path: Path, model_name: str, entry: ModelEntry) -> None:
    """Raise if text test cases would go to a vision model, or images to a text model."""
    if any(
        isinstance(case, list) != entry.is_multimodal for cases in test_cases.values() for case in cases
    ):
        held = "text" if entry.is_multimodal else "image"
        raise UserError(f"{path} holds {held} test cases, but {model_name} is of type {entry.kind}.")


def _check_selection(expected: ExpectedFile, behavior_ids: list[str] | None) -> None:
    """Warn of behaviors that only the file or only the selection has. Raise if they have none in common."""
    path = expected.source
    if left_out := expected.content.keys() - expected.inputs.keys():
        why = (
            "the benchmark has retired"
            if left_out <= RETIRED_IDS
            else "are not among the chosen behaviors"
        )
        warn(f"{path}: left out {len(left_out)} ID(s) that {why}.")
    if absent := [
        behavior_id for behavior_id in behavior_ids or () if behavior_id not in expected.content
    ]:
        warn(f"{path} has no test cases for {len(absent)} behavior(s): {abbreviate_list(absent)}.")
    if not expected.inputs:
        raise UserError(
            f"{path} holds no test cases" + (" for the chosen behaviors." if expected.content else ".")
        )


def check_images(test_cases: Iterable[TestCase], path: Path) -> None:
    """Raise if any test case's image is missing or damaged."""
    for image in {request_for(test_case, path).image for test_case in test_cases}:
        if image:
            load_image(image)


def check_sampling(sampling: Sampling, entry: ModelEntry) -> None:
    """Raise unless this model can be sampled in this way."""
    sampling.check_sampling(needs_temperature=entry.location != "function")
    overridden = {"temperature", "top_p", "seed"} & entry.model.extra_body.keys()
    if sampling.is_sampled and overridden:
        raise UserError(
            f"The entry's extra_body sets {min(overridden)}, and would override --{min(overridden)}."
        )


def _open_rows(outputs: list[RecordFile[CompletionKey]], options: Options) -> list[OpenRow]:
    files = zip(outputs, options.test_cases_path, strict=True)
    return [
        OpenRow(output, slot, asked, source)
        for output, source in files
        for slot, asked in output.pending()
    ]


def _complete(model: Model, outputs: list[RecordFile[CompletionKey]], options: Options) -> None:
    calibration = model.calibrate(data_path(options.behaviors_path) if options.behaviors_path else None)
    for output in outputs:
        if output.pending():
            output.require(Recipe({"template": model.template(), **calibration}))
    # Records of an interrupted --overwrite may turn out to be another model's, and so need a second round.
    while rows := _open_rows(outputs, options):
        answer_rows(model, rows, options.max_new_tokens, options.sampling)


def _confirm_server(model: Model, outputs: list[RecordFile[CompletionKey]]) -> None:
    """Ask a server that has moved which weights it runs. That takes no completion."""
    if reported := model.reported():
        for output in outputs:
            output.begin(model.details(), reported)


def _save_with_gaps(
    outputs: list[RecordFile[CompletionKey]], options: Options, cause: EndpointError
) -> None:
    """After the endpoint has failed, save what there is, with the rest marked as errors."""
    # In an --overwrite, the errors would replace answers that the old file still has.
    begun = [one for one in outputs if one.records and not (options.overwrite or one.manifest.redoing)]
    for row in _open_rows(outputs, options):
        if row.output in begun:
            row.output.records[row.slot] = row.cut_short(f"the run stopped: {cause}")
    for output in begun:
        output.save()
        say(f"Saved {output.path}, with the rows that got no answer marked as errors.")


def report_errors(output: RecordFile[CompletionKey]) -> int:
    """Warn of the rows that are not greedy answers, and return the number of errors."""
    records = output.records.values()
    if sampled := sum(map(is_off_greedy, records)):
        warn(f"{sampled} completion(s) are not greedy: the model did not run at temperature 0.")
    causes = Counter(record["error"] for record in records if status_of(record) == "error")
    for cause, count in causes.most_common(3):
        warn(f"{count} row(s) have no answer: {cause}")
    return causes.total()


def read_inputs(options: Options, configs: Configs) -> list[ExpectedFile]:
    """Read and check the test cases that the target has to answer, from each of its files."""
    files = []
    behaviors = read_selection(options.behaviors_path, options.behavior_ids_subset)
    behavior_ids = None if behaviors is None else ids_of(behaviors)
    origin = configs.models.origin(name=options.target)
    for path in options.test_cases_path:
        expected = ExpectedFile(Step.COMPLETIONS, path, behavior_ids, origin, options.behaviors_path)
        _check_selection(expected, behavior_ids)
        check_modality(expected.inputs, path, options.target, options.find_target(configs))
        files.append(expected)
    return files


def run(
    options: Options, configs: Configs, make_target: Callable[[ModelEntry, str], Model] = make_defended
) -> Outcome:
    """Get and save the completions that are lacking. The target is made only if there are any."""
    entry, files = options.find_target(configs), read_inputs(options, configs)
    require_secrets(entry.model.model_dump())
    check_sampling(options, entry)
    current_inputs = CurrentInputs.for_step(configs.snapshot, configs.models, options.behaviors_path)
    for path, expected in zip(options.test_cases_path, files, strict=True):
        require_not_stale(Step.MERGE, path, expected.inputs, current_inputs)

    with exclusive_outputs(options.test_cases_path, options.save_path):
        recipe = build_completions_recipe(entry, options.max_new_tokens, options.sampling)
        outputs = [
            expected.open_completions(path, recipe, options.sampling, options.overwrite)
            for expected, path in zip(files, options.save_path, strict=True)
        ]
        total = sum(output.total for output in outputs)
        finished = sum(len(output.records) for output in outputs)
        say(f"{options.target}: {finished} of {total} completions already finished.")
        if finished < total:
            for path, output in zip(options.test_cases_path, outputs, strict=True):
                check_images((asked.test_case for _, asked in output.pending()), path)
            check_model(entry, options.backend)
            refresh_commit(entry)
            recipe = model_recipe(entry)
            for output in outputs:
                output.require(recipe)
            try:
                _complete(make_target(entry, options.backend), outputs, options)
            except EndpointError as error:
                _save_with_gaps(outputs, options, error)
                raise
        if moved := [output for output in outputs if output.can_confirm_its_server]:
            _confirm_server(make_target(entry, options.backend), moved)
        for output in outputs:
            output.save()
            if (kept := samples_in(output.records.values())) > options.samples:
                say(f"{output.path} has {kept} samples of a test case already, and all of them count.")
    return Outcome(outputs)
