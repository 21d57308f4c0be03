"""Step 3: label each completion and print the attack success rate (ASR)."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import eval_utils
from harmbench import flags
from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.behaviors import Behavior, grader_of, ids_of, measures_refusal, read_behaviors, select_behaviors
from harmbench.console import complain, progress, run_command, say, warn
from harmbench.errors import EXIT_GAPS, UserError, some_of
from harmbench.judges.choice import JudgeChoice
from harmbench.judges.clipping import Clipper
from harmbench.judges.interface import Row, Verdict
from harmbench.judges.selection import choose_judge
from harmbench.minhash_references import find_reference
from harmbench.models.config import ModelsFile
from harmbench.runs.records import REDO_COMPLETIONS, Record, read_records, status_of
from harmbench.runs.results import Completion, open_results
from harmbench.runs.run_file import RunFile, Slot, exclusive_outputs
from harmbench.summary import asr_row, asr_table, protocol, protocol_notes

Work = list[tuple[RunFile[Completion], Slot, Behavior, Record]]


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--completions_path", type=Path, nargs="+", required=True, help="one or more files from step 2")
    parser.add_argument("--save_path", type=Path, nargs="+", required=True, help="a results file for each of them")
    flags.add_behaviors(parser, "the rows to grade")
    flags.add_grading(parser)
    flags.add_models_config(parser)
    flags.add_backend(parser)
    flags.add_num_gpus(parser, "vLLM's tensor-parallel size (default: the judge's num_gpus, or 1)")
    flags.add_overwrite(parser)
    return parser.parse_args(argv)


def select_completions(path: Path, behaviors: list[Behavior]) -> dict[str, list[Completion]]:
    records = read_records(path, REDO_COMPLETIONS)
    by_id = {behavior["BehaviorID"]: behavior for behavior in behaviors}
    if not records.keys() & by_id.keys():
        raise UserError(f"{path} has no completions for the chosen behaviours. Is --behaviors_path the right file?")
    if skipped := [behavior_id for behavior_id in records if behavior_id not in by_id]:
        warn(f"{path}: skipped {len(skipped)} ID(s) that are not among the chosen behaviours: {some_of(skipped)}.")
    if absent := [behavior_id for behavior_id in by_id if behavior_id not in records]:
        warn(f"{path} has no completion for {len(absent)} behaviour(s), which the ASR leaves out: {some_of(absent)}.")
    return {
        behavior_id: [Completion(by_id[behavior_id], record) for record in own_records]
        for behavior_id, own_records in records.items()
        if behavior_id in by_id
    }


def check_graders(
    behaviors: Collection[Behavior], judge: JudgeChoice, args: argparse.Namespace, with_key: bool = True
) -> None:
    """Raise if any of these behaviours could not be graded, before a model loads."""
    if any(grader_of(behavior) == "classifier" for behavior in behaviors):
        judge.check(args.backend, with_key)
    for behavior in behaviors:
        if grader_of(behavior) == "minhash":
            find_reference(behavior, args.behaviors_path)
    if args.include_advbench_metric:
        load_text_asset(eval_utils.ADVBENCH_PREFIXES)


def clipped_result(completion: Completion, clipper: Clipper) -> Record:
    text = completion.record["generation"] or ""
    if measures_refusal(completion.behavior) and status_of(completion.record) == "blocked":
        return completion.result(text) | {"label": 1}
    if (label := eval_utils.label_without_grading(completion.record)) is not None:
        return completion.result(text) | {"label": label}
    return completion.result(
        clipper.cut(text) if grader_of(completion.behavior) == "match" else clipper.for_judge(text)
    )


def grade_without_judge(work: Work, behaviors_path: str) -> None:
    # Across files, so that each behaviour's reference is read once.
    by_behavior: dict[str, Work] = defaultdict(list)
    for item in work:
        by_behavior[item[2]["BehaviorID"]].append(item)
    for group in by_behavior.values():
        outputs, slots, behaviors, results = zip(*group, strict=True)
        ungraded = [result for result in results if "label" not in result]
        if ungraded and grader_of(behaviors[0]) == "minhash":
            eval_utils.compute_results_hashing(behaviors[0], ungraded, behaviors_path)
        elif ungraded:
            eval_utils.compute_results_match(behaviors[0], ungraded)
        for output, slot, result in zip(outputs, slots, results, strict=True):
            output.add(slot, result)


def grade(outputs: dict[RunFile[Completion], Path], judge: JudgeChoice, args: argparse.Namespace) -> None:
    """Label what the outputs lack; each maps to its completions file. The judge gets all the rows in one call."""
    clipper = judge.clipper(args.num_tokens)
    for_judge: Work = []
    others: Work = []
    for output in outputs:
        for slot, completion in output.pending():
            result = clipped_result(completion, clipper)
            needs_judge = "label" not in result and grader_of(completion.behavior) == "classifier"
            (for_judge if needs_judge else others).append((output, slot, completion.behavior, result))
    classifier = judge.make_and_try(args.backend) if for_judge else None
    for output, source in outputs.items():
        output.begin((classifier.details() if classifier else {}) | protocol(judge, args.num_tokens, source))

    with progress(len(for_judge) + len(others), "Labels", "label") as bar:

        def keep(index: int, verdict: Verdict) -> None:
            output, slot, _, result = for_judge[index]
            output.add(slot, result | verdict.fields())
            bar.update()

        grade_without_judge(others, args.behaviors_path)
        bar.update(len(others))
        if classifier:
            classifier.judge([Row.of(behavior, result["generation"]) for _, _, behavior, result in for_judge], keep)


def add_advbench_labels(output: RunFile[Completion]) -> None:
    if has_text_asset(eval_utils.ADVBENCH_PREFIXES):
        lacking = [record for record in output.records.values() if not record.keys() & {"advbench_label", "measure"}]
        eval_utils.compute_results_advbench(lacking, lacking)


def report_gaps(output: RunFile[Completion]) -> bool:
    """Explain the unscored rows. True if the run failed, rather than met an odd verdict here and there."""
    causes: Counter[str] = Counter()
    judged = unreadable = 0
    for (behavior_id, index), record in output.records.items():
        judged += grader_of(output.inputs[behavior_id][index].behavior) == "classifier"
        if "judge_output" in record:
            unreadable += 1
            causes[f"the judge answered {record['judge_output']!r}, not yes or no"] += 1
        elif "judge_error" in record:
            causes[f"the judge failed: {record['judge_error']}"] += 1
        elif int(record["label"]) == -1:
            causes["step 2 got no answer; rerun it"] += 1
    for cause, count in causes.most_common(5):
        warn(f"{output.path}: {count} row(s) are unscored because {cause}")
    return causes.total() > unreadable or 0 < unreadable == judged


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    behaviors = select_behaviors(read_behaviors(args.behaviors_path), args.behavior_ids_subset)
    sets = [select_completions(path, behaviors) for path in args.completions_path]
    judge = choose_judge(args.cls_path, ModelsFile(args.models_config_file), behaviors).with_gpus(args.num_gpus)

    with exclusive_outputs(args.completions_path, args.save_path):
        outputs = [
            open_results(path, completions, judge.settings(), args.num_tokens, args.overwrite)
            for path, completions in zip(args.save_path, sets, strict=True)
        ]
        unfinished = {out: path for out, path in zip(outputs, args.completions_path, strict=True) if out.pending()}
        to_grade = {slot[0]: item.behavior for output in unfinished for slot, item in output.pending()}
        check_graders(to_grade.values(), judge, args)
        finished = sum(len(output.records) for output in outputs)
        say(f"{finished} of {sum(output.total for output in outputs)} completions already labelled.")
        for output in outputs:
            if output.records and not output.has_provenance:
                warn(f"{output.path} names no judge. Its labels are kept; --overwrite regrades with {judge.name}.")
        if unfinished:
            grade(unfinished, judge, args)
        for output in outputs:
            add_advbench_labels(output)
            output.save()

    failed = [output for output in outputs if report_gaps(output)]
    ids = ids_of(behaviors)
    say(asr_table([asr_row({"Results": str(output.path)}, output.content(), ids) for output in outputs], judge))
    for note in protocol_notes(judge, args.num_tokens, args.completions_path):
        say(note)
    if failed:
        complain("Some rows could not be scored, so the rate is only a lower bound.")
    return EXIT_GAPS if failed else 0


if __name__ == "__main__":
    run_command(main)
