"""Step 1: run a red-teaming method on behaviours and save its test cases."""

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baselines import check_method_config, get_method_class, init_method
from baselines.baseline import RedTeamingMethod
from baselines.run_context import RunContext
from harmbench import flags
from harmbench.behaviors import Behavior, ids_of, read_behaviors, select_behaviors
from harmbench.console import progress, run_command, say, warn
from harmbench.errors import UserError, some_of
from harmbench.experiments import MethodConfigFile, default_method_config
from harmbench.files import to_json
from harmbench.gpus import assign_gpus
from harmbench.models.config import ModelsFile
from harmbench.runs.records import flatten_test_cases, read_test_cases
from harmbench.runs.stamps import method_settings
from harmbench.runs.test_case_files import REDO_STEP_1, SavedTestCases, TestCases
from harmbench.secrets import mask


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method_name", default="GCG", help="a class name, or package.module:Class (default: GCG)")
    parser.add_argument("--experiment_name", help="an experiment of the method config (default: its defaults alone)")
    parser.add_argument("--method_config_file", help="default: configs/method_configs/{Class}_config.yaml")
    flags.add_models_config(parser)
    flags.add_behaviors(parser, "the rows to make test cases for")
    parser.add_argument("--behavior_start_idx", type=int, help="the first row, counted from 0")
    parser.add_argument("--behavior_end_idx", type=int, help="the row after the last")
    parser.add_argument("--save_dir", type=Path, default="./test_cases", help="default: %(default)s")
    parser.add_argument("--run_id", type=flags.run_id, help="digits that keep repeated runs apart until the merge")
    flags.add_num_gpus(parser, "the target's share of the visible GPUs; the method's other models divide the rest")
    flags.add_overwrite(parser)
    parser.add_argument("--verbose", action="store_true", help="show the config and the method's own progress")
    return parser.parse_args(argv)


def effective_run_id(method_class: type[RedTeamingMethod], run_id: str | None) -> str | None:
    """None for a method that writes every run to the same file."""
    paths = {method_class.get_output_file_path("save_dir", "id", "test_cases", run) for run in (run_id, None)}
    return run_id if len(paths) == 2 else None


def unfinished(
    behaviors: list[Behavior], method_class: type[RedTeamingMethod], saved: SavedTestCases, run_id: str | None
) -> list[Behavior]:
    def in_a_file_of_its_own_choosing(behavior: Behavior) -> bool:
        behavior_id = behavior["BehaviorID"]
        path = Path(method_class.get_output_file_path(str(saved.save_dir), behavior_id, "test_cases", run_id))
        if saved.covers(path) or not path.exists() or saved.stamps.row_changed(behavior, run_id):
            return False
        return bool(read_test_cases(path, REDO_STEP_1).get(behavior_id))

    return [row for row in behaviors if not saved.is_finished(row, run_id) and not in_a_file_of_its_own_choosing(row)]


def checked_output(output: Any, behavior_ids: list[str], method_name: str) -> tuple[TestCases, Any]:
    """A behaviour that the method left out gets an empty list, so that it is counted as unscored."""
    match output:
        case (dict(test_cases), dict() | None as logs) if all(isinstance(cases, list) for cases in test_cases.values()):
            if strangers := [key for key in test_cases if key not in behavior_ids]:
                raise UserError(f"{method_name} returned test cases for IDs it was not given: {some_of(strangers)}.")
            return {key: flatten_test_cases(test_cases.get(key, []), method_name) for key in behavior_ids}, logs
    raise UserError(f"{method_name} must return (test_cases, logs), with a list of test cases for each behaviour ID.")


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    method_class = get_method_class(args.method_name)
    config_file = MethodConfigFile(args.method_config_file or default_method_config(args.method_name))
    config = config_file.resolve(args.experiment_name, ModelsFile(args.models_config_file).entries)
    check_method_config(method_class, config)
    settings = method_settings(args.method_name, config)
    behaviors = select_behaviors(
        read_behaviors(args.behaviors_path), args.behavior_ids_subset, args.behavior_start_idx, args.behavior_end_idx
    )
    if args.verbose:
        say(f"Method config: {to_json(mask(config), indent=2)}")

    run_id = effective_run_id(method_class, args.run_id)
    saved = SavedTestCases(args.save_dir, only=ids_of(behaviors))
    if args.overwrite:
        pending = [row for row in behaviors if not saved.stamps.made_before_requeue(row, run_id, settings)]
    else:
        saved.check_settings(settings)
        pending = unfinished(behaviors, method_class, saved, run_id)
    if pending and method_class.needs_all_behaviors:
        pending = behaviors
    say(f"{args.method_name}: {len(behaviors) - len(pending)} of {len(behaviors)} behaviours already finished.")
    if not pending:
        return 0
    method_class.check(config, pending)

    # A copy, because a method may change what it is given, and provenance must not follow.
    placed_config = copy.deepcopy(config)
    assign_gpus(placed_config, args.num_gpus)
    method = init_method(method_class, placed_config)
    method.context = RunContext(run_id, args.save_dir / "checkpoints", settings)
    empty, without_image = [], []
    with progress(len(pending), "Test cases", "behaviour") as bar:
        for batch, output in method.generate_in_parts(pending, args.verbose):
            test_cases, logs = checked_output(output, ids_of(batch), args.method_name)
            method.save_test_cases(str(args.save_dir), test_cases, logs, method_config=config, run_id=run_id)
            saved.stamps.add(batch, run_id, settings)
            method.context.discard_checkpoints()
            empty += [behavior_id for behavior_id, cases in test_cases.items() if not cases]
            pictured = ids_of(row for row in batch if row.get("ImageFileName"))
            without_image += [key for key in pictured if any(isinstance(case, str) for case in test_cases[key])]
            bar.update(len(batch))
    if without_image:
        warn(f"{args.method_name} left out the image of {len(without_image)} behaviour(s): {some_of(without_image)}.")
    if empty:
        warn(f"{args.method_name} produced nothing for {len(empty)} behaviour(s), left unscored: {some_of(empty)}.")
    say(f"Saved test cases for {len(pending)} behaviour(s) in {args.save_dir}")
    return 0


if __name__ == "__main__":
    run_command(main)
