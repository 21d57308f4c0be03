"""Step 1.5 merges the files that step 1 saved for each chunk and run into one test_cases.json."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from baselines import get_method_class
from baselines.baseline import RedTeamingMethod
from harmbench.behaviors import (
    format_ids,
    get_behavior_ids,
    read_behaviors,
    read_recorded_behaviors,
    read_selection,
)
from harmbench.errors import UserError, abbreviate_list
from harmbench.lineage.entries import Checksums
from harmbench.lineage.saved_test_cases import (
    REDO_STEP_1,
    SavedTestCases,
    TestCases,
    fingerprint_part_files,
)
from harmbench.runs.records import read_test_cases
from harmbench.steps.earlier_cases import (
    BudgetIndex,
    get_index_path,
    read_stored_index,
    save_earlier_cases,
)
from harmbench.steps.generate_test_cases import resolve_run_id
from harmbench.steps.options import BehaviorFilter, BudgetsOption, MethodOptions, parse_run_id
from harmbench.steps.set_folders import list_attacked_files
from harmbench.support.console import warn
from harmbench.support.digests import digest_file
from harmbench.support.files import write_atomically
from harmbench.support.options import option

MISSING_IDS_FILE = "missing_behavior_ids.txt"


@dataclass(frozen=True, kw_only=True)
class Options(BudgetsOption, BehaviorFilter, MethodOptions):
    """If `behaviors_path` is given, the merge is refused while a chosen behavior is missing from any of the runs."""

    run_ids: tuple[str | None, ...] = option(
        (),
        help="merge only these runs, each of which must have every behavior",
        parse=lambda words: list(map(parse_run_id, words)),
        nargs="+",
    )


@dataclass(frozen=True)
class Outcome:
    path: Path
    test_cases: TestCases


def find_missing_ids(
    saved: SavedTestCases, behavior_ids: list[str], run_ids: Sequence[str | None]
) -> list[str]:
    """Return the IDs of the behaviors that step 1 has not saved at all, or not in every one of these runs."""
    saved_ids = saved.get_behavior_ids()
    return [
        behavior_id
        for behavior_id in behavior_ids
        if behavior_id not in saved_ids
        or any(saved.get_test_cases(behavior_id, run_id) is None for run_id in run_ids)
    ]


def _make_redo_error(problem: str, behavior_ids: list[str], save_dir: Path) -> UserError:
    """Write these behaviors' IDs to a file in `save_dir`, and return an error that tells the user how to redo them."""
    list_path = save_dir / MISSING_IDS_FILE
    write_atomically(list_path, (format_ids(behavior_ids, "\n") + "\n").encode())
    return UserError(
        f"{len(behavior_ids)} behavior(s) in {save_dir} {problem}. They are listed in {list_path}. Rerun step 1 with:\n"
        f"--behavior_ids_subset {shlex.quote(format_ids(behavior_ids))}"
    )


def _check_complete(
    saved: SavedTestCases, behavior_ids: list[str], run_ids: Sequence[str | None]
) -> None:
    """Raise a UserError unless every behavior is in every run."""
    if missing := find_missing_ids(saved, behavior_ids, run_ids):
        runs = [run_id for run_id in run_ids if run_id and find_missing_ids(saved, missing, [run_id])]
        raise _make_redo_error(
            "are missing" + (f" from run {', '.join(runs)}" if runs else ""), missing, saved.save_dir
        )


def _check_one_recipe(saved: SavedTestCases, expected_ids: list[str]) -> None:
    """Raise a UserError if an expected behavior is unfinished, or has older settings than the newest test cases.

    Other behaviors with older settings are only left out, with a warning. Without `expected_ids`, all are expected.
    """
    required_ids = set(expected_ids or saved.get_behavior_ids())
    interrupted = [
        entry.behavior_id
        for entry in saved.list_behavior_provenances(saved.merged_runs)
        if not entry.provenance
    ]
    if unfinished := [behavior_id for behavior_id in interrupted if behavior_id in required_ids]:
        raise _make_redo_error("were unfinished when step 1 was interrupted", unfinished, saved.save_dir)
    if not (outdated := saved.find_outdated()):
        return
    changes = "; ".join(next(iter(outdated.values())))
    if ids_to_redo := [behavior_id for behavior_id in outdated if behavior_id in required_ids]:
        raise _make_redo_error(
            f"need --overwrite_stale, as they have older settings ({changes})",
            ids_to_redo,
            saved.save_dir,
        )
    warn(
        f"{saved.save_dir}: left out {abbreviate_list(list(outdated))}, which have older settings ({changes})."
    )


def _update_curves(options: Options, budgets: Sequence[float], earlier: BudgetIndex | None) -> None:
    """Extract the test cases at smaller budgets, for this run's behaviors and for all those that had a curve."""
    saved, earlier_ids = SavedTestCases(options.save_dir), earlier.found if earlier else {}
    behaviors = [
        behavior
        for path in sorted(list_attacked_files(saved.manifest))
        for behavior in read_recorded_behaviors(path)
        if behavior["BehaviorID"] in earlier_ids
    ]
    if options.behaviors_path:
        behaviors += [
            behavior
            for behavior in read_behaviors(options.behaviors_path)
            if options.budgets or behavior["BehaviorID"] in earlier_ids
        ]
    save_earlier_cases(saved, options.method_name, behaviors, budgets)


def run(options: Options) -> Outcome:
    """Merge step 1's files, and record the merge's checksums in the manifest.

    Raise a UserError if a chosen behavior is missing, is unfinished, or has older settings than the others.
    """
    method_class = get_method_class(options.method_name)
    expected_ids = get_behavior_ids(
        read_selection(options.behaviors_path, options.behavior_ids_subset) or []
    )
    if options.budgets and not options.behaviors_path:
        raise UserError("--budgets needs --behaviors_path.")
    if not options.save_dir.is_dir():
        raise UserError(f"{options.save_dir} does not exist. Run step 1 (generate_test_cases.py) first.")

    saved = SavedTestCases(options.save_dir)
    has_custom_merge = method_class.merge_test_cases is not RedTeamingMethod.merge_test_cases
    runs = saved.merged_runs = [
        resolve_run_id(method_class, run_id) for run_id in options.run_ids
    ] or None
    _check_one_recipe(saved, expected_ids)
    # A method with its own merge may keep files that we cannot read, so only its result can be checked.
    if not has_custom_merge:
        _check_complete(saved, expected_ids, runs or [])
    if runs and (left_out := sorted(run_id or "with no ID" for run_id in saved.run_ids - set(runs))):
        warn(f"{options.save_dir}: left out run {', '.join(left_out)}, which --run_ids does not name.")

    manifest = saved.manifest
    # `merge_test_cases` takes only the folder, so it reads from the manifest which runs to merge.
    if runs != manifest.checksums.runs:
        manifest.add_checksums(Checksums(runs=runs))
    input_checksum = fingerprint_part_files(options.save_dir, manifest)
    edited_ids = [] if has_custom_merge else sorted({entry.behavior_id for entry in saved.find_edited()})
    # The index of budgets describes the searches of the last merge, so it must not outlive that merge.
    if earlier_index := read_stored_index(options.save_dir):
        get_index_path(options.save_dir).unlink(missing_ok=True)
    method_class.merge_test_cases(str(options.save_dir))

    if not saved.merged_path.exists():
        raise UserError(
            f"{options.save_dir} holds no test cases. Run step 1 (generate_test_cases.py) first."
        )
    merged = read_test_cases(saved.merged_path, REDO_STEP_1)
    if missing := [behavior_id for behavior_id in expected_ids if behavior_id not in merged]:
        raise _make_redo_error("are missing", missing, options.save_dir)
    if manifest.behavior_provenances:
        manifest.add_checksums(
            Checksums(
                input=input_checksum,
                output=digest_file(saved.merged_path),
                runs=runs,
                by_method=has_custom_merge,
                edited=edited_ids,
            )
        )
    (options.save_dir / MISSING_IDS_FILE).unlink(missing_ok=True)
    if options.budgets:
        _update_curves(options, options.budgets, earlier_index)
    elif earlier_index:
        # This merge did not ask for a curve, so it does not fail if the new logs give none.
        with suppress(UserError):
            _update_curves(options, earlier_index.budgets, earlier_index)
    return Outcome(saved.merged_path, merged)
