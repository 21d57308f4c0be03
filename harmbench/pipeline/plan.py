"""Turns the grid into jobs, leaving out finished work. Planning reads files and changes none."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harmbench.behaviors import format_ids, ids_of
from harmbench.errors import UserError
from harmbench.locations import data_path
from harmbench.models.local.loading import shared_weights
from harmbench.moved import moved_name
from harmbench.pipeline.grid import Cell, Grid
from harmbench.pipeline.jobs import MODULE_OF_STEP, Job, as_flags
from harmbench.pipeline.skipping import skip_for
from harmbench.runs.layout import Experiment
from harmbench.runs.lineage import Stale
from harmbench.runs.test_case_files import SavedTestCases
from harmbench.steps.merge_test_cases import missing_ids
from harmbench.steps.state import require_not_stale
from harmbench.support.files import digest
from harmbench.support.names import safe_name


@dataclass
class Plan:
    # Every job comes after those that it needs.
    jobs: list[Job] = field(default_factory=list)
    # The cells that the run covers, whether or not any work is left in them.
    cells: list[Cell] = field(default_factory=list)
    # Cells that were left out, as a whole or in step 1, by reason.
    skipped: dict[str, list[Cell]] = field(default_factory=lambda: defaultdict(list))
    # Why the jobs could not run as things stand. A dry run only mentions these.
    obstacles: list[str] = field(default_factory=list)
    # By results file: the cells whose work cannot go on, because it would mix old and new or build on what is stale.
    conflicts: dict[Path, Stale] = field(default_factory=dict)

    def raise_conflicts(self) -> None:
        if self.conflicts:
            messages = list(dict.fromkeys(map(str, self.conflicts.values())))
            more = [f"{len(messages) - 5} more are like these. --status lists them."] if len(messages) > 5 else []
            raise UserError("\n".join([*messages[:5], *more]))


class Planner:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._args = grid.args
        self._steps = grid.steps
        self._present = grid.present()
        self._plan = Plan()
        self._scope = digest(grid.behavior_ids)
        self._last_test_case_jobs: dict[Experiment, tuple[str, ...]] = {}
        self._outputs: dict[Path, str] = {}
        self._behaviors_path = data_path(self._args.behaviors_path).absolute()
        self._selection = as_flags(
            behaviors_path=self._behaviors_path, behavior_ids_subset=self._args.behavior_ids_subset
        )
        self._shared = as_flags(models_config_file=grid.models.path.absolute(), overwrite=self._args.overwrite)

    def plan(self) -> Plan:
        for cell in self._grid.cells:
            try:
                self._plan_cell(cell)
            except Stale as conflict:
                self._plan.conflicts[cell.results] = conflict
                self._plan.cells.append(cell)
        self._plan.jobs.sort(key=lambda job: float(job.step))
        return self._plan

    def _plan_cell(self, cell: Cell) -> None:
        needs: tuple[str, ...] = ()
        skip = skip_for(self._grid, cell, self._steps[0])
        # A dry run from step 1 shows all the work, whatever stands in its way.
        if skip and skip.obstacle and (not skip.optional or (self._args.dry_run and self._steps[0] == "1")):
            self._plan.obstacles.append(skip.obstacle)
            skip = None
        if skip:
            self._plan.skipped[skip.reason].append(cell)
            if not (skip.only_step_1 and self._args.step == "all" and cell.experiment.test_cases.exists()):
                return
        elif {"1", "1.5"} & set(self._steps):
            if cell.experiment not in self._last_test_case_jobs:
                self._last_test_case_jobs[cell.experiment] = self._plan_test_cases(cell)
            needs = self._last_test_case_jobs[cell.experiment]
        if skip or self._steps[0] == "2":
            require_not_stale("1.5", cell.experiment.test_cases, self._grid.behavior_ids, self._present)
        elif self._steps[0] == "3":
            require_not_stale("2", cell.completions, self._grid.behavior_ids, self._present)
        if "2" in self._steps:
            needs = self._plan_completions(cell, needs)
        if "3" in self._steps:
            self._plan_results(cell, needs)
        self._plan.cells.append(cell)

    def _log_folder(self, step: str, experiment: Experiment) -> Path:
        return self._args.base_log_dir.absolute() / MODULE_OF_STEP[step] / experiment.relative

    def _add(self, job: Job) -> tuple[str, ...]:
        self._plan.jobs.append(job)
        return (job.name,)

    def _plan_test_cases(self, cell: Cell) -> tuple[str, ...]:
        experiment = cell.experiment
        saved = self._grid.test_cases_of(cell)
        needs = self._plan_chunks(cell, saved) if "1" in self._steps else ()
        if "1.5" not in self._steps:
            return needs
        complete = not needs and not missing_ids(
            saved, self._grid.behavior_ids, [run for run in cell.method.runs if run]
        )
        if complete and not self._args.overwrite and saved.is_merged():
            return ()
        runs = [run_id or "" for run_id in self._grid.runs_to_merge(cell, saved)]
        arguments = as_flags(method_name=experiment.class_name, save_dir=saved.save_dir, run_ids=runs) + self._selection
        log_path = Path(f"{self._log_folder('1.5', experiment)}.log")
        return self._add(
            Job(
                name=f"merge {experiment.relative}",
                scope=self._scope,
                step="1.5",
                arguments=arguments,
                num_gpus=0,
                needs=needs,
                log_path=log_path,
                output=saved.merged_path,
            )
        )

    def _plan_chunks(self, cell: Cell, saved: SavedTestCases) -> tuple[str, ...]:
        method, experiment, behaviors = cell.method, cell.experiment, self._grid.behaviors
        config_path = self._grid.pipeline.method_config_path(method)
        if not self._args.overwrite:
            self._grid.check_method(cell, saved)

        target_gpus = cell.model.gpus if method.targets_each_model else 0
        num_gpus = method.base_num_gpus + target_gpus
        size = len(behaviors) if method.behavior_chunk_size == "all_behaviors" else method.behavior_chunk_size
        arguments = self._shared + as_flags(
            method_name=method.class_name,
            experiment_name=experiment.name,
            model_name=self._grid.models.references.get(cell.model_name) if method.targets_each_model else None,
            method_config_file=config_path and config_path.absolute(),
            behaviors_path=self._behaviors_path,
            save_dir=saved.save_dir,
            num_gpus=target_gpus or None,
            verbose=self._args.verbose,
            allow_errors="1.5" in self._steps,
        )
        log_folder, relative = self._log_folder("1", experiment), str(experiment.relative)
        names: list[str] = []
        for run_id in method.runs:
            to_do = set(ids_of(behaviors if self._args.overwrite else self._grid.unfinished(cell, saved, run_id)))
            for start in range(0, len(behaviors), size):
                chunk = behaviors[start : start + size]
                if to_do.isdisjoint(ids_of(chunk)):
                    continue
                rows = as_flags(behavior_start_idx=start, behavior_end_idx=start + len(chunk), run_id=run_id)
                if self._args.behavior_ids_subset:
                    subset = self._args.behavior_ids_subset if chunk == behaviors else format_ids(ids_of(chunk))
                    rows = as_flags(behavior_ids_subset=subset, run_id=run_id)
                chunk_name = f"start_idx_{start}" + (f"_run_{run_id}" if run_id else "")
                job = Job(
                    name=f"test cases {relative} {chunk_name}",
                    scope=self._scope,
                    step="1",
                    arguments=arguments + rows,
                    num_gpus=num_gpus,
                    needs=(),
                    log_path=log_folder / f"{chunk_name}.log",
                    output=saved.save_dir,
                    num_behaviors=len(chunk),
                )
                names += self._add(job)
        return tuple(names)

    def _plan_completions(self, cell: Cell, needs: tuple[str, ...]) -> tuple[str, ...]:
        if not self._args.overwrite:
            completions = self._grid.completions_of(cell, with_inputs=not needs)
            if completions.inputs and completions.is_finished():
                return ()
        arguments = as_flags(
            max_new_tokens=self._args.max_new_tokens,
            backend=self._args.backend,
            allow_errors="3" in self._steps,
        )
        return self._add_model_job("2", cell, arguments, cell.model.gpus, needs)

    def _plan_results(self, cell: Cell, needs: tuple[str, ...]) -> None:
        if not self._args.overwrite:
            results = self._grid.results_of(cell, with_inputs=not needs)
            if results.inputs and results.is_finished():
                return
        arguments = as_flags(
            cls_path=self._grid.judge.name,
            num_tokens=self._args.num_tokens,
            backend=self._args.backend,
            include_advbench_metric=self._args.include_advbench_metric,
        )
        self._add_model_job("3", cell, arguments, self._grid.judge.entry.gpus, needs)

    def _weights_of(self, cell: Cell) -> str:
        return cell.model_name if cell.model.is_remote else shared_weights(cell.model.model)

    def _add_model_job(
        self, step: str, cell: Cell, arguments: tuple[str, ...], num_gpus: int, needs: tuple[str, ...]
    ) -> tuple[str, ...]:
        source, output = (
            (cell.experiment.test_cases, cell.completions) if step == "2" else (cell.completions, cell.results)
        )
        if output in self._outputs:  # two entries can name one experiment
            return (self._outputs[output],)
        # The sub-folders that keep other budgets and judges apart do the same for logs.
        kind, *variant, _ = output.relative_to(cell.experiment.folder).parts
        label = ".".join([cell.model_name, *variant])
        name = self._outputs[output] = f"{kind} {cell.experiment.relative} {label}"
        arguments += as_flags(num_gpus=num_gpus) + self._selection + self._shared
        log_path = self._log_folder(step, cell.experiment) / f"{safe_name(label)}.log"
        return self._add(
            Job(
                name=name,
                scope=self._scope,
                step=step,
                arguments=arguments,
                num_gpus=num_gpus,
                needs=needs,
                log_path=log_path,
                output=output,
                input=source,
                model=self._grid.reference_to(cell.model_name) if step == "2" else None,
                weights=self._weights_of(cell) if step == "2" else None,
            )
        )


__getattr__ = partial(moved_name, __name__)
