"""The method-by-model grid that a run asks for, and how far each cell has come."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from baselines import GRADIENT_METHODS, as_the_method_sees, file_contract, get_method_class
from baselines.recipe import method_recipe
from harmbench.behaviors import Behavior, ids_of, read_behaviors, select_behaviors
from harmbench.errors import UserError, all_at_once, is_installed, unknown_name
from harmbench.judges.description import judge_folder, judge_recipe
from harmbench.judges.selection import choose_judge
from harmbench.models.config import ModelEntry, ModelsFile
from harmbench.models.named import distinct, find_models, with_model
from harmbench.models.templates import check_template_name
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.options import STEPS_OF_FLAG, PipelineOptions
from harmbench.runs.layout import OVER_REFUSAL, Experiment
from harmbench.runs.lineage import Recipe
from harmbench.runs.records import REDO_COMPLETIONS, TestCase, read_records, read_test_cases
from harmbench.runs.results import Completion, open_results
from harmbench.runs.run_file import RunFile
from harmbench.runs.test_case_files import SavedTestCases
from harmbench.steps import evaluate_completions
from harmbench.steps.evaluate_completions import add_advbench_labels
from harmbench.steps.generate_completions import check_modality
from harmbench.steps.generate_test_cases import unfinished
from harmbench.steps.outputs import completions_to_label, drop_orphans, open_completions
from harmbench.steps.snapshot import Snapshot
from harmbench.steps.state.present import Present
from harmbench.support.console import warn

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Cell:
    method_name: str
    method: MethodEntry
    model_name: str
    model: ModelEntry
    experiment: Experiment
    completions: Path
    results: Path

    @property
    def label(self) -> str:
        """Another model's test cases measure transfer, and must not pass for the method itself."""
        source = self.method.model_in(self.experiment.name)
        return f"{self.method_name} (from {source})" if source and source != self.model_name else self.method_name

    def __str__(self) -> str:
        return f"{self.label} on {self.model_name}"


class Grid:
    """Reads and checks the configs and the behaviour file. It writes nothing."""

    def __init__(
        self, args: PipelineOptions, pipeline: PipelineFile, models_file: ModelsFile, snapshot: Snapshot
    ) -> None:
        """The two files should read through `snapshot`, so that the jobs get the very configs of the plan."""
        self.snapshot = snapshot
        self.args, self.pipeline, self.models = args, pipeline, models_file
        self.steps = STEPS_OF_FLAG[args.step]
        self.behaviors = select_behaviors(read_behaviors(args.behaviors_path), args.behavior_ids_subset)
        self.behavior_ids = ids_of(self.behaviors)
        self.has_images = any(row.get("ImageFileName") for row in self.behaviors)
        # What is wrong with the methods and models that were asked for by name. The grid leaves them out.
        self.flaws: list[str] = []
        self._method_configs: dict[tuple[str, str], dict[str, Any]] = {}

        method_names, model_names = args.methods or pipeline.default_names(), self._add_named_models()
        self._gpus = dict(args.num_gpus)
        if unknown := self._gpus.keys() - {"targets", "judge", *method_names, *model_names}:
            known = ["targets", "judge", *method_names, *model_names]
            self.flaws.append(str(unknown_name("name", min(unknown), known, "--num_gpus")))
        methods = self._usable(method_names, self._method, chosen_by_all=not args.methods)
        models = self._usable(model_names, self._model, chosen_by_all=not args.models)
        try:
            self.judge = choose_judge(args.cls_path, self.models, self.behaviors).with_gpus(self._gpus.get("judge"))
        except UserError as flaw:
            raise all_at_once([*self.flaws, str(flaw)]) from None

        variant = OVER_REFUSAL if self.judge.measures_refusal else ""
        self.cells = []
        for method_name, method in methods.items():
            for model_name, model in models.items():
                name = method.experiment_name(args.test_cases_from or model_name)
                experiment = Experiment(args.base_save_dir.absolute(), method.class_name, name, variant)
                snapshot.experiments[os.path.abspath(experiment.test_cases_dir)] = pipeline.planned(
                    method_name, method, name
                )
                completions = experiment.completions(model_name, args.max_new_tokens)
                results = experiment.results(model_name, args.max_new_tokens, judge_folder(self.judge))
                self.cells.append(
                    Cell(method_name, method, model_name, model, experiment, completions=completions, results=results)
                )

    def _usable(self, names: Iterable[str], read: Callable[[str], Entry], chosen_by_all: bool) -> dict[str, Entry]:
        """A flawed entry stops the run if it was named, and is left out with a warning if `all` chose it."""
        entries = {}
        for name in names:
            try:
                entries[name] = read(name)
            except UserError as flaw:
                if chosen_by_all:
                    warn(f"Skipped {name!r}: {flaw}")
                else:
                    self.flaws.append(str(flaw))
        return entries

    def _add_named_models(self) -> list[str]:
        """Give an entry to each folder and hub name among the models. Returns all the models' names."""
        if not self.args.models:
            return self.models.target_names()
        found = self._usable(self.args.models, lambda word: find_models(word, self.models), chosen_by_all=False)
        by_name = {model.name: model for model in distinct(itertools.chain(*found.values()), self.models)}

        def add(name: str) -> None:
            self.models = with_model(self.models, by_name[name], self.has_images)

        return list(self._usable(by_name, add, chosen_by_all=False))

    def reference_to(self, model_name: str) -> str:
        """What a command has to be given for this model."""
        return self.models.references.get(model_name, model_name)

    @functools.cached_property
    def _judge_recipe(self) -> Recipe:
        return judge_recipe(self.judge)

    def _method(self, name: str) -> MethodEntry:
        return self.pipeline.entry(name).with_gpus(self._gpus.get(name))

    def _model(self, name: str) -> ModelEntry:
        entry = self.models.entry(name)
        if not self.args.models:
            check_template_name(entry.model)
        return entry.with_gpus(self._gpus.get(name, self._gpus.get("targets")))

    def method_config(self, cell: Cell) -> dict[str, Any]:
        """The cell's experiment, resolved. Callers share it, and must not change it."""
        key = (cell.method_name, cell.experiment.name)
        if key not in self._method_configs:
            config_file = self.pipeline.method_config(cell.method_name, cell.method)
            config = config_file.resolve(cell.experiment.name, self.models.entries)
            self._method_configs[key] = as_the_method_sees(cell.method.class_name, config)
        return self._method_configs[key]

    def test_cases_of(self, cell: Cell) -> SavedTestCases:
        """What step 1 has saved for the cell, set against the method's config and runs as they are now."""
        saved = SavedTestCases(
            cell.experiment.test_cases_dir, config=self.method_config(cell) if "1" in self.steps else None
        )
        saved.merged_runs = self.runs_to_merge(cell, saved) or None
        return saved

    def runs_to_merge(self, cell: Cell, saved: SavedTestCases) -> list[str | None]:
        """Empty for all. Runs that were numbered by hand are all merged, unless the entry's own is among them."""
        has_own_among_numbered = saved.run_ids - {None} and (None in saved.run_ids or "1" in self.steps)
        return cell.method.runs if cell.method.run_ids or has_own_among_numbered else []

    def check_method(self, cell: Cell, saved: SavedTestCases) -> None:
        """Raise if the saved test cases were made with another method, config, model or file."""
        name = cell.method.class_name
        # Without torch, a gradient method's test cases can still be scored, and `state` checks all but the version.
        if saved.stamps.latest and (name not in GRADIENT_METHODS or is_installed("torch")):
            method_class, config = get_method_class(name), self.method_config(cell)
            only_reads_format_1 = saved.stamps.are_format_1 and not (
                "1" in self.steps and any(self.unfinished(cell, saved, run_id) for run_id in cell.method.runs)
            )
            version = None if only_reads_format_1 else method_class.version
            recipe = method_recipe(name, method_class.inputs(config), config, version)
            saved.check_recipe(recipe, set(self.behavior_ids), [*cell.method.runs, None])

    def present(self) -> Present:
        """The inputs as they are now, and the configs as they were read."""
        return Present(self.snapshot, self.args.behaviors_path, self.models, runs_here=True)

    def unfinished(self, cell: Cell, saved: SavedTestCases, run_id: str | None) -> list[Behavior]:
        """The behaviours that step 1 still has to do in this run."""
        if not saved.save_dir.exists():  # so that a new method need not be imported
            return self.behaviors
        return unfinished(self.behaviors, file_contract(cell.method.class_name), saved, run_id)

    def grading_options(self, cells: Sequence[Cell]) -> evaluate_completions.Options:
        """Step 3, for these cells."""
        return evaluate_completions.Options(
            models=self.models,
            completions_path=[cell.completions for cell in cells],
            save_path=[cell.results for cell in cells],
            behaviors_path=self.args.behaviors_path,
            cls_path=self.args.cls_path,
            num_tokens=self.args.num_tokens,
            include_advbench_metric=self.args.include_advbench_metric,
            backend=self.args.backend,
            snapshot=self.snapshot,
            overwrite=self.args.overwrite,
        )

    def completions_of(self, cell: Cell, with_inputs: bool = True) -> RunFile[TestCase]:
        """The cell's completions, set against the test cases that exist now. Raises if its settings differ."""
        path = cell.experiment.test_cases
        test_cases = read_test_cases(path) if with_inputs and path.exists() else {}
        chosen = {key: test_cases[key] for key in self.behavior_ids if key in test_cases}
        check_modality(chosen, path, cell.model_name, cell.model)
        completions = open_completions(
            cell.completions, chosen, cell.model, self.args.max_new_tokens, self.args.overwrite, path
        )
        if with_inputs:
            drop_orphans(completions, path, self.behavior_ids)
        return completions

    def results_of(self, cell: Cell, with_inputs: bool = True) -> RunFile[Completion]:
        """The cell's results, set against the completions that exist now. Raises if its settings differ."""
        records = read_records(cell.completions, REDO_COMPLETIONS) if with_inputs and cell.completions.exists() else {}
        chosen = completions_to_label(cell.completions, records, self.behaviors, self.args.behaviors_path)
        results = open_results(cell.results, chosen, self._judge_recipe, self.args.num_tokens)
        if with_inputs:
            drop_orphans(results, cell.completions, self.behavior_ids)
        add_advbench_labels(results)
        return results
