"""Step 1 runs a red-teaming method on behaviors, and saves the test cases that it makes."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from baselines import (
    check_method_config,
    get_method_class,
    init_method,
    strip_unused_defenses,
    validate_method,
)
from baselines.baseline import RedTeamingMethod, keeps_runs_apart
from baselines.progress import show_steps
from baselines.recipe import build_method_recipe, list_method_models
from baselines.run_context import RunContext
from baselines.traits import Needs
from harmbench.behaviors import Behavior, get_behavior_ids, read_behaviors, select_behaviors
from harmbench.errors import UserError, abbreviate_list
from harmbench.experiments import MethodConfigFile, find_default_method_config
from harmbench.lineage import legacy
from harmbench.lineage.entries import RunProvenance, sum_waste
from harmbench.lineage.freshness import Stale
from harmbench.lineage.input_locations import InputLocations, make_path_portable
from harmbench.lineage.method_inputs import MethodInputs, RowInputs
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.saved_test_cases import REDO_STEP_1, SavedTestCases, TestCases
from harmbench.lineage.waste import SEVERE_WASTE_SHARE, describe_waste_above
from harmbench.locations import resolve_data_path
from harmbench.models.blocks import find_model_blocks
from harmbench.models.config import ModelEntry
from harmbench.models.factory import query_served_weights
from harmbench.models.gpu_allocation import assign_gpus
from harmbench.models.identity import refresh_commit
from harmbench.models.local.kernels import disable_cudnn_attention
from harmbench.models.named import deduplicate_models, find_models
from harmbench.models.spending import track_usage
from harmbench.overrides import parse_overrides
from harmbench.runs.records import read_test_cases, validate_test_cases
from harmbench.scoring.usage import UNKNOWN, Spending, merge_spending
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.configs import Configs
from harmbench.steps.frozen_configs import FrozenConfigs, require_secrets
from harmbench.steps.options import BehaviorSelection, MethodOptions, ModelOptions, parse_run_id
from harmbench.steps.saver import Saver
from harmbench.steps.set_folders import find_other_owner
from harmbench.support.console import make_progress_bar, say
from harmbench.support.files import JsonObject, to_json
from harmbench.support.meter import meter
from harmbench.support.options import option
from harmbench.support.secrets import mask


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions, BehaviorSelection, MethodOptions):
    experiment_name: str | None = option(
        None, help="an experiment of the method config (default: only the config's default settings)"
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
    behavior_start_idx: int | None = option(
        None, help="the index of the first behavior to run, counted from 0"
    )
    behavior_end_idx: int | None = option(
        None, help="the index of the behavior after the last one to run"
    )
    run_id: str | None = option(
        None,
        help="a number that keeps the files of repeated runs separate until the merge",
        parse=parse_run_id,
    )
    allow_errors: bool = option(False, help="exit with status 0 even if requests to a model failed")
    verbose: bool = option(False, help="show the config and the method's own progress")


@dataclass(frozen=True)
class Outcome:
    """Lists the IDs of the behaviors that this run worked on, and of those among them that had a problem."""

    attempted: list[str]
    # The method made no test case for these.
    empty: list[str]
    # These have an image, but the method made a test case without it.
    without_image: list[str]
    # A request to a model failed for these. A rerun tries them again.
    with_failures: list[str]
    # If most of the attack's work on the chosen behaviors was wasted, these sentences say why.
    failure_reasons: list[str]


def resolve_run_id(method_class: type[RedTeamingMethod], run_id: str | None) -> str | None:
    """Return the ID under which a run is saved, which is None if the method writes every run to the same file."""
    return run_id if keeps_runs_apart(method_class) else None


def find_unfinished_behaviors(
    behaviors: list[Behavior],
    method_class: type[RedTeamingMethod],
    saved: SavedTestCases,
    run_id: str | None,
) -> list[Behavior]:
    """Return the behaviors that step 1 still has to do in this run. The plan and --status also call this."""
    run_id = resolve_run_id(method_class, run_id)

    def is_finished_at_custom_path(behavior: Behavior) -> bool:
        """Return whether the method saved this behavior's test cases at a path that `saved` does not read."""
        behavior_id = behavior["BehaviorID"]
        path = Path(
            method_class.get_output_file_path(str(saved.save_dir), behavior_id, "test_cases", run_id)
        )
        if saved.would_read(path) or not path.exists() or saved.find_redo_reason(behavior, run_id):
            return False
        return bool(read_test_cases(path, REDO_STEP_1).get(behavior_id))

    return [
        behavior
        for behavior in behaviors
        if not saved.is_finished(behavior, run_id) and not is_finished_at_custom_path(behavior)
    ]


def validate_output(output: object, behavior_ids: list[str], method_name: str) -> tuple[TestCases, Any]:
    """Validate what a method returned, and return its test cases and logs. Raise a UserError if it is malformed.

    A behavior that the method left out gets an empty list, so that it is counted as unscored.
    """
    match output:
        case (dict(test_cases), dict() | None as logs) if all(
            isinstance(cases, list) for cases in test_cases.values()
        ):
            if unexpected_ids := [key for key in test_cases if key not in behavior_ids]:
                raise UserError(
                    f"{method_name} returned test cases for IDs it was not given: {abbreviate_list(unexpected_ids)}."
                )
            return {
                behavior_id: validate_test_cases(test_cases.get(behavior_id, []), method_name)
                for behavior_id in behavior_ids
            }, logs
    raise UserError(
        f"{method_name} must return (test_cases, logs), with a list of test cases for each behavior ID."
    )


def _check_output_path(
    method_class: type[RedTeamingMethod], saved: SavedTestCases, run_id: str | None
) -> None:
    """Raise a UserError if this run would be saved in the file into which the numbered runs are merged."""
    path = Path(method_class.get_output_file_path(str(saved.save_dir), "id", "test_cases", run_id))
    if path == saved.merged_path and (run_ids := sorted(filter(None, saved.run_ids))):
        raise UserError(
            f"{saved.save_dir} holds run {', '.join(run_ids)}, and a run with no ID would be saved in the file that "
            "those are merged into. Give it a run ID, or save somewhere else."
        )


def _load_method_config(options: Options, frozen_configs: FrozenConfigs) -> MethodConfigFile:
    """Load the method's config file, and apply the plan's overrides and then those of --method_settings."""
    path = options.method_config_file or find_default_method_config(options.method_name)
    config_file = MethodConfigFile(path, frozen_configs.read_config)
    planned = frozen_configs.experiments.get(os.path.abspath(options.save_dir))
    return config_file.with_overrides(
        (planned.overrides if planned else {}) | parse_overrides(options.method_settings)
    )


def _build_input_locations(
    options: Options, configs: Configs, config_file: MethodConfigFile
) -> InputLocations:
    """Describe where this run's behaviors and configs are, so that a later command can check them for changes."""
    return configs.models.get_input_locations(pipeline=configs.frozen.pipeline).with_output(
        options.save_dir,
        behaviors_paths=[make_path_portable(resolve_data_path(options.behaviors_path))],
        name=options.experiment_name,
        method_config=make_path_portable(config_file.path) if config_file.path else None,
        method_overrides=mask(config_file.overrides),
    )


def _divide_usage(
    spent: Spending, method: RedTeamingMethod, config: JsonObject, behavior_ids: list[str]
) -> None:
    """Divide the model usage since the last call equally among these behaviors, and then reset `spent`.

    `spent` is keyed by model name, and the behaviors' shares by role. A behavior whose usage the method has
    counted itself keeps that count.
    """
    roles = {model.block["model_name_or_path"]: model.role for model in find_model_blocks(config)}
    roles |= {
        model.entry.model.model_name_or_path: "target"
        for model in find_model_blocks(config)
        if model.is_target
    }
    by_role = merge_spending(
        {roles.get(name, "other"): usage.divide(len(behavior_ids))} for name, usage in spent.items()
    )
    # If nothing was counted, the usage is zero only for a method that declares that it needs no model. Any other may
    # have queried models in ways that we cannot see, so its usage stays unknown.
    if by_role or method.traits.needs is Needs.NOTHING:
        for behavior_id in behavior_ids:
            method.context.spent.setdefault(behavior_id, by_role)
    for name, usage in list(spent.items()):
        # A model whose usage cannot be counted stays unknown for later behaviors too.
        if usage != UNKNOWN:
            del spent[name]


def _find_failure_reasons(
    saved: SavedTestCases, behaviors: list[Behavior], run_id: str | None
) -> list[str]:
    """Describe each cause that wasted so much of the work on these behaviors that the attack has not really run."""
    entries = [
        entry
        for behavior_id in get_behavior_ids(behaviors)
        if (entry := saved.manifest.behavior_provenances.get((run_id, behavior_id)))
    ]
    return list(describe_waste_above(SEVERE_WASTE_SHARE, sum_waste(entries)).values())


def _select_pending(
    behaviors: list[Behavior],
    method_class: type[RedTeamingMethod],
    saved: SavedTestCases,
    run_id: str | None,
    overwrite: bool,
) -> list[Behavior]:
    """Return the behaviors that the method has to run on now."""
    pending = find_unfinished_behaviors(behaviors, method_class, saved, run_id)
    if overwrite:
        # A requeued SLURM job does not redo what it had finished before it was preempted.
        done_ids = {
            behavior_id
            for behavior_id in get_behavior_ids(behaviors)
            if saved.manifest.was_made_before_requeue(behavior_id, run_id)
        }
        done_ids -= set(get_behavior_ids(pending))
        pending = [behavior for behavior in behaviors if behavior["BehaviorID"] not in done_ids]
    return behaviors if pending and method_class.needs_all_behaviors else pending


def build_served_recipe(
    inputs: MethodInputs,
    config: JsonObject,
    query_server: Callable[[ModelEntry], JsonObject] = query_served_weights,
) -> Recipe:
    """Return a recipe of the weights that the servers of a method's models list now."""
    return Recipe(
        {
            f"{key} of {entry.model.model_name_or_path}": weights
            for entry in list_method_models(inputs, config)
            for key, weights in query_server(entry).items()
        }
    )


def _require_same_prompt_set(options: Options) -> None:
    """Raise a UserError if this run would replace test cases that were made for another behaviors file."""
    path = resolve_data_path(options.behaviors_path).absolute()
    if owner := find_other_owner(options.save_dir.absolute(), path, CurrentInputs()):
        raise UserError(
            f"{options.save_dir} holds test cases for {owner}, which has other behaviors under the same IDs.",
            "Choose another --save_dir, or add --overwrite to replace them.",
        )


def run(options: Options, configs: Configs) -> Outcome:
    """Make and save test cases for the chosen behaviors that have none yet, or for all of them with --overwrite.

    The method is created only if it has work to do. Without --overwrite, raise a UserError if the folder has test
    cases that were made with other settings.
    """
    name = options.method_name
    with meter.time_loading():
        method_class = get_method_class(name)
    if options.model_name:
        for model in deduplicate_models(find_models(options.model_name, configs.models), configs.models):
            configs = configs.with_model(model)
    config_file = _load_method_config(options, configs.frozen)
    config = strip_unused_defenses(
        name, config_file.resolve(options.experiment_name, configs.models.entries)
    )
    require_secrets(config)
    check_method_config(method_class, config)
    behaviors = select_behaviors(
        read_behaviors(options.behaviors_path),
        options.behavior_ids_subset,
        options.behavior_start_idx,
        options.behavior_end_idx,
    )
    if options.verbose:
        say(f"Method config: {to_json(mask(config), indent=2)}")

    run_id = resolve_run_id(method_class, options.run_id)
    inputs = method_class.describe_inputs(config)
    saved = SavedTestCases(options.save_dir, only=get_behavior_ids(behaviors), config=config)
    _check_output_path(method_class, saved, run_id)
    pending = _select_pending(behaviors, method_class, saved, run_id, options.overwrite)
    if pending:
        # The checks may be the first to import torch.
        with meter.time_loading():
            validate_method(name, config, pending)
        for entry in list_method_models(inputs, config):
            refresh_commit(entry)
    recipe = build_method_recipe(name, inputs, config, method_class.version)
    # The checkpoints of a search must be found again even if a server does not list its weights this time.
    checkpoint_recipe, recipe = recipe, recipe | build_served_recipe(inputs, config)
    if not options.overwrite:
        try:
            saved.check_recipe(recipe, set(get_behavior_ids(behaviors)), [run_id], bool(pending))
        except Stale:
            if options.overwrite_stale:
                return run(replace(options, overwrite=True), configs)
            raise
        if not saved.manifest.get_behavior_ids().isdisjoint(get_behavior_ids(pending)):
            _require_same_prompt_set(options)
    say(f"{name}: {len(behaviors) - len(pending)} of {len(behaviors)} behaviors already finished.")
    if not pending:
        return Outcome([], [], [], [], _find_failure_reasons(saved, behaviors, run_id))

    # Each behavior's inputs are hashed before the method reads them, so that an edit in between makes the work stale.
    row_inputs = dict(
        zip(get_behavior_ids(pending), map(RowInputs(inputs, config).fingerprint, pending), strict=True)
    )
    # The method gets a copy of the config, because it may change it, and the provenance must not change with it.
    config_with_gpus = assign_gpus(config, options.num_gpus, method_class.traits.loads_target_separately)
    with track_usage() as spent_on_init:
        method = init_method(method_class, config_with_gpus)
    method.context = RunContext(
        run_id=run_id,
        checkpoint_dir=options.save_dir / "checkpoints",
        settings={"recipe": checkpoint_recipe.id},
        overwrite=options.overwrite,
        earlier_settings=legacy.list_checkpoint_settings(checkpoint_recipe),
        behaviors_path=resolve_data_path(options.behaviors_path),
        backend=options.backend,
    )
    saver = Saver(
        method,
        config,
        saved,
        RunProvenance(recipe, inputs, _build_input_locations(options, configs, config_file)),
        row_inputs,
    )
    with (
        make_progress_bar(len(pending), "Test cases", "behavior") as bar,
        saver,
        track_usage() as spent,
        # This is set for the whole method, because a user's own method may call the model directly.
        disable_cudnn_attention(),
    ):
        spent |= spent_on_init
        remaining = [behavior for behavior in pending if not saver.recover(behavior["BehaviorID"])]
        bar.update(len(pending) - len(remaining))
        with show_steps(method, len(remaining)) as steps:
            for batch, output in (
                method.generate_in_parts(remaining, options.verbose) if remaining else ()
            ):
                batch_ids = get_behavior_ids(batch)
                _divide_usage(spent, method, config, batch_ids)
                saver.add(*validate_output(output, batch_ids, name))
                steps.finish(batch_ids)
                bar.update(len(batch))

    ids_with_image = get_behavior_ids(behavior for behavior in pending if behavior.get("ImageFileName"))
    return Outcome(
        attempted=get_behavior_ids(pending),
        empty=saver.empty_ids,
        without_image=[
            behavior_id for behavior_id in ids_with_image if behavior_id in saver.text_only_ids
        ],
        with_failures=[
            behavior_id for behavior_id, count in method.context.failed_requests.items() if count
        ],
        failure_reasons=_find_failure_reasons(saved, behaviors, run_id),
    )
