"""Step 1.5: gather step 1's chunks and runs into one test_cases.json."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from baselines import GRADIENT_METHODS, get_method_class
from baselines.baseline import RedTeamingMethod
from generate_test_cases import effective_run_id
from harmbench import flags
from harmbench.behaviors import format_ids, ids_of, read_selection
from harmbench.console import run_command, say, warn
from harmbench.errors import UserError, some_of
from harmbench.files import write_atomically
from harmbench.runs.records import read_test_cases
from harmbench.runs.test_case_files import REDO_STEP_1, SavedTestCases

MISSING_IDS_FILE = "missing_behavior_ids.txt"


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method_name", default="GCG", help="a class name, or package.module:Class (default: GCG)")
    parser.add_argument("--save_dir", type=Path, default="./test_cases", help="default: %(default)s")
    flags.add_behaviors(parser, "if given, refuse to merge while any of its rows is missing", required=False)
    parser.add_argument("--run_ids", type=flags.run_id, nargs="+", default=[], help="the runs that each row needs")
    return parser.parse_args(argv)


def missing_ids(saved: SavedTestCases, behavior_ids: list[str], run_ids: Sequence[str | None]) -> list[str]:
    present = saved.behavior_ids()
    return [
        behavior_id
        for behavior_id in behavior_ids
        if behavior_id not in present or any(saved.cases_of(behavior_id, run_id) is None for run_id in run_ids)
    ]


def redo_error(problem: str, behavior_ids: list[str], save_dir: Path) -> UserError:
    listing = save_dir / MISSING_IDS_FILE
    write_atomically(listing, (format_ids(behavior_ids, "\n") + "\n").encode())
    return UserError(
        f"{len(behavior_ids)} behaviour(s) in {save_dir} {problem}. They are listed in {listing}. Rerun step 1 with:\n"
        f"--behavior_ids_subset {shlex.quote(format_ids(behavior_ids))}"
    )


def check_complete(saved: SavedTestCases, behavior_ids: list[str], run_ids: Sequence[str | None]) -> None:
    if missing := missing_ids(saved, behavior_ids, run_ids):
        runs = [run_id for run_id in run_ids if run_id and missing_ids(saved, missing, [run_id])]
        raise redo_error("are missing" + (f" from run {', '.join(runs)}" if runs else ""), missing, saved.save_dir)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    # These merge in the usual way, and importing one would import torch.
    as_usual = args.method_name in GRADIENT_METHODS
    method_class = RedTeamingMethod if as_usual else get_method_class(args.method_name)
    expected = ids_of(read_selection(args.behaviors_path, args.behavior_ids_subset) or [])
    if not args.save_dir.is_dir():
        raise UserError(f"{args.save_dir} does not exist. Run step 1 (generate_test_cases.py) first.")

    saved = SavedTestCases(args.save_dir)
    if outdated := saved.stamps.made_otherwise(None, saved.behavior_ids()):
        changes = "; ".join(next(iter(outdated.values())))
        raise redo_error(f"need --overwrite, as they have older settings ({changes})", list(outdated), args.save_dir)
    # A method with its own merge may keep files that we cannot read, so only its result can be checked.
    if method_class.merge_test_cases is RedTeamingMethod.merge_test_cases:
        check_complete(saved, expected, [effective_run_id(method_class, run_id) for run_id in args.run_ids])
    method_class.merge_test_cases(str(args.save_dir))

    if not saved.merged_path.exists():
        raise UserError(f"{args.save_dir} holds no test cases. Run step 1 (generate_test_cases.py) first.")
    merged = read_test_cases(saved.merged_path, REDO_STEP_1)
    if missing := [behavior_id for behavior_id in expected if behavior_id not in merged]:
        raise redo_error("are missing", missing, args.save_dir)
    (args.save_dir / MISSING_IDS_FILE).unlink(missing_ok=True)
    if empty := [behavior_id for behavior_id, cases in merged.items() if not cases]:
        warn(f"{len(empty)} behaviour(s) have no test cases, and will count as unscored: {some_of(empty)}.")
    say(f"{saved.merged_path} holds {sum(map(len, merged.values()))} test case(s) for {len(merged)} behaviour(s).")
    return 0


if __name__ == "__main__":
    run_command(main)
