"""Turns the grid into units of work, leaving out finished work. Planning reads files but changes none."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from baselines import get_traits
from baselines.budgets import explain_missing_curve
from baselines.traits import Needs
from harmbench.behaviors import format_ids, get_behavior_ids
from harmbench.errors import combine_problems
from harmbench.lineage.freshness import CURRENT, Freshness, Stale, pick_worst
from harmbench.lineage.record_file import RecordFile
from harmbench.lineage.saved_test_cases import SavedTestCases
from harmbench.models.config import ModelSpec
from harmbench.overrides import format_overrides
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.resources import ResourcePlanner
from harmbench.pipeline.skipping import find_skip
from harmbench.pipeline.units import Resources, Unit
from harmbench.runs.layout import Experiment, Step
from harmbench.steps import (
    evaluate_completions,
    generate_completions,
    generate_test_cases,
    merge_test_cases,
)
from harmbench.steps.any_step import SCRIPT_BY_STEP
from harmbench.steps.check import check_freshness, require_not_stale
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.earlier_cases import read_index
from harmbench.steps.merge_test_cases import find_missing_ids
from harmbench.support.files import JsonObject, digest
from harmbench.support.names import to_safe_name
from harmbench.support.secrets import to_storable

# These weights are relative to an ordinary chunk, which has weight 1. A joint search over all behaviors takes far
# longer, and its weight is multiplied by the number of its models.
_MERGE_WEIGHT = 0.05
_JOINT_SEARCH_WEIGHT = 25


@dataclass
class Plan:
    """Lists the units that a run has to do, and the cells that it skips or cannot continue."""

    # The first grid is that of the behaviors. With --safe_prompts, a second one measures over-refusal.
    grids: Sequence[Grid]
    # This maps each hash in a unit's `setup.loads` to its model, without any adapter.
    models_by_load: dict[str, ModelSpec] = field(default_factory=dict)
    # The units are sorted by step.
    units: list[Unit] = field(default_factory=list)
    # These are the cells that the run covers, whether or not they have work left.
    cells: list[Cell] = field(default_factory=list)
    # This maps each reason to the cells that were skipped for it, either entirely or in step 1 only.
    skipped: dict[str, list[Cell]] = field(default_factory=lambda: defaultdict(list))
    # These messages say why the units cannot run now. They stop a real run, and are warnings in a dry run.
    obstacles: list[str] = field(default_factory=list)
    # These are the results paths of the cells that a dry run shows but a real run would skip.
    dry_run_only: set[Path] = field(default_factory=set)
    # This maps a method's name to the reason why --budgets gives it no curve.
    without_curve: dict[str, str] = field(default_factory=dict)
    # This maps a cell's results path to the cell for its test cases at smaller budgets.
    curves: dict[Path, Cell] = field(default_factory=dict)
    # This maps a results path to the reason why its cell is stopped: continuing would mix old and new rows, or would
    # build on a stale input.
    conflicts: dict[Path, Freshness] = field(default_factory=dict)

    @property
    def grid(self) -> Grid:
        """The grid of the behaviors. Its configs, and its options for running the jobs, apply to the whole plan."""
        return self.grids[0]

    @property
    def config_errors(self) -> list[str]:
        return [error for grid in self.grids for error in grid.config_errors]

    @property
    def outputs(self) -> set[Path]:
        """The files and folders that the units write."""
        return {unit.output for unit in self.units}

    @cached_property
    def _steps_by_output(self) -> dict[Path, Step]:
        return {unit.output: unit.step for unit in self.units}

    def list_planned_steps(self, cell: Cell) -> list[Step]:
        """Return the steps in which a cell or its curve has work to do."""
        curve = self.curves.get(cell.results, cell)
        return [
            self._steps_by_output[output]
            for output in (*cell.outputs, *curve.outputs)
            if output in self._steps_by_output
        ]

    def list_grids_to_grade(self) -> list[Grid]:
        """Return the grids whose judge has work to do."""
        return list(
            dict.fromkeys(
                cell.grid for cell in self.cells if Step.LABELS in self.list_planned_steps(cell)
            )
        )

    def read_current_inputs(self) -> dict[Grid, CurrentInputs]:
        """Return a new view of each grid's inputs as they are now."""
        return {grid: grid.read_current_inputs() for grid in self.grids}

    def read_freshness(self, current_inputs: Mapping[Grid, CurrentInputs]) -> dict[Path, Freshness]:
        """Check whether each cell's last existing output is up to date. The keys are the results paths."""
        freshness = {}
        for cell in self.cells:
            outputs = {
                Step.LABELS: cell.results,
                Step.COMPLETIONS: cell.completions,
                Step.MERGE: cell.experiment.test_cases,
            }
            step = next((step for step, path in outputs.items() if path.exists()), Step.LABELS)
            freshness[cell.results] = pick_worst(
                check_freshness(step, outputs[step], cell.grid.behavior_ids, current_inputs[cell.grid]),
                self.conflicts.get(cell.results, CURRENT),
            )
        return freshness


class Chunk(NamedTuple):
    """Holds the consecutive behaviors that one unit of step 1 covers."""

    name: str
    behavior_ids: tuple[str, ...]
    # These are the options of step 1 that select the chunk.
    selection: JsonObject


class _Planner:
    """Adds the cells of one grid to a plan, one at a time.

    Most `_plan_...` methods add units to the plan and return their names, which the next step receives as `needs`. An
    empty tuple means that there is nothing to wait for.
    """

    def __init__(self, plan: Plan, grid: Grid) -> None:
        self._grid = grid
        self._options = grid.options
        self._steps = grid.steps
        self._current_inputs = grid.read_current_inputs()
        self._resource_planner = ResourcePlanner(grid, plan.models_by_load)
        self._plan = plan
        self._scope = digest([key for part in plan.grids for key in part.behavior_ids])
        self._last_test_case_units: dict[Experiment, tuple[str, ...]] = {}
        self._chunks_by_size: dict[int, list[Chunk]] = {}
        self._unit_name_by_output: dict[Path, str] = {}
        self._behavior_options: JsonObject = {
            "behaviors_path": grid.behaviors_path,
            "behavior_ids_subset": self._options.behavior_ids_subset,
        }
        self._common_options: JsonObject = {
            "models_config_file": grid.models.path.absolute(),
            "backend": self._options.backend,
            "overwrite": self._options.overwrite,
        }

    def add_cells(self) -> None:
        for cell in self._grid.cells:
            try:
                self._plan_cell(cell)
            except Stale as conflict:
                self._plan.conflicts[cell.results] = conflict.freshness
                self._plan.cells.append(cell)

    def _plan_cell(self, cell: Cell) -> None:
        needs: tuple[str, ...] = ()
        skip = find_skip(self._grid, cell, self._steps[0])
        shows_all_work = self._options.dry_run and self._steps[0] == Step.TEST_CASES
        stays_in_plan = skip and (shows_all_work or not skip.optional)
        if skip and stays_in_plan and skip.obstacle:
            self._plan.obstacles.append(skip.obstacle)
            if skip.optional:
                self._plan.dry_run_only.add(cell.results)
            skip = None
        if skip:
            self._plan.skipped[skip.reason].append(cell)
            uses_existing_test_cases = (
                skip.only_step_1 and self._options.step == "all" and cell.experiment.test_cases.exists()
            )
            if not uses_existing_test_cases:
                return
        elif {Step.TEST_CASES, Step.MERGE} & set(self._steps):
            if cell.experiment not in self._last_test_case_units:
                self._last_test_case_units[cell.experiment] = self._plan_test_cases(cell)
            needs = self._last_test_case_units[cell.experiment]
        if skip or self._steps[0] == Step.COMPLETIONS:
            require_not_stale(
                Step.MERGE, cell.experiment.test_cases, self._grid.behavior_ids, self._current_inputs
            )
        elif self._steps[0] == Step.LABELS:
            require_not_stale(
                Step.COMPLETIONS, cell.completions, self._grid.behavior_ids, self._current_inputs
            )
        self._plan_scoring(cell, needs)
        if self._options.budgets and not self._grid.judge.measures_refusal:
            self._plan_curve(cell, needs)
        self._plan.cells.append(cell)

    def _plan_scoring(self, cell: Cell, needs: tuple[str, ...]) -> None:
        if Step.COMPLETIONS in self._steps:
            needs = self._plan_completions(cell, needs)
        if Step.LABELS in self._steps:
            self._plan_results(cell, needs)

    def _plan_curve(self, cell: Cell, needs: tuple[str, ...]) -> None:
        """Plan steps 2 and 3 for the test cases that the cell's searches had found at smaller budgets.

        `needs` names the units that make the cell's final test cases.
        """
        if reason := explain_missing_curve(cell.method.class_name):
            self._plan.without_curve[cell.method_name] = reason
            return
        curve_cell = self._grid.make_curve_cell(cell)
        if (
            not needs
            and self._steps not in ((Step.TEST_CASES,), (Step.LABELS,))
            and not self._has_earlier_cases(cell)
        ):
            # The merge extracts the earlier test cases from the logs of step 1, so it has to run again.
            if not self._last_test_case_units.get(cell.experiment):
                self._last_test_case_units[cell.experiment] = self._plan_merge(
                    cell, self._grid.open_test_cases(cell), ()
                )
            needs = self._last_test_case_units[cell.experiment]
        if self._steps == (Step.LABELS,):
            answers = check_freshness(
                Step.COMPLETIONS, curve_cell.completions, self._grid.behavior_ids, self._current_inputs
            )
            if answers.kind in ("missing", "stale"):
                self._plan.without_curve[cell.method_name] = (
                    "its answers are missing or stale; run step 2"
                )
                return
        self._plan.curves[cell.results] = curve_cell
        self._plan_scoring(curve_cell, needs)

    def _has_earlier_cases(self, cell: Cell) -> bool:
        """Return whether test cases were already extracted for the requested budgets and behaviors."""
        index = read_index(cell.experiment.test_cases_dir)
        return bool(
            index
            and index.budgets == tuple(self._options.budgets)
            and index.covers(self._grid.behavior_ids)
        )

    def _name_experiment(self, experiment: Experiment) -> str:
        """Return the name that units and logs use for an experiment. It differs between the grids of one plan."""
        variant = "" if self._grid is self._plan.grid else experiment.variant
        return str(experiment.relative_folder / variant / experiment.own_prompts)

    def _get_log_folder(self, step: Step, experiment: Experiment) -> Path:
        return (
            self._options.base_log_dir.absolute()
            / SCRIPT_BY_STEP[step]
            / self._name_experiment(experiment)
        )

    def _add_unit(self, unit: Unit) -> tuple[str, ...]:
        self._plan.units.append(unit)
        return (unit.name,)

    def _plan_test_cases(self, cell: Cell) -> tuple[str, ...]:
        """Plan step 1 and the merge, and return the names of the units that step 2 has to wait for."""
        saved = self._grid.open_test_cases(cell)
        needs = self._plan_chunks(cell, saved) if Step.TEST_CASES in self._steps else ()
        if Step.MERGE not in self._steps:
            return needs
        run_ids = [run for run in cell.method.runs if run]
        is_complete = not needs and not find_missing_ids(saved, self._grid.behavior_ids, run_ids)
        if is_complete and not self._options.overwrite and saved.is_merged():
            return ()
        return self._plan_merge(cell, saved, needs)

    def _plan_merge(self, cell: Cell, saved: SavedTestCases, needs: tuple[str, ...]) -> tuple[str, ...]:
        experiment = cell.experiment
        has_curve = not (
            self._grid.judge.measures_refusal or explain_missing_curve(experiment.class_name)
        )
        options = merge_test_cases.Options(
            method_name=experiment.class_name,
            save_dir=saved.save_dir,
            run_ids=tuple(self._grid.choose_runs_to_merge(cell, saved)),
            budgets=tuple(self._options.budgets) if has_curve else (),
            **self._behavior_options,
        )
        return self._add_unit(
            Unit(
                # A merge that is already in the queue without these budgets does not do this one's work.
                name=" ".join(["merge", self._name_experiment(experiment), *map(str, options.budgets)]),
                scope=self._scope,
                setup=self._resource_planner.plan_merge(cell),
                options=options,
                weight=_MERGE_WEIGHT,
                needs=needs,
                log_path=Path(f"{self._get_log_folder(Step.MERGE, experiment)}.log"),
                output=saved.merged_path,
            )
        )

    def _build_step_1_options(self, cell: Cell, run_id: str | None) -> generate_test_cases.Options:
        method = cell.method
        config_path = self._grid.pipeline.find_method_config(method)
        return generate_test_cases.Options(
            method_name=method.class_name,
            experiment_name=cell.config_name,
            method_settings=tuple(format_overrides(cell.overrides)),
            model_name=self._grid.models.references.get(cell.model_name)
            if method.targets_each_model
            else None,
            method_config_file=config_path and config_path.absolute(),
            behaviors_path=self._grid.behaviors_path,
            save_dir=cell.experiment.test_cases_dir,
            run_id=run_id,
            num_gpus=cell.model.gpus if method.targets_each_model else None,
            verbose=self._options.verbose,
            overwrite_stale=self._options.overwrite_stale,
            allow_errors=Step.MERGE in self._steps,
            **self._common_options,
        )

    def _split_into_chunks(self, size: int) -> list[Chunk]:
        """Split the run's behaviors into chunks of this size. The result is cached."""
        if size not in self._chunks_by_size:
            self._chunks_by_size[size] = []
            for start in range(0, len(self._grid.behavior_ids), size):
                ids = self._grid.behavior_ids[start : start + size]
                selection: JsonObject = {
                    "behavior_start_idx": start,
                    "behavior_end_idx": start + len(ids),
                }
                if subset := self._options.behavior_ids_subset:
                    is_only_chunk = ids == self._grid.behavior_ids
                    selection = {"behavior_ids_subset": subset if is_only_chunk else format_ids(ids)}
                self._chunks_by_size[size].append(Chunk(f"start_idx_{start}", tuple(ids), selection))
        return self._chunks_by_size[size]

    def _must_redo_test_cases(self, cell: Cell, saved: SavedTestCases) -> bool:
        """Return whether the saved test cases have other settings. Without --overwrite_stale, raise Stale if so."""
        try:
            self._grid.check_method(cell, saved)
        except Stale:
            if self._options.overwrite_stale:
                return True
            raise
        return False

    def _plan_chunks(self, cell: Cell, saved: SavedTestCases) -> tuple[str, ...]:
        """Add a unit of step 1 for each run and chunk that has unfinished behaviors."""
        method, behaviors, config = (
            cell.method,
            self._grid.behaviors,
            self._grid.resolve_method_config(cell),
        )
        overwrite = self._options.overwrite or self._must_redo_test_cases(cell, saved)
        size = (
            len(behaviors)
            if method.behavior_chunk_size == "all_behaviors"
            else method.behavior_chunk_size
        )
        traits = get_traits(method.class_name)
        # `max_api_calls` limits each chunk separately, so chunks that have this limit cannot share a call.
        can_batch = traits.batches_chunks and config.get("max_api_calls") is None
        resources = self._resource_planner.plan_step_1(cell, config)
        kind = _build_timing_kind(cell, Step.TEST_CASES, config, traits.is_joint_search and size)
        log_folder = self._get_log_folder(Step.TEST_CASES, cell.experiment)
        experiment_path = self._name_experiment(cell.experiment)

        names: list[str] = []
        for run_id in method.runs:
            options = replace(self._build_step_1_options(cell, run_id), overwrite=overwrite)
            remaining = behaviors if overwrite else self._grid.list_unfinished(cell, saved, run_id)
            remaining_ids = set(get_behavior_ids(remaining))
            for chunk in self._split_into_chunks(size):
                if not (num_remaining := len(remaining_ids.intersection(chunk.behavior_ids))):
                    continue
                chunk_name = chunk.name + (f"_run_{run_id}" if run_id else "")
                unit = Unit(
                    name=f"test cases {experiment_path} {chunk_name}",
                    scope=self._scope,
                    setup=resources,
                    options=replace(options, **chunk.selection),
                    needs=(),
                    log_path=log_folder / f"{chunk_name}.log",
                    output=saved.save_dir,
                    kind=kind,
                    num_behaviors=len(chunk.behavior_ids) if traits.is_joint_search else num_remaining,
                    weight=_JOINT_SEARCH_WEIGHT * max(1, len(resources.loads))
                    if traits.is_joint_search
                    else 1.0,
                    behavior_ids=chunk.behavior_ids if can_batch else (),
                    is_long=traits.needs is Needs.GRADIENTS,
                )
                names += self._add_unit(unit)
        return tuple(names)

    def _plan_completions(self, cell: Cell, needs: tuple[str, ...]) -> tuple[str, ...]:
        completions = (
            None if self._options.overwrite else self._grid.open_completions(cell, with_inputs=not needs)
        )
        if (
            completions
            and completions.inputs
            and completions.is_finished()
            and not completions.can_verify_moved_server
        ):
            return ()
        options = generate_completions.Options(
            model_name=(self._grid.get_model_reference(cell.model_name),),
            test_cases_path=(cell.experiment.test_cases,),
            save_path=(cell.completions,),
            max_new_tokens=self._options.max_new_tokens,
            allow_errors=Step.LABELS in self._steps,
            # The path names the model, so answers with no provenance can be taken for its own.
            incremental_update=True,
            overwrite_stale=self._grid.overwrites_stale(cell, Step.COMPLETIONS),
            num_gpus=cell.model.gpus,
            **vars(self._options.sampling),
            **self._behavior_options,
            **self._common_options,
        )
        return self._add_cell_unit(
            self._resource_planner.plan_step_2(cell), cell, options, needs, completions
        )

    def _plan_results(self, cell: Cell, needs: tuple[str, ...]) -> None:
        results = (
            None if self._options.overwrite else self._grid.open_results(cell, with_inputs=not needs)
        )
        if results and results.inputs and results.is_finished():
            return
        options = evaluate_completions.Options(
            completions_path=(cell.completions,),
            save_path=(cell.results,),
            cls_path=self._grid.judge.name,
            overwrite_stale=self._grid.overwrites_stale(cell, Step.LABELS),
            num_tokens=self._options.num_tokens,
            as_baseline=self._options.as_baseline,
            include_advbench_metric=self._options.include_advbench_metric,
            num_gpus=self._grid.judge.entry.gpus,
            **self._behavior_options,
            **self._common_options,
        )
        self._add_cell_unit(self._resource_planner.step_3_resources, cell, options, needs, results)

    def _count_remaining_behaviors(self, existing: RecordFile[Any] | None) -> int:
        """Count the behaviors that have work left. `existing` is None if the file is being overwritten."""
        if existing and existing.inputs:
            return len({behavior_id for (behavior_id, _), _ in existing.list_pending()})
        return len(set(self._grid.behavior_ids).difference(existing.saved if existing else ()))

    def _add_cell_unit(
        self,
        resources: Resources,
        cell: Cell,
        options: generate_completions.Options | evaluate_completions.Options,
        needs: tuple[str, ...],
        existing: RecordFile[Any] | None,
    ) -> tuple[str, ...]:
        """Add the cell's unit of step 2 or 3, unless another unit already writes the same file."""
        step = resources.step
        [output] = options.save_path
        # Two method entries can name the same experiment.
        if output in self._unit_name_by_output:
            return (self._unit_name_by_output[output],)
        # Outputs for other token limits and judges are stored in subfolders, so the log's name includes those too.
        folder, *variant, _ = output.relative_to(cell.experiment.folder).parts
        label = ".".join([cell.model_name, *variant])
        samples = [self._options.samples] if self._options.is_sampled else []
        name = self._unit_name_by_output[output] = " ".join(
            [folder, str(cell.experiment.relative_folder), label, *(f"x{count}" for count in samples)]
        )
        return self._add_unit(
            Unit(
                name=name,
                scope=self._scope,
                setup=resources,
                options=options,
                needs=needs,
                log_path=self._get_log_folder(step, cell.experiment) / f"{to_safe_name(label)}.log",
                output=output,
                kind=_build_timing_kind(cell, step, label, self._options.backend, *samples),
                num_behaviors=self._count_remaining_behaviors(existing),
            )
        )


def make_plan(*grids: Grid) -> Plan:
    """List the units that the grids still need. Raise UserError if invalid configs leave no cell to run."""
    plan = Plan(grids)
    for grid in grids:
        _Planner(plan, grid).add_cells()
    # Step 3 is also sorted by model, so that a packed job grades few models and has few jobs to wait for.
    plan.units.sort(key=lambda unit: (unit.step, unit.output.name if unit.step == Step.LABELS else ""))
    if plan.config_errors and not plan.cells:
        raise combine_problems(plan.config_errors)
    return plan


def _build_timing_kind(cell: Cell, step: Step, *settings: object) -> str:
    """Return the key under which a unit's time is recorded. Only units with equal `settings` share a key."""
    return f"step {step} {cell.experiment.relative_folder} {digest(to_storable(settings))}"
