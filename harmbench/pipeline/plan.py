"""Turns the grid into units of work, leaving out finished work. Planning reads files and changes none."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from baselines import traits_of
from baselines.budgets import why_no_curve
from baselines.traits import Needs
from harmbench.behaviors import format_ids, ids_of
from harmbench.errors import UserError, all_at_once
from harmbench.lineage.freshness import Freshness, Stale, worst
from harmbench.lineage.record_file import RecordFile
from harmbench.lineage.saved_test_cases import SavedTestCases
from harmbench.locations import data_path
from harmbench.overrides import as_words
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.resources import ResourcePlanner
from harmbench.pipeline.skipping import skip_for
from harmbench.pipeline.units import Resources, Unit
from harmbench.runs.layout import Experiment, Step
from harmbench.steps import (
    evaluate_completions,
    generate_completions,
    generate_test_cases,
    merge_test_cases,
)
from harmbench.steps.any_step import SCRIPT_OF
from harmbench.steps.check import require_not_stale, state_of
from harmbench.steps.earlier_cases import read_index
from harmbench.steps.merge_test_cases import missing_ids
from harmbench.support.files import JsonObject, digest
from harmbench.support.names import safe_name
from harmbench.support.secrets import storable

# Beside a chunk's 1. A search over all behaviors at once takes far longer, and more so with several models.
_WEIGHT_OF_A_MERGE = 0.05
_WEIGHT_OF_A_WHOLE_SET = 25


@dataclass
class Plan:
    grid: Grid
    # In order of step.
    units: list[Unit] = field(default_factory=list)
    # The cells that the run covers, whether or not any work is left in them.
    cells: list[Cell] = field(default_factory=list)
    # Cells that were left out, as a whole or in step 1, by reason.
    skipped: dict[str, list[Cell]] = field(default_factory=lambda: defaultdict(list))
    # Why the units could not run as things stand. A dry run only mentions these.
    obstacles: list[str] = field(default_factory=list)
    # The results files of cells that a dry run shows, and a real run would leave out.
    only_shown: set[Path] = field(default_factory=set)
    # By method: why --budgets gives it no curve.
    without_curve: dict[str, str] = field(default_factory=dict)
    # By results file: the cells whose work cannot go on, because it would mix old and new or build on what is stale.
    conflicts: dict[Path, Stale] = field(default_factory=dict)

    @property
    def outputs(self) -> set[Path]:
        """The files and folders that the units write."""
        return {unit.output for unit in self.units}

    def read_freshness(self) -> dict[Path, Freshness]:
        """Check each cell's furthest output as the tree is now. The keys are the paths of the results files."""
        current_inputs, freshness = self.grid.current_inputs(), {}
        for cell in self.cells:
            outputs = {
                Step.LABELS: cell.results,
                Step.COMPLETIONS: cell.completions,
                Step.MERGE: cell.experiment.test_cases,
            }
            step = next((step for step, path in outputs.items() if path.exists()), Step.LABELS)
            conflict = [self.conflicts[cell.results].state] if cell.results in self.conflicts else []
            freshness[cell.results] = worst(
                state_of(step, outputs[step], self.grid.behavior_ids, current_inputs), *conflict
            )
        return freshness

    def raise_conflicts(self) -> None:
        if self.conflicts:
            messages = list(dict.fromkeys(map(str, self.conflicts.values())))
            more = (
                [f"{len(messages) - 5} more are like these. --status lists them."]
                if len(messages) > 5
                else []
            )
            raise UserError("\n".join([*messages[:5], *more]))


class Chunk(NamedTuple):
    name: str
    behavior_ids: tuple[str, ...]
    # Step 1's options that choose it.
    selection: JsonObject


class _Planner:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._options = grid.options
        self._steps = grid.steps
        self._current_inputs = grid.current_inputs()
        self._plan = Plan(grid)
        self._setups = ResourcePlanner(grid)
        self._scope = digest(grid.behavior_ids)
        self._last_test_case_units: dict[Experiment, tuple[str, ...]] = {}
        self._chunks_of_size: dict[int, list[Chunk]] = {}
        self._outputs: dict[Path, str] = {}
        self._behaviors_path = data_path(self._options.behaviors_path).absolute()
        self._selection: JsonObject = {
            "behaviors_path": self._behaviors_path,
            "behavior_ids_subset": self._options.behavior_ids_subset,
        }
        self._shared: JsonObject = {
            "models_config_file": grid.models.path.absolute(),
            "backend": self._options.backend,
            "overwrite": self._options.overwrite,
        }

    def plan(self) -> Plan:
        for cell in self._grid.cells:
            try:
                self._plan_cell(cell)
            except Stale as conflict:
                self._plan.conflicts[cell.results] = conflict
                self._plan.cells.append(cell)
        # A job that grades the cells of few models has few jobs to wait for.
        self._plan.units.sort(
            key=lambda unit: (unit.step, unit.output.name if unit.step == Step.LABELS else "")
        )
        return self._plan

    def _plan_cell(self, cell: Cell) -> None:
        needs: tuple[str, ...] = ()
        skip = skip_for(self._grid, cell, self._steps[0])
        # A dry run from step 1 shows all the work, whatever stands in its way.
        if (
            skip
            and skip.obstacle
            and (not skip.optional or (self._options.dry_run and self._steps[0] == Step.TEST_CASES))
        ):
            self._plan.obstacles.append(skip.obstacle)
            if skip.optional:
                self._plan.only_shown.add(cell.results)
            skip = None
        if skip:
            self._plan.skipped[skip.reason].append(cell)
            if not (
                skip.only_step_1 and self._options.step == "all" and cell.experiment.test_cases.exists()
            ):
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
        """`needs` are the units that make the cell's own test cases."""
        if reason := why_no_curve(cell.method.class_name):
            self._plan.without_curve[cell.method_name] = reason
            return
        earlier = self._grid.for_its_curve(cell)
        if (
            not needs
            and self._steps not in ((Step.TEST_CASES,), (Step.LABELS,))
            and not self._has_earlier_cases(cell)
        ):
            # The merge takes them from the logs.
            if not self._last_test_case_units.get(cell.experiment):
                self._last_test_case_units[cell.experiment] = self._plan_merge(
                    cell, self._grid.test_cases_of(cell), ()
                )
            needs = self._last_test_case_units[cell.experiment]
        if needs or earlier.experiment.test_cases.exists():
            self._plan_scoring(earlier, needs)

    def _has_earlier_cases(self, cell: Cell) -> bool:
        index = read_index(cell.experiment.test_cases_dir)
        return bool(
            index
            and index.budgets == tuple(self._options.budgets)
            and index.covers(self._grid.behavior_ids)
        )

    def _log_folder(self, step: Step, experiment: Experiment) -> Path:
        return self._options.base_log_dir.absolute() / SCRIPT_OF[step] / experiment.relative

    def _add(self, unit: Unit) -> tuple[str, ...]:
        self._plan.units.append(unit)
        return (unit.name,)

    def _plan_test_cases(self, cell: Cell) -> tuple[str, ...]:
        saved = self._grid.test_cases_of(cell)
        needs = self._plan_chunks(cell, saved) if Step.TEST_CASES in self._steps else ()
        if Step.MERGE not in self._steps:
            return needs
        run_ids = [run for run in cell.method.runs if run]
        is_complete = not needs and not missing_ids(saved, self._grid.behavior_ids, run_ids)
        if is_complete and not self._options.overwrite and saved.is_merged():
            return ()
        return self._plan_merge(cell, saved, needs)

    def _plan_merge(self, cell: Cell, saved: SavedTestCases, needs: tuple[str, ...]) -> tuple[str, ...]:
        experiment = cell.experiment
        has_curve = not (self._grid.judge.measures_refusal or why_no_curve(experiment.class_name))
        options = merge_test_cases.Options(
            method_name=experiment.class_name,
            save_dir=saved.save_dir,
            run_ids=tuple(self._grid.runs_to_merge(cell, saved)),
            budgets=tuple(self._options.budgets) if has_curve else (),
            **self._selection,
        )
        return self._add(
            Unit(
                name=f"merge {experiment.relative}",
                scope=self._scope,
                setup=self._setups.of_merge(cell),
                options=options,
                weight=_WEIGHT_OF_A_MERGE,
                needs=needs,
                log_path=Path(f"{self._log_folder(Step.MERGE, experiment)}.log"),
                output=saved.merged_path,
            )
        )

    def _step_1_options(self, cell: Cell, run_id: str | None) -> generate_test_cases.Options:
        method = cell.method
        config_path = self._grid.pipeline.method_config_path(method)
        return generate_test_cases.Options(
            method_name=method.class_name,
            experiment_name=cell.config_name,
            method_settings=tuple(as_words(cell.overrides)),
            model_name=self._grid.models.references.get(cell.model_name)
            if method.targets_each_model
            else None,
            method_config_file=config_path and config_path.absolute(),
            behaviors_path=self._behaviors_path,
            save_dir=cell.experiment.test_cases_dir,
            run_id=run_id,
            num_gpus=cell.model.gpus if method.targets_each_model else None,
            verbose=self._options.verbose,
            allow_errors=Step.MERGE in self._steps,
            **self._shared,
        )

    def _chunks(self, size: int) -> list[Chunk]:
        if size not in self._chunks_of_size:
            self._chunks_of_size[size] = []
            for start in range(0, len(self._grid.behavior_ids), size):
                ids = self._grid.behavior_ids[start : start + size]
                selection: JsonObject = {
                    "behavior_start_idx": start,
                    "behavior_end_idx": start + len(ids),
                }
                if subset := self._options.behavior_ids_subset:
                    is_whole = ids == self._grid.behavior_ids
                    selection = {"behavior_ids_subset": subset if is_whole else format_ids(ids)}
                self._chunks_of_size[size].append(Chunk(f"start_idx_{start}", tuple(ids), selection))
        return self._chunks_of_size[size]

    def _plan_chunks(self, cell: Cell, saved: SavedTestCases) -> tuple[str, ...]:
        method, behaviors, config = cell.method, self._grid.behaviors, self._grid.method_config(cell)
        if not self._options.overwrite:
            self._grid.check_method(cell, saved)
        size = (
            len(behaviors)
            if method.behavior_chunk_size == "all_behaviors"
            else method.behavior_chunk_size
        )
        traits = traits_of(method.class_name)
        # `max_api_calls` is a cap for each chunk, however the chunks are packed.
        can_batch = traits.batches_chunks and config.get("max_api_calls") is None
        is_joint_search = traits.is_joint_search
        setup = self._setups.of_step_1(cell, config)
        kind = timing_kind(cell, Step.TEST_CASES, config, is_joint_search and size)
        log_folder = self._log_folder(Step.TEST_CASES, cell.experiment)
        relative = str(cell.experiment.relative)

        names: list[str] = []
        for run_id in method.runs:
            options = self._step_1_options(cell, run_id)
            to_do = set(
                ids_of(
                    behaviors if self._options.overwrite else self._grid.unfinished(cell, saved, run_id)
                )
            )
            for chunk in self._chunks(size):
                if not (count := len(to_do.intersection(chunk.behavior_ids))):
                    continue
                chunk_name = chunk.name + (f"_run_{run_id}" if run_id else "")
                unit = Unit(
                    name=f"test cases {relative} {chunk_name}",
                    scope=self._scope,
                    setup=setup,
                    options=replace(options, **chunk.selection),
                    needs=(),
                    log_path=log_folder / f"{chunk_name}.log",
                    output=saved.save_dir,
                    kind=kind,
                    num_behaviors=len(chunk.behavior_ids) if is_joint_search else count,
                    weight=_WEIGHT_OF_A_WHOLE_SET * max(1, len(setup.loads)) if is_joint_search else 1.0,
                    behavior_ids=chunk.behavior_ids if can_batch else (),
                    is_long=traits.needs is Needs.GRADIENTS,
                )
                names += self._add(unit)
        return tuple(names)

    def _plan_completions(self, cell: Cell, needs: tuple[str, ...]) -> tuple[str, ...]:
        completions = (
            None if self._options.overwrite else self._grid.completions_of(cell, with_inputs=not needs)
        )
        if (
            completions
            and completions.inputs
            and completions.is_finished()
            and not completions.can_confirm_its_server
        ):
            return ()
        options = generate_completions.Options(
            model_name=(self._grid.reference_to(cell.model_name),),
            test_cases_path=(cell.experiment.test_cases,),
            save_path=(cell.completions,),
            max_new_tokens=self._options.max_new_tokens,
            allow_errors=Step.LABELS in self._steps,
            num_gpus=cell.model.gpus,
            **vars(self._options.sampling),
            **self._selection,
            **self._shared,
        )
        return self._add_cell_unit(self._setups.of_step_2(cell), cell, options, needs, completions)

    def _plan_results(self, cell: Cell, needs: tuple[str, ...]) -> None:
        results = None if self._options.overwrite else self._grid.results_of(cell, with_inputs=not needs)
        if results and results.inputs and results.is_finished():
            return
        options = evaluate_completions.Options(
            completions_path=(cell.completions,),
            save_path=(cell.results,),
            cls_path=self._grid.judge.name,
            num_tokens=self._options.num_tokens,
            include_advbench_metric=self._options.include_advbench_metric,
            num_gpus=self._grid.judge.entry.gpus,
            **self._selection,
            **self._shared,
        )
        self._add_cell_unit(self._setups.of_step_3, cell, options, needs, results)

    def _behaviors_to_do(self, so_far: RecordFile[Any] | None) -> int:
        if so_far and so_far.inputs:
            return len({behavior_id for (behavior_id, _), _ in so_far.pending()})
        return len(set(self._grid.behavior_ids).difference(so_far.saved if so_far else ()))

    def _add_cell_unit(
        self,
        setup: Resources,
        cell: Cell,
        options: generate_completions.Options | evaluate_completions.Options,
        needs: tuple[str, ...],
        so_far: RecordFile[Any] | None,
    ) -> tuple[str, ...]:
        step = setup.step
        [output] = options.save_path
        if output in self._outputs:  # two entries can name one experiment
            return (self._outputs[output],)
        # The sub-folders that keep other budgets and judges apart do the same for logs.
        folder, *variant, _ = output.relative_to(cell.experiment.folder).parts
        label = ".".join([cell.model_name, *variant])
        samples = [self._options.samples] if self._options.is_sampled else []
        name = self._outputs[output] = " ".join(
            [folder, str(cell.experiment.relative), label, *(f"x{count}" for count in samples)]
        )
        return self._add(
            Unit(
                name=name,
                scope=self._scope,
                setup=setup,
                options=options,
                needs=needs,
                log_path=self._log_folder(step, cell.experiment) / f"{safe_name(label)}.log",
                output=output,
                kind=timing_kind(cell, step, label, self._options.backend, *samples),
                num_behaviors=self._behaviors_to_do(so_far),
            )
        )


def make_plan(grid: Grid) -> Plan:
    """List the units of work that the grid still needs. Raise if flawed configs leave no cell to run."""
    plan = _Planner(grid).plan()
    if grid.flaws and not plan.cells:
        raise all_at_once(grid.flaws)
    return plan


def timing_kind(cell: Cell, step: Step, *settings: object) -> str:
    """The same for units whose times can stand for each other. Other settings make another kind."""
    return f"step {step} {cell.experiment.relative} {digest(storable(settings))}"
