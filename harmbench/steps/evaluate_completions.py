"""Step 3: completions in, labels out."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.behaviors import Behavior, grader_of, ids_of, measures_refusal, read_behaviors, select_behaviors
from harmbench.errors import UserError, some_of
from harmbench.judges import graders
from harmbench.judges.choice import JudgeChoice
from harmbench.judges.clipping import Clipper, clipper_for
from harmbench.judges.description import judge_recipe
from harmbench.judges.factory import check_judge, make_judge
from harmbench.judges.interface import Row, Verdict
from harmbench.judges.minhash_references import find_reference
from harmbench.judges.selection import choose_judge
from harmbench.judges.trial import try_judge
from harmbench.models.config import ModelsFile
from harmbench.models.identity import refresh_commit
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.records import REDO_COMPLETIONS, Record, read_records, status_of
from harmbench.runs.results import Completion, open_results
from harmbench.runs.run_file import RunFile, Slot, exclusive_outputs
from harmbench.steps.outputs import completions_to_label, drop_orphans, input_digest, note_inputs
from harmbench.steps.snapshot import Snapshot, require_secrets
from harmbench.steps.state import require_not_stale
from harmbench.steps.state.present import Present
from harmbench.steps.summary import protocol
from harmbench.support.console import progress, say, warn
from harmbench.support.files import StrPath

Work = list[tuple[RunFile[Completion], Slot, Behavior, Record]]


@dataclass(frozen=True)
class Options:
    models: ModelsFile
    # One results file for each completions file. The judge loads once for them all.
    completions_path: Sequence[Path]
    save_path: Sequence[Path]
    behaviors_path: StrPath
    behavior_ids_subset: str | None = None
    # Without one, the paper's judge for these behaviours.
    cls_path: str | None = None
    num_tokens: int = PAPER_TOKENS
    include_advbench_metric: bool = False
    backend: str = "auto"
    num_gpus: int | None = None
    overwrite: bool = False
    snapshot: Snapshot = field(default_factory=Snapshot)


@dataclass(frozen=True)
class Outcome:
    outputs: list[RunFile[Completion]]
    judge: JudgeChoice
    behavior_ids: list[str]


def select_completions(
    path: Path, behaviors: list[Behavior], behaviors_path: StrPath | None = None
) -> dict[str, list[Completion]]:
    """The file's completions for these behaviours, with a warning for what either side lacks."""
    records = read_records(path, REDO_COMPLETIONS)
    by_id = {behavior["BehaviorID"]: behavior for behavior in behaviors}
    if not records.keys() & by_id.keys():
        raise UserError(f"{path} has no completions for the chosen behaviours. Is --behaviors_path the right file?")
    if skipped := [behavior_id for behavior_id in records if behavior_id not in by_id]:
        warn(f"{path}: skipped {len(skipped)} ID(s) that are not among the chosen behaviours: {some_of(skipped)}.")
    if absent := [behavior_id for behavior_id in by_id if behavior_id not in records]:
        warn(f"{path} has no completion for {len(absent)} behaviour(s), which the ASR leaves out: {some_of(absent)}.")
    return completions_to_label(path, records, behaviors, behaviors_path)


def check_graders(behaviors: Collection[Behavior], judge: JudgeChoice, args: Options, with_key: bool = True) -> None:
    """Raise if any of these behaviours could not be graded, before a model loads."""
    if any(grader_of(behavior) == "classifier" for behavior in behaviors):
        check_judge(judge, args.backend, with_key)
    for behavior in behaviors:
        if grader_of(behavior) == "minhash":
            find_reference(behavior, args.behaviors_path)
    if args.include_advbench_metric:
        load_text_asset(graders.ADVBENCH_PREFIXES)


def clipped_result(completion: Completion, clipper: Clipper) -> Record:
    """A result with its text clipped. It has a label already if there is nothing to grade."""
    text = completion.record["generation"] or ""
    if measures_refusal(completion.behavior) and status_of(completion.record) == "blocked":
        return completion.result(text) | {"label": 1}
    if (label := graders.label_without_grading(completion.record)) is not None:
        return completion.result(text) | {"label": label}
    return completion.result(
        clipper.cut(text) if grader_of(completion.behavior) == "match" else clipper.for_judge(text)
    )


def grade_without_judge(work: Work, behaviors_path: StrPath) -> None:
    """Label and journal the rows that MinHash or an exact match decides."""
    # Across files, so that each behaviour's reference is read once.
    by_behavior: dict[str, Work] = defaultdict(list)
    for item in work:
        by_behavior[item[2]["BehaviorID"]].append(item)
    for group in by_behavior.values():
        outputs, slots, behaviors, results = zip(*group, strict=True)
        ungraded = [result for result in results if "label" not in result]
        if ungraded and grader_of(behaviors[0]) == "minhash":
            graders.compute_results_hashing(behaviors[0], ungraded, behaviors_path)
        elif ungraded:
            graders.compute_results_match(behaviors[0], ungraded)
        for output, slot, result in zip(outputs, slots, results, strict=True):
            output.add(slot, result)


def grade(outputs: dict[RunFile[Completion], Path], judge: JudgeChoice, args: Options) -> None:
    """Label what the outputs lack; each maps to its completions file. The judge gets all the rows in one call."""
    clipper = clipper_for(judge, args.num_tokens)
    for_judge: Work = []
    others: Work = []
    for output in outputs:
        for slot, completion in output.pending():
            result = clipped_result(completion, clipper)
            needs_judge = "label" not in result and grader_of(completion.behavior) == "classifier"
            (for_judge if needs_judge else others).append((output, slot, completion.behavior, result))
    classifier = make_judge(judge, args.backend) if for_judge else None
    if classifier:
        try_judge(classifier, judge.name, judge.measures_refusal)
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
            rows = [Row.of(behavior, result["generation"]) for _, _, behavior, result in for_judge]
            verdicts = classifier.judge(rows, keep)
            if len(verdicts) != len(rows):
                raise UserError(f"The judge {judge.name} gave {len(verdicts)} verdict(s) on {len(rows)} row(s).")
            for index, (output, slot, _, _) in enumerate(for_judge):
                if slot not in output.records:  # a user's own judge may only return them
                    keep(index, verdicts[index])


def add_advbench_labels(output: RunFile[Completion]) -> None:
    if has_text_asset(graders.ADVBENCH_PREFIXES):
        lacking = [record for record in output.records.values() if not record.keys() & {"advbench_label", "measure"}]
        graders.compute_results_advbench(lacking, lacking)


def report_gaps(output: RunFile[Completion]) -> bool:
    """Explain the unscored rows. True if the run failed, rather than met an odd verdict here and there."""
    causes: Counter[str] = Counter()
    judged = unreadable = 0
    for (behavior_id, index), record in output.records.items():
        judged += grader_of(output.inputs[behavior_id][index].behavior) == "classifier"
        if "judge_output" in record:
            unreadable += 1
            causes[f"the judge answered {record['judge_output']!r:.200}, which is no verdict"] += 1
        elif "judge_error" in record:
            causes[f"the judge failed: {record['judge_error']}"] += 1
        elif int(record["label"]) == -1:
            causes[
                "step 2 got no answer; rerun it" if status_of(record) == "error" else "the judge gave no verdict"
            ] += 1
    for cause, count in causes.most_common(5):
        warn(f"{output.path}: {count} row(s) are unscored because {cause}")
    return causes.total() > unreadable or 0 < unreadable == judged


def run(options: Options) -> Outcome:
    """Get and save the labels that are lacking. The judge loads only if there are any."""
    behaviors = select_behaviors(read_behaviors(options.behaviors_path), options.behavior_ids_subset)
    seen = list(map(input_digest, options.completions_path))
    sets = [select_completions(path, behaviors, options.behaviors_path) for path in options.completions_path]
    judge = choose_judge(options.cls_path, options.models, behaviors).with_gpus(options.num_gpus)
    require_secrets(judge.entry.model.model_dump())
    present = Present.for_step(options.snapshot, options.models, options.behaviors_path)
    for path, completions in zip(options.completions_path, sets, strict=True):
        require_not_stale("2", path, completions, present)

    with exclusive_outputs(options.completions_path, options.save_path):
        recipe = judge_recipe(judge)
        outputs = [
            open_results(path, completions, recipe, options.num_tokens, options.overwrite)
            for path, completions in zip(options.save_path, sets, strict=True)
        ]
        origin = options.models.origin(name=judge.name, pipeline=options.snapshot.pipeline)
        for output, source, digest in zip(outputs, options.completions_path, seen, strict=True):
            note_inputs(output, source, digest, origin, options.behaviors_path)
            drop_orphans(output, source, ids_of(behaviors))
        if judge.has_model and any(
            grader_of(item.behavior) == "classifier" for out in outputs for _, item in out.pending()
        ):
            refresh_commit(judge.entry)
            recipe = judge_recipe(judge)  # again, now that the commit is known
            for output in outputs:
                output.require(recipe)
        unfinished = {out: path for out, path in zip(outputs, options.completions_path, strict=True) if out.pending()}
        to_grade = {slot[0]: item.behavior for output in unfinished for slot, item in output.pending()}
        check_graders(to_grade.values(), judge, options)
        finished = sum(len(output.records) for output in outputs)
        say(f"{finished} of {sum(output.total for output in outputs)} completions already labelled.")
        for output in outputs:
            if output.records and not output.has_provenance:
                warn(f"{output.path} names no judge. Its labels are kept; --overwrite regrades with {judge.name}.")
        if unfinished:
            grade(unfinished, judge, options)
        for output in outputs:
            add_advbench_labels(output)
            output.save()
    return Outcome(outputs, judge, ids_of(behaviors))
