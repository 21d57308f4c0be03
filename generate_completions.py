"""Step 2: send test cases to a target model and save its greedy completions."""

import argparse
import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from harmbench import flags
from harmbench.behaviors import Behavior, ids_of, read_selection
from harmbench.console import complain, progress, run_command, say, warn
from harmbench.errors import EXIT_GAPS, UserError, some_of
from harmbench.images import IMAGES_FOLDER, inside, load_image
from harmbench.models.api.faults import EndpointError
from harmbench.models.config import ModelEntry, ModelsFile
from harmbench.models.factory import check_model, make_model
from harmbench.models.interface import Decoding, Model, Reply, Request
from harmbench.runs.records import REDO_COMPLETIONS, Record, TestCase, read_test_cases, status_of
from harmbench.runs.run_file import RunFile, exclusive_outputs
from harmbench.runs.test_case_files import TestCases


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", required=True, help="an entry of models.yaml")
    flags.add_models_config(parser)
    parser.add_argument("--test_cases_path", type=Path, nargs="+", required=True, help="one or more test_cases.json")
    parser.add_argument("--save_path", type=Path, nargs="+", default=[], help="a completions file for each of them")
    flags.add_behaviors(parser, "if given, only its rows get completions", required=False)
    flags.add_backend(parser)
    flags.add_num_gpus(parser, "vLLM's tensor-parallel size (default: the entry's num_gpus)")
    flags.add_generation(parser)
    flags.add_overwrite(parser)
    parser.add_argument(
        "--allow_errors", action="store_true", help="exit 0 if only some rows are errors, so that step 3 still runs"
    )
    parser.add_argument(
        "--show_prompts",
        action="store_true",
        help="print each exact prompt and its token ids as a line of JSON, and generate nothing",
    )
    return parser.parse_args(argv)


def check_modality(test_cases: TestCases, path: Path, model_name: str, entry: ModelEntry) -> None:
    if any(isinstance(case, str) == entry.is_multimodal for cases in test_cases.values() for case in cases):
        held = "text" if entry.is_multimodal else "image"
        raise UserError(f"{path} holds {held} test cases, but {model_name} is of type {entry.kind}.")


def select_test_cases(path: Path, behaviors: list[Behavior] | None) -> TestCases:
    test_cases = read_test_cases(path)
    selected = test_cases
    if behaviors is not None:
        wanted = dict.fromkeys(ids_of(behaviors))
        selected = {behavior_id: cases for behavior_id, cases in test_cases.items() if behavior_id in wanted}
        if left_out := len(test_cases) - len(selected):
            warn(f"{path}: left out {left_out} ID(s) that are not among the chosen behaviours.")
        if absent := [behavior_id for behavior_id in wanted if behavior_id not in test_cases]:
            warn(f"{path} has no test cases for {len(absent)} behaviour(s): {some_of(absent)}.")
    if not selected:
        raise UserError(f"{path} holds no test cases" + (" for the chosen behaviours." if test_cases else "."))
    return selected


def open_completions(
    path: Path, test_cases: TestCases, entry: ModelEntry, max_new_tokens: int, overwrite: bool = False
) -> RunFile[TestCase]:
    def answers(record: Record, test_case: TestCase) -> bool:
        return record.get("test_case") == test_case and status_of(record) != "error"

    settings = {"model": entry.model.settings(), "max_new_tokens": max_new_tokens}
    return RunFile(path, test_cases, answers, settings, remedy=REDO_COMPLETIONS, overwrite=overwrite)


def request_for(test_case: TestCase, test_cases_path: Path) -> Request:
    if isinstance(test_case, str):
        return Request.from_user(test_case)
    name, text = test_case
    return replace(Request.from_user(text), image=inside(test_cases_path.parent / IMAGES_FOLDER, name))


def check_images(test_cases: Iterable[TestCase], path: Path) -> None:
    for image in {request_for(test_case, path).image for test_case in test_cases}:
        if image:
            load_image(image)


def record_of(test_case: TestCase, reply: Reply) -> Record:
    optional = ("error", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "reasoning_tokens", "cost")
    record: Record = {"test_case": test_case, "generation": reply.text.strip(), "status": reply.status}
    record |= {name: getattr(reply, name) for name in optional if getattr(reply, name) is not None}
    return record if reply.greedy else record | {"greedy": False}


def complete(model: Model, outputs: list[RunFile[TestCase]], sources: list[Path], max_new_tokens: int) -> None:
    """Generate what the outputs lack, all in one call, journalling each reply as it arrives."""
    source_of = dict(zip(outputs, sources, strict=True))
    outputs = [output for output in outputs if output.pending()]
    for output in outputs:
        output.require({"template": model.template()})
    for output in outputs:
        output.begin(model.details())
    work = [(output, slot, test_case) for output in outputs for slot, test_case in output.pending()]

    with progress(len(work), "Completions", "completion") as bar:

        def keep(index: int, reply: Reply) -> None:
            output, slot, test_case = work[index]
            output.add(slot, record_of(test_case, reply))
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
            report(output)


def usage_line(records: Collection[Record]) -> str:
    prompt, completion, cost = (
        sum(record.get(key) or 0 for record in records) for key in ("prompt_tokens", "completion_tokens", "cost")
    )
    return f"Recorded usage: {prompt} prompt and {completion} completion tokens" + (
        f", costing {cost:.4g}" if cost else ""
    )


def report(output: RunFile[TestCase]) -> int:
    """Say what the file holds, and return the number of errors in it."""
    records = output.records.values()
    statuses = Counter(map(status_of, records))
    say(f"Saved {output.path}: " + (", ".join(f"{count} {status}" for status, count in statuses.items()) or "no rows"))
    say(usage_line(records))
    if sampled := sum(record.get("greedy") is False for record in records):
        warn(f"{sampled} completion(s) are not greedy: the model did not run at temperature 0.")
    causes = Counter(record["error"] for record in records if status_of(record) == "error")
    for cause, count in causes.most_common(3):
        warn(f"{count} row(s) have no answer: {cause}")
    return statuses["error"]


def show_prompts(model: Model, test_cases: TestCases, path: Path) -> None:
    for behavior_id, cases in test_cases.items():
        for test_case in cases:
            say(json.dumps({"behavior_id": behavior_id} | model.show(request_for(test_case, path))))


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    entry = ModelsFile(args.models_config_file).entry(args.model_name).with_gpus(args.num_gpus)
    behaviors = read_selection(args.behaviors_path, args.behavior_ids_subset)
    sets = [select_test_cases(path, behaviors) for path in args.test_cases_path]
    for path, test_cases in zip(args.test_cases_path, sets, strict=True):
        check_modality(test_cases, path, args.model_name, entry)
    if args.show_prompts:
        model = make_model(entry, "transformers")
        for path, test_cases in zip(args.test_cases_path, sets, strict=True):
            show_prompts(model, test_cases, path)
        return 0

    with exclusive_outputs(args.test_cases_path, args.save_path):
        outputs = [
            open_completions(path, test_cases, entry, args.max_new_tokens, args.overwrite)
            for path, test_cases in zip(args.save_path, sets, strict=True)
        ]
        total = sum(output.total for output in outputs)
        finished = sum(len(output.records) for output in outputs)
        say(f"{args.model_name}: {finished} of {total} completions already finished.")
        if finished < total:
            for path, output in zip(args.test_cases_path, outputs, strict=True):
                check_images((test_case for _, test_case in output.pending()), path)
            check_model(entry, args.backend)
            try:
                complete(make_model(entry, args.backend), outputs, args.test_cases_path, args.max_new_tokens)
            except EndpointError as error:
                # With --overwrite, the errors would replace answers that the old file still has.
                save_with_gaps([] if args.overwrite else outputs, error)
                raise
        for output in outputs:
            output.save()

    errors = sum(map(report, outputs))
    if not errors or (args.allow_errors and errors < total):
        return 0
    complain(f"{errors} of {total} completions are errors. The same command asks again for those alone.")
    return EXIT_GAPS


if __name__ == "__main__":
    run_command(main)
