"""Step 1: a method and behaviours in, saved test cases out."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baselines import QUERYING_METHODS, as_the_method_sees, check_method_config, get_method_class, init_method
from baselines.baseline import RedTeamingMethod, keeps_runs_apart
from baselines.recipe import method_recipe, models_in
from baselines.run_context import RunContext
from harmbench.behaviors import Behavior, ids_of, read_behaviors, select_behaviors
from harmbench.errors import UserError, some_of
from harmbench.experiments import MethodConfigFile, default_method_config
from harmbench.locations import data_path
from harmbench.models.config import ModelsFile
from harmbench.models.gpus import assign_gpus
from harmbench.models.identity import refresh_commit
from harmbench.runs.method_inputs import RowInputs
from harmbench.runs.origin import Origin, portable
from harmbench.runs.records import flatten_test_cases, read_test_cases
from harmbench.runs.stamps import Making
from harmbench.runs.test_case_files import REDO_STEP_1, SavedTestCases, TestCases
from harmbench.steps.saver import Saver
from harmbench.steps.snapshot import Snapshot, require_secrets
from harmbench.support.console import progress, say
from harmbench.support.files import StrPath, to_json
from harmbench.support.meter import meter
from harmbench.support.secrets import mask


@dataclass(frozen=True)
class Options:
    method_name: str
    models: ModelsFile
    behaviors_path: StrPath
    save_dir: Path
    # Without an experiment, the method's defaults alone.
    experiment_name: str | None = None
    # Without a file, configs/method_configs/{Class}_config.yaml.
    method_config: MethodConfigFile | None = None
    behavior_ids_subset: str | None = None
    behavior_start_idx: int | None = None
    behavior_end_idx: int | None = None
    run_id: str | None = None
    num_gpus: int | None = None
    overwrite: bool = False
    verbose: bool = False
    snapshot: Snapshot = field(default_factory=Snapshot)


@dataclass(frozen=True)
class Outcome:
    """Behaviour IDs: those that this run worked on, and among them those that fell short."""

    made: list[str]
    empty: list[str]
    without_image: list[str]
    # Those on which a request to a model failed. A rerun tries them again.
    with_failures: list[str]


def effective_run_id(method_class: type[RedTeamingMethod], run_id: str | None) -> str | None:
    """None for a method that writes every run to the same file."""
    return run_id if keeps_runs_apart(method_class) else None


def unfinished(
    behaviors: list[Behavior], method_class: type[RedTeamingMethod], saved: SavedTestCases, run_id: str | None
) -> list[Behavior]:
    """The behaviours that step 1 still has to do in this run. The plan and --status ask this too."""
    run_id = effective_run_id(method_class, run_id)

    def in_a_file_of_its_own_choosing(behavior: Behavior) -> bool:
        behavior_id = behavior["BehaviorID"]
        path = Path(method_class.get_output_file_path(str(saved.save_dir), behavior_id, "test_cases", run_id))
        if saved.covers(path) or not path.exists() or saved.row_change(behavior, run_id):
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


def _check_own_file(method_class: type[RedTeamingMethod], saved: SavedTestCases, run_id: str | None) -> None:
    path = Path(method_class.get_output_file_path(str(saved.save_dir), "id", "test_cases", run_id))
    if path == saved.merged_path and (numbered := sorted(filter(None, saved.run_ids))):
        raise UserError(
            f"{saved.save_dir} holds run {', '.join(numbered)}, and a run with no ID would be saved in the file that "
            "those are merged into. Give it a run ID, or save somewhere else."
        )


def _origin(options: Options, config_file: MethodConfigFile) -> Origin:
    return options.models.origin(pipeline=options.snapshot.pipeline).of(
        options.save_dir,
        behaviors_paths=[portable(data_path(options.behaviors_path))],
        name=options.experiment_name,
        method_config=portable(config_file.path) if config_file.path else None,
        method_overrides=mask(config_file.overrides),
    )


def run(options: Options) -> Outcome:
    """Make and save test cases for the chosen behaviours that lack them."""
    name = options.method_name
    with meter.loading():
        method_class = get_method_class(name)
    config_file = options.method_config or MethodConfigFile(default_method_config(name), options.snapshot.read_config)
    config = as_the_method_sees(name, config_file.resolve(options.experiment_name, options.models.entries))
    require_secrets(config)
    check_method_config(method_class, config)
    rows = read_behaviors(options.behaviors_path)
    behaviors = select_behaviors(
        rows, options.behavior_ids_subset, options.behavior_start_idx, options.behavior_end_idx
    )
    if options.verbose:
        say(f"Method config: {to_json(mask(config), indent=2)}")

    run_id, inputs = effective_run_id(method_class, options.run_id), method_class.inputs(config)
    saved = SavedTestCases(options.save_dir, only=ids_of(behaviors), config=config)
    _check_own_file(method_class, saved, run_id)
    pending = unfinished(behaviors, method_class, saved, run_id)
    if options.overwrite:
        done = {key for key in ids_of(behaviors) if saved.stamps.made_before_requeue(key, run_id)} - set(
            ids_of(pending)
        )
        pending = [row for row in behaviors if row["BehaviorID"] not in done]
    if pending and method_class.needs_all_behaviors:
        pending = behaviors
    if pending:
        method_class.check(config, pending)
        for entry in models_in(inputs, config):
            refresh_commit(entry)
    # Format 1's test cases stay finished under a later algorithm, but nothing may be added to them.
    version = None if saved.stamps.are_format_1 and not pending else method_class.version
    recipe = method_recipe(name, inputs, config, version)
    if not options.overwrite:
        saved.check_recipe(recipe, set(ids_of(behaviors)), [run_id])
    say(f"{name}: {len(behaviors) - len(pending)} of {len(behaviors)} behaviours already finished.")
    if not pending:
        return Outcome([], [], [], [])

    # Before the method reads them, so that an edit in between makes the work stale and not the other way round.
    row_inputs = dict(zip(ids_of(pending), map(RowInputs(inputs, config).of, pending), strict=True))
    # A copy, because a method may change what it is given, and provenance must not follow.
    placed_config = copy.deepcopy(config)
    assign_gpus(placed_config, options.num_gpus, target_apart=name not in QUERYING_METHODS)
    method = init_method(method_class, placed_config)
    method.context = RunContext(
        run_id=run_id,
        checkpoint_dir=options.save_dir / "checkpoints",
        settings={"recipe": recipe.id},
        overwrite=options.overwrite,
        format_1_settings=recipe.as_format_1,
        behaviors_path=data_path(options.behaviors_path),
    )
    saver = Saver(method, config, saved, Making(recipe, inputs, _origin(options, config_file)), row_inputs)
    with progress(len(pending), "Test cases", "behaviour") as bar, saver:
        to_make = [row for row in pending if not saver.recover(row["BehaviorID"])]
        bar.update(len(pending) - len(to_make))
        if to_make:
            for batch, output in method.generate_in_parts(to_make, options.verbose):
                saver.add(*checked_output(output, ids_of(batch), name))
                bar.update(len(batch))

    pictured = ids_of(row for row in pending if row.get("ImageFileName"))
    return Outcome(
        made=ids_of(pending),
        empty=saver.empty,
        without_image=[key for key in pictured if key in saver.with_text_alone],
        with_failures=[key for key, count in method.context.failed_requests.items() if count],
    )
