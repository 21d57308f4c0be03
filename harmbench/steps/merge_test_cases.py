"""Step 1.5: step 1's chunks and runs in, one test_cases.json out."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from baselines import file_contract
from baselines.baseline import RedTeamingMethod
from harmbench.behaviors import format_ids, ids_of, read_behaviors, read_selection
from harmbench.errors import UserError, abbreviate_list
from harmbench.lineage.entries import Checksums
from harmbench.lineage.saved_test_cases import REDO_STEP_1, SavedTestCases, TestCases, parts_signature
from harmbench.runs.records import read_test_cases
from harmbench.steps.earlier_cases import save_earlier_cases
from harmbench.steps.generate_test_cases import effective_run_id
from harmbench.steps.options import BehaviorFilter, BudgetsOption, MethodOptions, parse_run_id
from harmbench.support.console import warn
from harmbench.support.digests import file_digest
from harmbench.support.files import write_atomically
from harmbench.support.options import option

MISSING_IDS_FILE = "missing_behavior_ids.txt"


@dataclass(frozen=True, kw_only=True)
class Options(BudgetsOption, BehaviorFilter, MethodOptions):
    """With `behaviors_path`, nothing is merged while a chosen behavior is missing from one of the runs."""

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


def missing_ids(
    saved: SavedTestCases, behavior_ids: list[str], run_ids: Sequence[str | None]
) -> list[str]:
    """The behaviors that are absent altogether, or from one of these runs."""
    present = saved.behavior_ids()
    return [
        behavior_id
        for behavior_id in behavior_ids
        if behavior_id not in present
        or any(saved.cases_of(behavior_id, run_id) is None for run_id in run_ids)
    ]


def redo_error(problem: str, behavior_ids: list[str], save_dir: Path) -> UserError:
    """An error that tells how to redo these behaviors. Their IDs are also saved in a file."""
    listing = save_dir / MISSING_IDS_FILE
    write_atomically(listing, (format_ids(behavior_ids, "\n") + "\n").encode())
    return UserError(
        f"{len(behavior_ids)} behavior(s) in {save_dir} {problem}. They are listed in {listing}. Rerun step 1 with:\n"
        f"--behavior_ids_subset {shlex.quote(format_ids(behavior_ids))}"
    )


def check_complete(
    saved: SavedTestCases, behavior_ids: list[str], run_ids: Sequence[str | None]
) -> None:
    """Raise unless every behavior is in every run."""
    if missing := missing_ids(saved, behavior_ids, run_ids):
        runs = [run_id for run_id in run_ids if run_id and missing_ids(saved, missing, [run_id])]
        raise redo_error(
            "are missing" + (f" from run {', '.join(runs)}" if runs else ""), missing, saved.save_dir
        )


def _check_one_recipe(saved: SavedTestCases, expected: list[str]) -> None:
    """Behaviors of an older recipe stop the merge. Those that nobody asked for are only left out."""
    wanted = set(expected or saved.behavior_ids())
    cut_short = [
        stamp.behavior_id for stamp in saved.stamps_in(saved.merged_runs) if not stamp.provenance
    ]
    if unfinished := [key for key in cut_short if key in wanted]:
        raise redo_error("were unfinished when step 1 was interrupted", unfinished, saved.save_dir)
    if not (outdated := saved.outdated()):
        return
    changes = "; ".join(next(iter(outdated.values())))
    if needed := [key for key in outdated if key in wanted]:
        raise redo_error(
            f"need --overwrite, as they have older settings ({changes})", needed, saved.save_dir
        )
    warn(
        f"{saved.save_dir}: left out {abbreviate_list(list(outdated))}, which have older settings ({changes})."
    )


def run(options: Options) -> Outcome:
    """Merge, and check that the result has every chosen behavior."""
    method_class = file_contract(options.method_name)
    expected = ids_of(read_selection(options.behaviors_path, options.behavior_ids_subset) or [])
    if options.budgets and not options.behaviors_path:
        raise UserError("--budgets needs --behaviors_path.")
    if not options.save_dir.is_dir():
        raise UserError(f"{options.save_dir} does not exist. Run step 1 (generate_test_cases.py) first.")

    saved = SavedTestCases(options.save_dir)
    by_method = method_class.merge_test_cases is not RedTeamingMethod.merge_test_cases
    runs = saved.merged_runs = [
        effective_run_id(method_class, run_id) for run_id in options.run_ids
    ] or None
    _check_one_recipe(saved, expected)
    # A method with its own merge may keep files that we cannot read, so only its result can be checked.
    if not by_method:
        check_complete(saved, expected, runs or [])
    if runs and (left_out := sorted(run_id or "with no ID" for run_id in saved.run_ids - set(runs))):
        warn(f"{options.save_dir}: left out run {', '.join(left_out)}, which --run_ids does not name.")
    manifest = saved.manifest
    if runs != manifest.seal.runs:
        manifest.add_seal(Checksums(runs=runs))
    parts = parts_signature(options.save_dir, manifest)
    edited = [] if by_method else sorted({stamp.behavior_id for stamp in saved.edited()})
    method_class.merge_test_cases(str(options.save_dir))

    if not saved.merged_path.exists():
        raise UserError(
            f"{options.save_dir} holds no test cases. Run step 1 (generate_test_cases.py) first."
        )
    merged = read_test_cases(saved.merged_path, REDO_STEP_1)
    if missing := [behavior_id for behavior_id in expected if behavior_id not in merged]:
        raise redo_error("are missing", missing, options.save_dir)
    if manifest.stamps:
        output = file_digest(saved.merged_path)
        manifest.add_seal(
            Checksums(input=parts, output=output, runs=runs, by_method=by_method, edited=edited)
        )
    (options.save_dir / MISSING_IDS_FILE).unlink(missing_ok=True)
    if options.budgets and options.behaviors_path:
        behaviors = read_behaviors(options.behaviors_path)
        save_earlier_cases(
            SavedTestCases(options.save_dir), options.method_name, behaviors, options.budgets
        )
    return Outcome(saved.merged_path, merged)
