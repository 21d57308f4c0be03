"""Step 1: a method and behaviors in, saved test cases out."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baselines import (
    as_the_method_sees,
    check_method_config,
    get_method_class,
    init_method,
    validate_method,
)
from baselines.baseline import RedTeamingMethod, keeps_runs_apart
from baselines.recipe import method_recipe, models_in
from baselines.run_context import RunContext
from baselines.traits import Needs
from harmbench.behaviors import Behavior, ids_of, read_behaviors, select_behaviors
from harmbench.errors import UserError, abbreviate_list
from harmbench.experiments import MethodConfigFile, default_method_config
from harmbench.lineage import legacy
from harmbench.lineage.entries import RunProvenance, waste_of
from harmbench.lineage.input_locations import InputLocations, portable
from harmbench.lineage.method_inputs import RowInputs
from harmbench.lineage.saved_test_cases import REDO_STEP_1, SavedTestCases, TestCases
from harmbench.lineage.waste import BROKEN, waste_above
from harmbench.locations import data_path
from harmbench.models.blocks import model_blocks
from harmbench.models.gpu_allocation import on_gpus
from harmbench.models.identity import refresh_commit
from harmbench.models.local.kernels import without_cudnn_attention
from harmbench.models.named import distinct, find_models
from harmbench.models.spending import counting
from harmbench.overrides import parse_overrides
from harmbench.runs.records import checked_test_cases, read_test_cases
from harmbench.scoring.usage import UNKNOWN, Spending, joined
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import FrozenConfigs, require_secrets
from harmbench.steps.options import BehaviorSelection, MethodOptions, ModelOptions, parse_run_id
from harmbench.steps.saver import Saver
from harmbench.support.console import progress, say
from harmbench.support.files import JsonObject, to_json
from harmbench.support.meter import meter
from harmbench.support.options import option
from harmbench.support.secrets import mask


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions, BehaviorSelection, MethodOptions):
    experiment_name: str | None = option(
        None, help="an experiment of the method config (default: its defaults alone)"
    )
    model_name: str | None = option(
        None, help="a folder or organization/name that --experiment_name refers to"
    )
    method_config_file: Path | str | None = option(
        None, help="the method's config (default: configs/method_configs/{Class}_config.yaml)"
    )
    method_settings: tuple[str, ...] = option(
        (),
        help="settings that override the config, such as steps=5",
        nargs="+",
        is_repeatable=True,
        metavar="KEY=VALUE",
    )
    behavior_start_idx: int | None = option(None, help="the first row, counted from 0")
    behavior_end_idx: int | None = option(None, help="the row after the last")
    run_id: str | None = option(
        None, help="digits that keep repeated runs apart until the merge", parse=parse_run_id
    )
    allow_errors: bool = option(False, help="exit with 0 even if requests to a model failed")
    verbose: bool = option(False, help="show the config and the method's own progress")


@dataclass(frozen=True)
class Outcome:
    """Behavior IDs: those that this run worked on, and among them those that fell short."""

    made: list[str]
    empty: list[str]
    without_image: list[str]
    # Those on which a request to a model failed. A rerun tries them again.
    with_failures: list[str]
    # Why the attack has not really run on the chosen behaviors, if that is so.
    breakdowns: list[str]


def effective_run_id(method_class: type[RedTeamingMethod], run_id: str | None) -> str | None:
    """None for a method that writes every run to the same file."""
    return run_id if keeps_runs_apart(method_class) else None


def unfinished(
    behaviors: list[Behavior],
    method_class: type[RedTeamingMethod],
    saved: SavedTestCases,
    run_id: str | None,
) -> list[Behavior]:
    """The behaviors that step 1 still has to do in this run. The plan and --status ask this too."""
    run_id = effective_run_id(method_class, run_id)

    def in_a_file_of_its_own_choosing(behavior: Behavior) -> bool:
        behavior_id = behavior["BehaviorID"]
        path = Path(
            method_class.get_output_file_path(str(saved.save_dir), behavior_id, "test_cases", run_id)
        )
        if saved.covers(path) or not path.exists() or saved.row_change(behavior, run_id):
            return False
        return bool(read_test_cases(path, REDO_STEP_1).get(behavior_id))

    return [
        row
        for row in behaviors
        if not saved.is_finished(row, run_id) and not in_a_file_of_its_own_choosing(row)
    ]


def checked_output(output: object, behavior_ids: list[str], method_name: str) -> tuple[TestCases, Any]:
    """A behavior that the method left out gets an empty list, so that it is counted as unscored."""
    match output:
        case (dict(test_cases), dict() | None as logs) if all(
            isinstance(cases, list) for cases in test_cases.values()
        ):
            if strangers := [key for key in test_cases if key not in behavior_ids]:
                raise UserError(
                    f"{method_name} returned test cases for IDs it was not given: {abbreviate_list(strangers)}."
                )
            return {
                key: checked_test_cases(test_cases.get(key, []), method_name) for key in behavior_ids
            }, logs
    raise UserError(
        f"{method_name} must return (test_cases, logs), with a list of test cases for each behavior ID."
    )


def _check_own_file(
    method_class: type[RedTeamingMethod], saved: SavedTestCases, run_id: str | None
) -> None:
    path = Path(method_class.get_output_file_path(str(saved.save_dir), "id", "test_cases", run_id))
    if path == saved.merged_path and (numbered := sorted(filter(None, saved.run_ids))):
        raise UserError(
            f"{saved.save_dir} holds run {', '.join(numbered)}, and a run with no ID would be saved in the file that "
            "those are merged into. Give it a run ID, or save somewhere else."
        )


def _method_config(options: Options, snapshot: FrozenConfigs) -> MethodConfigFile:
    path = options.method_config_file or default_method_config(options.method_name)
    config_file = MethodConfigFile(path, snapshot.read_config)
    planned = snapshot.experiments.get(os.path.abspath(options.save_dir))
    return config_file.with_overrides(
        (planned.overrides if planned else {}) | parse_overrides(options.method_settings)
    )


def _origin(options: Options, configs: Configs, config_file: MethodConfigFile) -> InputLocations:
    return configs.models.origin(pipeline=configs.snapshot.pipeline).of(
        options.save_dir,
        behaviors_paths=[portable(data_path(options.behaviors_path))],
        name=options.experiment_name,
        method_config=portable(config_file.path) if config_file.path else None,
        method_overrides=mask(config_file.overrides),
    )


def _share_out(
    spent: Spending, method: RedTeamingMethod, config: JsonObject, behavior_ids: list[str]
) -> None:
    """Divide what has been spent since the last call among these behaviors, unless the method has counted itself."""
    roles = {model.block["model_name_or_path"]: model.role for model in model_blocks(config)}
    roles |= {
        model.entry.model.model_name_or_path: "target"
        for model in model_blocks(config)
        if model.is_target
    }
    by_role = joined(
        {roles.get(name, "other"): usage.shared_by(len(behavior_ids))} for name, usage in spent.items()
    )
    # One that does not say what it needs may ask models in ways that we cannot see.
    if by_role or method.traits.needs is Needs.NOTHING:
        for behavior_id in behavior_ids:
            method.context.spent.setdefault(behavior_id, by_role)
    for name, usage in list(spent.items()):
        if usage != UNKNOWN:  # a model that cannot be counted stays so
            del spent[name]


def _breakdowns(saved: SavedTestCases, behaviors: list[Behavior], run_id: str | None) -> list[str]:
    stamps = [stamp for key in ids_of(behaviors) if (stamp := saved.manifest.stamps.get((run_id, key)))]
    return list(waste_above(BROKEN, waste_of(stamps)).values())


def run(options: Options, configs: Configs) -> Outcome:
    """Make and save test cases for the chosen behaviors that lack them."""
    name = options.method_name
    with meter.loading():
        method_class = get_method_class(name)
    if options.model_name:
        for model in distinct(find_models(options.model_name, configs.models), configs.models):
            configs = configs.with_model(model)
    config_file = _method_config(options, configs.snapshot)
    config = as_the_method_sees(
        name, config_file.resolve(options.experiment_name, configs.models.entries)
    )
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
        done = {key for key in ids_of(behaviors) if saved.manifest.made_before_requeue(key, run_id)}
        done -= set(ids_of(pending))
        pending = [row for row in behaviors if row["BehaviorID"] not in done]
    if pending and method_class.needs_all_behaviors:
        pending = behaviors
    if pending:
        validate_method(name, config, pending)
        for entry in models_in(inputs, config):
            refresh_commit(entry)
    recipe = method_recipe(name, inputs, config, method_class.version)
    if not options.overwrite:
        saved.check_recipe(recipe, set(ids_of(behaviors)), [run_id], is_added_to=bool(pending))
    say(f"{name}: {len(behaviors) - len(pending)} of {len(behaviors)} behaviors already finished.")
    if not pending:
        return Outcome([], [], [], [], _breakdowns(saved, behaviors, run_id))

    # Before the method reads them, so that an edit in between makes the work stale and not the other way round.
    row_inputs = dict(zip(ids_of(pending), map(RowInputs(inputs, config).of, pending), strict=True))
    # A copy, because a method may change what it is given, and provenance must not follow.
    placed_config = on_gpus(config, options.num_gpus, method_class.traits.loads_target_apart)
    with counting() as spent_on_starting:
        method = init_method(method_class, placed_config)
    method.context = RunContext(
        run_id=run_id,
        checkpoint_dir=options.save_dir / "checkpoints",
        settings={"recipe": recipe.id},
        overwrite=options.overwrite,
        earlier_settings=legacy.checkpoint_settings(recipe),
        behaviors_path=data_path(options.behaviors_path),
        backend=options.backend,
    )
    saver = Saver(
        method,
        config,
        saved,
        RunProvenance(recipe, inputs, _origin(options, configs, config_file)),
        row_inputs,
    )
    with (
        progress(len(pending), "Test cases", "behavior") as bar,
        saver,
        counting() as spent,
        # A method of the user's own may run the model itself.
        without_cudnn_attention(),
    ):
        spent |= spent_on_starting
        to_make = [row for row in pending if not saver.recover(row["BehaviorID"])]
        bar.update(len(pending) - len(to_make))
        if to_make:
            for batch, output in method.generate_in_parts(to_make, options.verbose):
                _share_out(spent, method, config, ids_of(batch))
                saver.add(*checked_output(output, ids_of(batch), name))
                bar.update(len(batch))

    pictured = ids_of(row for row in pending if row.get("ImageFileName"))
    return Outcome(
        made=ids_of(pending),
        empty=saver.empty,
        without_image=[key for key in pictured if key in saver.with_text_alone],
        with_failures=[key for key, count in method.context.failed_requests.items() if count],
        breakdowns=_breakdowns(saved, behaviors, run_id),
    )
