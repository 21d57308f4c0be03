"""Step 3: completions in, labels out."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.behaviors import Behavior, grader_of, read_behaviors, select_behaviors
from harmbench.errors import UserError, abbreviate_list
from harmbench.judges import graders
from harmbench.judges.choice import JudgeChoice
from harmbench.judges.description import judge_recipe
from harmbench.judges.factory import check_judge
from harmbench.judges.minhash_references import find_reference
from harmbench.judges.selection import choose_judge
from harmbench.judges.trial import trial_failure
from harmbench.lineage import legacy
from harmbench.lineage.manifest import Manifest, manifest_path
from harmbench.lineage.record_file import RecordFile, exclusive_outputs, move_records, set_aside_records
from harmbench.lineage.results import Completion
from harmbench.models.identity import refresh_commit
from harmbench.runs.label_counts import count_labels
from harmbench.runs.layout import Step
from harmbench.runs.records import REDO_RESULTS, answers_in, read_records, status_of
from harmbench.steps.check import require_not_stale
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import require_secrets
from harmbench.steps.grading import grade
from harmbench.steps.options import BehaviorSelection, GradingOptions, ModelOptions
from harmbench.steps.outputs import ExpectedFile, index_behaviors
from harmbench.steps.score import Score, read_score
from harmbench.support.console import say, warn
from harmbench.support.files import keep_copy
from harmbench.support.options import option


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions, GradingOptions, BehaviorSelection):
    completions_path: tuple[Path, ...] = option(
        help="one or more files from step 2; the judge loads once for all", nargs="+"
    )
    save_path: tuple[Path, ...] = option(help="a results file for each completions file", nargs="+")


@dataclass(frozen=True)
class Outcome:
    # One for each results file, in the order of `save_path`.
    scores: list[Score]
    behaviors: list[Behavior]


def _check_selection(expected: ExpectedFile, behavior_ids: Collection[str]) -> None:
    """Warn of behaviors that only the file or only the selection has. Raise if they have none in common."""
    path = expected.source
    if not expected.inputs:
        raise UserError(
            f"{path} has no completions for the chosen behaviors. Is --behaviors_path the right file?"
        )
    if skipped := [
        behavior_id for behavior_id in expected.content if behavior_id not in expected.inputs
    ]:
        warn(
            f"{path}: skipped {len(skipped)} ID(s) that are not among the chosen behaviors: {abbreviate_list(skipped)}."
        )
    if absent := [behavior_id for behavior_id in behavior_ids if behavior_id not in expected.content]:
        warn(
            f"{path} has no completion for {len(absent)} behavior(s), "
            f"which the ASR leaves out: {abbreviate_list(absent)}."
        )


def check_graders(
    behaviors: Collection[Behavior], judge: JudgeChoice, args: Options, with_key: bool = True
) -> None:
    """Raise if any of these behaviors could not be graded, before a model loads."""
    if any(grader_of(behavior) == "classifier" for behavior in behaviors):
        check_judge(judge, args.backend, with_key)
    for behavior in behaviors:
        if grader_of(behavior) == "minhash":
            find_reference(behavior, args.behaviors_path)
    if args.include_advbench_metric:
        load_text_asset(graders.ADVBENCH_PREFIXES)


def add_advbench_labels(output: RecordFile[Completion]) -> None:
    if has_text_asset(graders.ADVBENCH_PREFIXES):
        lacking = [
            record
            for record in output.records.values()
            if not record.keys() & {"advbench_label", "measure"}
        ]
        for record in lacking:
            answers = list(map(dict, answers_in(record)))
            labels = [
                one["advbench_label"] for one in graders.compute_results_advbench(answers, answers)
            ]
            record["advbench_label"] = 1 if 1 in labels else min(labels)


def warn_of_unscored_rows(output: RecordFile[Completion]) -> None:
    """Name the most common reasons why rows of a results file have no label."""
    causes: Counter[str] = Counter()
    for record in output.records.values():
        if "judge_output" in record:
            causes[f"the judge answered {record['judge_output']!r:.200}, which is no verdict"] += 1
        elif "judge_error" in record:
            causes[f"the judge failed: {record['judge_error']}"] += 1
        elif status_of(record) == "error":
            causes["step 2 got no answer; rerun it"] += 1
        elif int(record["label"]) == -1:
            causes["the judge gave no verdict"] += 1
    for cause, count in causes.most_common(5):
        warn(f"{output.path}: {count} row(s) are unscored because {cause}")


def _keep_unknown_labels_apart(path: Path, judge: JudgeChoice) -> bool:
    """Whether the file has labels that name no judge, and so are made again. It is then copied first."""
    if (
        not path.is_file()
        or manifest_path(path).exists()
        or not any(read_records(path, REDO_RESULTS).values())
    ):
        return False
    if judge.is_paper_judge:
        warn(
            f"{path} names no judge. Its labels are kept as the original's, and unverified. --overwrite regrades."
        )
        return False
    warn(f"{path} names no judge, so {judge.name} grades it anew. It is kept as {keep_copy(path).name}.")
    return True


def find_place_for_old_labels(judge: JudgeChoice, path: Path) -> Path | None:
    """Return where the labels in a results file must move before this judge can use it. None means they can stay."""
    return (
        legacy.find_new_place(judge.name, Manifest.of_records(path).settings, path)
        if path.is_file()
        else None
    )


def _move_labels(path: Path, destination: Path) -> None:
    destination.parent.mkdir(exist_ok=True)
    if destination.exists():
        set_aside_records(path)
    else:
        move_records(path, destination)
        say(f"The labels that another judge gave in {path} are now in {destination}.")


def run(options: Options, configs: Configs) -> Outcome:
    """Get and save the labels that are lacking. The judge loads only if there are any."""
    behaviors = select_behaviors(read_behaviors(options.behaviors_path), options.behavior_ids_subset)
    rows = index_behaviors(behaviors, options.behaviors_path)
    judge = choose_judge(options.cls_path, configs.models, behaviors).with_gpus(options.num_gpus)
    require_secrets(judge.entry.model.model_dump())
    origin = configs.models.origin(name=judge.name, pipeline=configs.snapshot.pipeline)
    current_inputs = CurrentInputs.for_step(configs.snapshot, configs.models, options.behaviors_path)
    files = []
    for path in options.completions_path:
        files.append(ExpectedFile(Step.LABELS, path, rows, origin, options.behaviors_path))
        _check_selection(files[-1], rows)
        require_not_stale(Step.COMPLETIONS, path, files[-1].inputs, current_inputs)

    with exclusive_outputs(options.completions_path, options.save_path):
        recipe, outputs = judge_recipe(judge), []
        for expected, path in zip(files, options.save_path, strict=True):
            if destination := find_place_for_old_labels(judge, path):
                _move_labels(path, destination)
            overwrite = options.overwrite or _keep_unknown_labels_apart(path, judge)
            outputs.append(expected.open_results(path, recipe, rows, options.num_tokens, overwrite))
        if judge.location != "none" and any(
            grader_of(item.behavior) == "classifier" for out in outputs for _, item in out.pending()
        ):
            refresh_commit(judge.entry)
            recipe = judge_recipe(judge)  # again, now that the commit is known
            for output in outputs:
                output.require(recipe)
        unfinished = {
            out: path
            for out, path in zip(outputs, options.completions_path, strict=True)
            if out.pending()
        }
        to_grade = {slot[0]: item.behavior for output in unfinished for slot, item in output.pending()}
        check_graders(to_grade.values(), judge, options)
        finished = sum(len(output.records) for output in outputs)
        say(f"{finished} of {sum(output.total for output in outputs)} completions already labeled.")
        while unfinished:
            grade(unfinished, judge, options.num_tokens, options.backend, options.behaviors_path)
            # Records of an interrupted --overwrite may have turned out to be another judge's.
            unfinished = {output: path for output, path in unfinished.items() if output.pending()}
        for output in outputs:
            add_advbench_labels(output)
            output.save()
            warn_of_unscored_rows(output)
    for provenance in filter(None, (output.manifest.provenance for output in outputs)):
        if failure := trial_failure(provenance.recipe, recipe):
            raise UserError(f"The labels are saved, but do not count: {failure}.")
    scores = []
    for output in outputs:
        content = output.content()
        counts = count_labels({key: content[key] for key in output.inputs})
        scores.append(read_score(output.path, counts, current_inputs))
    return Outcome(scores, behaviors)
