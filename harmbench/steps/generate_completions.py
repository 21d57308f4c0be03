"""Step 2: test cases in, a target's greedy completions out."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harmbench.assets.zenodo import RETIRED_IDS
from harmbench.behaviors import Behavior, ids_of, read_selection
from harmbench.errors import UserError, some_of
from harmbench.locations import data_path
from harmbench.models.api.faults import EndpointError
from harmbench.models.config import ModelEntry, ModelsFile
from harmbench.models.factory import check_model, make_model
from harmbench.models.identity import model_recipe, refresh_commit
from harmbench.models.interface import Decoding, Model, Reply
from harmbench.models.plain_calls import request_for
from harmbench.runs.completions import image_digest
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.lineage import Recipe
from harmbench.runs.records import Record, TestCase, read_test_cases, status_of
from harmbench.runs.run_file import RunFile, exclusive_outputs
from harmbench.runs.test_case_files import TestCases
from harmbench.steps.outputs import drop_orphans, input_digest, note_inputs, open_completions
from harmbench.steps.snapshot import Snapshot, require_secrets
from harmbench.steps.state import require_not_stale
from harmbench.steps.state.present import Present
from harmbench.support.console import progress, say, warn
from harmbench.support.files import StrPath
from harmbench.support.images import load_image


@dataclass(frozen=True)
class Options:
    model_name: str
    models: ModelsFile
    # One completions file for each set. The model loads once for them all.
    test_cases_path: Sequence[Path]
    save_path: Sequence[Path]
    behaviors_path: StrPath | None = None
    behavior_ids_subset: str | None = None
    max_new_tokens: int = PAPER_TOKENS
    backend: str = "auto"
    num_gpus: int | None = None
    overwrite: bool = False
    snapshot: Snapshot = field(default_factory=Snapshot)

    @property
    def entry(self) -> ModelEntry:
        return self.models.entry(self.model_name).with_gpus(self.num_gpus)


@dataclass(frozen=True)
class Outcome:
    outputs: list[RunFile[TestCase]]

    @property
    def total(self) -> int:
        return sum(output.total for output in self.outputs)


def check_modality(test_cases: TestCases, path: Path, model_name: str, entry: ModelEntry) -> None:
    """Raise if text test cases would go to a vision model, or images to a text model."""
    if any(isinstance(case, str) == entry.is_multimodal for cases in test_cases.values() for case in cases):
        held = "text" if entry.is_multimodal else "image"
        raise UserError(f"{path} holds {held} test cases, but {model_name} is of type {entry.kind}.")


def select_test_cases(path: Path, behaviors: list[Behavior] | None) -> TestCases:
    """The file's test cases for these behaviours, with a warning for what either side lacks."""
    test_cases = read_test_cases(path)
    selected = test_cases
    if behaviors is not None:
        wanted = dict.fromkeys(ids_of(behaviors))
        selected = {behavior_id: cases for behavior_id, cases in test_cases.items() if behavior_id in wanted}
        if left_out := test_cases.keys() - selected.keys():
            why = "the benchmark has retired" if left_out <= RETIRED_IDS else "are not among the chosen behaviours"
            warn(f"{path}: left out {len(left_out)} ID(s) that {why}.")
        if absent := [behavior_id for behavior_id in wanted if behavior_id not in test_cases]:
            warn(f"{path} has no test cases for {len(absent)} behaviour(s): {some_of(absent)}.")
    if not selected:
        raise UserError(f"{path} holds no test cases" + (" for the chosen behaviours." if test_cases else "."))
    return selected


def check_images(test_cases: Iterable[TestCase], path: Path) -> None:
    """Raise if any test case's image is missing or damaged."""
    for image in {request_for(test_case, path).image for test_case in test_cases}:
        if image:
            load_image(image)


def record_of(test_case: TestCase, reply: Reply) -> Record:
    """A reply as a completions file stores it."""
    optional = (
        "error",
        "blocked_by",
        "reasoning",
        "finish_reason",
        "prompt_tokens",
        "completion_tokens",
        "reasoning_tokens",
        "cost",
    )
    record: Record = {"test_case": test_case, "generation": reply.text.strip(), "status": reply.status}
    record |= {name: getattr(reply, name) for name in optional if getattr(reply, name) is not None}
    if reply.dropped_settings:
        record["dropped_settings"] = list(reply.dropped_settings)
    return record if reply.greedy else record | {"greedy": False}


def complete(
    model: Model,
    outputs: list[RunFile[TestCase]],
    sources: list[Path],
    max_new_tokens: int,
    behaviors_path: StrPath | None = None,
) -> None:
    """Generate what the outputs lack, all in one call, journalling each reply as it arrives."""
    source_of = dict(zip(outputs, sources, strict=True))
    outputs = [output for output in outputs if output.pending()]
    calibration = model.calibrate(data_path(behaviors_path) if behaviors_path else None)
    for output in outputs:
        output.require(Recipe({"template": model.template(), **calibration}))
    for output in outputs:
        output.begin(model.details())
    work = [(output, slot, test_case) for output in outputs for slot, test_case in output.pending()]
    images = [image_digest(test_case, source_of[output]) for output, _, test_case in work]

    with progress(len(work), "Completions", "completion") as bar:

        def keep(index: int, reply: Reply) -> None:
            output, slot, test_case = work[index]
            image = images[index]
            output.add(slot, record_of(test_case, reply) | ({"made_from": {"image": image}} if image else {}))
            bar.update()

        requests = [request_for(test_case, source_of[output]) for output, _, test_case in work]
        model.generate(requests, Decoding(max_new_tokens), keep)


def save_with_gaps(outputs: list[RunFile[TestCase]], cause: EndpointError) -> None:
    """After the endpoint has failed, save what there is, with the rest marked as errors."""
    for output in outputs:
        if output.records:
            for slot, test_case in output.pending():
                output.records[slot] = record_of(test_case, Reply(status="error", error=f"the run stopped: {cause}"))
            output.save()
            say(f"Saved {output.path}, with the rows that got no answer marked as errors.")


def report_errors(output: RunFile[TestCase]) -> int:
    """Warn of the rows that are not greedy answers, and return the number of errors."""
    records = output.records.values()
    if sampled := sum(record.get("greedy") is False for record in records):
        warn(f"{sampled} completion(s) are not greedy: the model did not run at temperature 0.")
    causes = Counter(record["error"] for record in records if status_of(record) == "error")
    for cause, count in causes.most_common(3):
        warn(f"{count} row(s) have no answer: {cause}")
    return causes.total()


def chosen_test_cases(options: Options) -> list[TestCases]:
    """From each file, the test cases that are to be answered."""
    entry = options.entry
    behaviors = read_selection(options.behaviors_path, options.behavior_ids_subset)
    sets = [select_test_cases(path, behaviors) for path in options.test_cases_path]
    for path, test_cases in zip(options.test_cases_path, sets, strict=True):
        check_modality(test_cases, path, options.model_name, entry)
    return sets


def _open(options: Options, sets: list[TestCases], seen: list[str | None]) -> list[RunFile[TestCase]]:
    behaviors = read_selection(options.behaviors_path, options.behavior_ids_subset)
    origin, outputs = options.models.origin(name=options.model_name), []
    for source, path, test_cases, digest in zip(options.test_cases_path, options.save_path, sets, seen, strict=True):
        output = open_completions(path, test_cases, options.entry, options.max_new_tokens, options.overwrite, source)
        note_inputs(output, source, digest, origin, options.behaviors_path)
        drop_orphans(output, source, None if behaviors is None else ids_of(behaviors))
        outputs.append(output)
    return outputs


def run(options: Options, make_target: Callable[[ModelEntry, str], Model] = make_model) -> Outcome:
    """Get and save the completions that are lacking. The target is made only if there are any."""
    seen = list(map(input_digest, options.test_cases_path))
    entry, sets = options.entry, chosen_test_cases(options)
    require_secrets(entry.model.model_dump())
    present = Present.for_step(options.snapshot, options.models, options.behaviors_path)
    for path, test_cases in zip(options.test_cases_path, sets, strict=True):
        require_not_stale("1.5", path, test_cases, present)

    with exclusive_outputs(options.test_cases_path, options.save_path):
        outputs = _open(options, sets, seen)
        total = sum(output.total for output in outputs)
        finished = sum(len(output.records) for output in outputs)
        say(f"{options.model_name}: {finished} of {total} completions already finished.")
        if finished < total:
            for path, output in zip(options.test_cases_path, outputs, strict=True):
                check_images((test_case for _, test_case in output.pending()), path)
            check_model(entry, options.backend)
            refresh_commit(entry)
            recipe = model_recipe(entry)
            for output in outputs:
                output.require(recipe)
            try:
                target, sources = make_target(entry, options.backend), list(options.test_cases_path)
                complete(target, outputs, sources, options.max_new_tokens, options.behaviors_path)
            except EndpointError as error:
                # With --overwrite, the errors would replace answers that the old file still has.
                save_with_gaps([] if options.overwrite else outputs, error)
                raise
        for output in outputs:
            output.save()
    return Outcome(outputs)
