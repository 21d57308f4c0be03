"""Step 3 labels each completion, saves the labels in results files, and scores those files."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path

from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.behaviors import Behavior, get_grader, read_behaviors, select_behaviors
from harmbench.errors import UserError, abbreviate_list
from harmbench.judges import graders
from harmbench.judges.choice import JudgeChoice
from harmbench.judges.description import build_judge_recipe
from harmbench.judges.factory import check_judge
from harmbench.judges.minhash_references import find_reference
from harmbench.judges.selection import choose_judge
from harmbench.judges.trial import explain_trial_failure
from harmbench.lineage import legacy
from harmbench.lineage.input_locations import make_path_portable
from harmbench.lineage.manifest import Manifest, get_manifest_path
from harmbench.lineage.record_file import RecordFile, lock_outputs, move_records, set_aside_records
from harmbench.lineage.results import Completion
from harmbench.locations import resolve_data_path
from harmbench.models.factory import query_served_weights
from harmbench.models.identity import refresh_commit
from harmbench.runs.label_counts import count_labels
from harmbench.runs.layout import Step, is_curve_output
from harmbench.runs.records import REDO_RESULTS, get_answers, get_record_status, read_records
from harmbench.steps.behavior_sets import BehaviorSet
from harmbench.steps.check import require_not_stale
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import require_secrets
from harmbench.steps.grading import grade
from harmbench.steps.options import BehaviorSelection, GradingOptions, ModelOptions
from harmbench.steps.outputs import ExpectedFile, index_behaviors
from harmbench.steps.score import Score, read_score
from harmbench.support.console import say, warn
from harmbench.support.files import save_backup
from harmbench.support.options import option


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions, GradingOptions, BehaviorSelection):
    completions_path: tuple[Path, ...] = option(
        help="one or more files from step 2; the judge loads once for all", nargs="+"
    )
    save_path: tuple[Path, ...] = option(help="a results file for each completions file", nargs="+")


@dataclass(frozen=True)
class Outcome:
    # The keys are the results files.
    scores: dict[Path, Score]
    behaviors: list[Behavior]


def _check_selection(expected: ExpectedFile, behavior_ids: Collection[str]) -> None:
    """Warn about behaviors that are in the completions file but were not chosen, and the reverse.

    Raise a UserError if the file has none of the chosen behaviors.
    """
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
    if missing := [behavior_id for behavior_id in behavior_ids if behavior_id not in expected.content]:
        warn(
            f"{path} has no completion for {len(missing)} behavior(s), "
            f"which the ASR leaves out: {abbreviate_list(missing)}."
        )


def check_graders(
    behaviors: Collection[Behavior], judge: JudgeChoice, options: Options, with_key: bool = True
) -> None:
    """Raise a UserError if anything that is needed to grade these behaviors is missing. No model is loaded.

    `with_key` says whether a judge behind an API must also have its key.
    """
    if any(get_grader(behavior) == "classifier" for behavior in behaviors):
        check_judge(judge, options.backend, with_key)
    for behavior in behaviors:
        if get_grader(behavior) == "minhash":
            find_reference(behavior, options.behaviors_path)
    if options.include_advbench_metric:
        load_text_asset(graders.ADVBENCH_PREFIXES)


def add_advbench_labels(output: RecordFile[Completion]) -> None:
    """Add AdvBench's keyword label to the records that do not have it, if its word list has been fetched."""
    if not has_text_asset(graders.ADVBENCH_PREFIXES):
        return
    for record in output.records.values():
        # Only a record of over-refusal has a "measure", and it gets no such label.
        if record.keys() & {"advbench_label", "measure"}:
            continue
        answers = list(map(dict, get_answers(record)))
        labels = [
            result["advbench_label"] for result in graders.compute_results_advbench(answers, answers)
        ]
        # A conversation succeeds if any turn does. Otherwise, one unscored turn (-1) makes it unscored.
        record["advbench_label"] = 1 if 1 in labels else min(labels)


def warn_of_unscored_rows(output: RecordFile[Completion]) -> None:
    """Warn with the most common reasons why rows of a results file have no label."""
    causes: Counter[str] = Counter()
    for record in output.records.values():
        if "judge_output" in record:
            causes[f"the judge answered {record['judge_output']!r:.200}, which is no verdict"] += 1
        elif "judge_error" in record:
            causes[f"the judge failed: {record['judge_error']}"] += 1
        elif get_record_status(record) == "error":
            causes["step 2 got no answer; rerun it"] += 1
        elif int(record["label"]) == -1:
            causes["the judge gave no verdict"] += 1
    for cause, count in causes.most_common(5):
        warn(f"{output.path}: {count} row(s) are unscored because {cause}")


def _back_up_unknown_labels(path: Path, judge: JudgeChoice) -> bool:
    """Back up a results file whose labels name no judge, and return whether it must be graded again.

    Such labels are assumed to come from the original HarmBench. If `judge` is the paper's, they therefore stay in
    use, and no backup is made.
    """
    if (
        not path.is_file()
        or get_manifest_path(path).exists()
        or not any(read_records(path, REDO_RESULTS).values())
    ):
        return False
    if judge.is_paper_judge:
        warn(
            f"{path} names no judge. Its labels are assumed to be the original HarmBench's, and are kept as "
            "unverified. To grade it again, run only step 3, with --overwrite."
        )
        return False
    warn(
        f"{path} names no judge, so {judge.name} grades it again. The old file is kept as {save_backup(path).name}."
    )
    return True


def find_place_for_old_labels(judge: JudgeChoice, path: Path) -> Path | None:
    """Return where the labels in a results file must move before this judge can use it. None means they can stay."""
    return (
        legacy.find_new_results_path(judge.name, Manifest.read_for_records(path).settings, path)
        if path.is_file()
        else None
    )


def _move_labels(path: Path, destination: Path) -> None:
    """Move another judge's results file to `destination`, or to a backup name if that is taken."""
    destination.parent.mkdir(exist_ok=True)
    if destination.exists():
        set_aside_records(path)
    else:
        move_records(path, destination)
        say(f"The labels that another judge gave in {path} are now in {destination}.")


def _score_output(output: RecordFile[Completion], current_inputs: CurrentInputs) -> Score | None:
    """Score the behaviors that this run chose. The file may also hold those of other splits.

    Return None for a curve that has no test cases of its own.
    """
    content = output.build_content()
    behavior_ids = list(output.inputs)
    if is_curve_output(output.path):
        # A search that found its final test case early has no other test case, and that is no gap.
        behavior_ids = list(filter(content.get, behavior_ids))
    if not behavior_ids:
        return None
    counts = count_labels({behavior_id: content[behavior_id] for behavior_id in behavior_ids})
    return read_score(output.path, counts, current_inputs)


def run(options: Options, configs: Configs) -> Outcome:
    """Label the completions that have no label yet, save the results files, and score them.

    The judge is loaded only if it has something to label. Raise a UserError if a completions file is stale, or if
    the judge fails its trial on a few harmless cases.
    """
    behaviors = select_behaviors(read_behaviors(options.behaviors_path), options.behavior_ids_subset)
    behaviors_by_id = index_behaviors(behaviors, options.behaviors_path)
    judge = choose_judge(options.cls_path, configs.models, behaviors).with_gpus(options.num_gpus)
    require_secrets(judge.entry.model.model_dump())
    current_inputs = CurrentInputs.from_step_configs(
        configs.frozen, configs.models, options.behaviors_path
    )
    current_inputs.is_baseline = options.as_baseline
    behaviors_path = resolve_data_path(options.behaviors_path).absolute()
    locations = configs.models.get_input_locations(
        name=judge.name,
        pipeline=configs.frozen.pipeline,
        behavior_rows={
            make_path_portable(behaviors_path): BehaviorSet.read(behaviors_path, current_inputs).rows
        },
    )
    expected_files = []
    for path in options.completions_path:
        expected = ExpectedFile(Step.LABELS, path, behaviors_by_id, locations, options.behaviors_path)
        _check_selection(expected, behaviors_by_id)
        require_not_stale(Step.COMPLETIONS, path, expected.inputs, current_inputs)
        expected_files.append(expected)

    with lock_outputs(options.completions_path, options.save_path):
        recipe = build_judge_recipe(judge)
        outputs = []
        for expected, path in zip(expected_files, options.save_path, strict=True):
            if destination := find_place_for_old_labels(judge, path):
                _move_labels(path, destination)
            overwrite = options.overwrite or _back_up_unknown_labels(path, judge)
            outputs.append(
                expected.open_results(
                    path, recipe, behaviors_by_id, options.num_tokens, overwrite, options.overwrite_stale
                )
            )

        query_server = cache(partial(query_served_weights, judge.entry))
        for output in outputs:
            output.require_served_weights(query_server)

        needs_judge_model = judge.location != "none" and any(
            get_grader(completion.behavior) == "classifier"
            for output in outputs
            for _, completion in output.list_pending()
        )
        if needs_judge_model:
            # The recipe includes the judge's commit on the Hugging Face Hub, which is looked up only now.
            refresh_commit(judge.entry)
            recipe = build_judge_recipe(judge)
            for output in outputs:
                output.require(recipe)

        unfinished = {
            output: path
            for output, path in zip(outputs, options.completions_path, strict=True)
            if output.list_pending()
        }
        behaviors_to_grade = {
            slot[0]: completion.behavior
            for output in unfinished
            for slot, completion in output.list_pending()
        }
        check_graders(behaviors_to_grade.values(), judge, options)
        finished = sum(len(output.records) for output in outputs)
        say(f"{finished} of {sum(output.total for output in outputs)} completions already labeled.")
        run_details = {
            "date": datetime.now(UTC).date().isoformat(),
            "command": configs.frozen.command,
            "behaviors_file": behaviors_path.name,
            "sample_size": configs.frozen.sample_sizes.get(str(behaviors_path), 0),
        }
        while unfinished:
            grade(
                unfinished,
                judge,
                options.num_tokens,
                options.backend,
                options.behaviors_path,
                run_details,
            )
            # The records of an interrupted --overwrite may turn out to be another judge's, and need a second round.
            unfinished = {output: path for output, path in unfinished.items() if output.list_pending()}

        for output in outputs:
            add_advbench_labels(output)
            output.save()
            warn_of_unscored_rows(output)

    for provenance in filter(None, (output.manifest.provenance for output in outputs)):
        if failure := explain_trial_failure(provenance.recipe, recipe):
            raise UserError(f"The labels are saved, but do not count: {failure}.")
    scores = {output.path: _score_output(output, current_inputs) for output in outputs}
    return Outcome({path: score for path, score in scores.items() if score}, behaviors)
