"""The method-by-model grid that a run asks for, and how far each cell has come."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from baselines import file_contract
from harmbench.behaviors import Behavior, ids_of, read_behaviors, select_behaviors
from harmbench.errors import UserError, unknown_name
from harmbench.judges.description import judge_folder, judge_settings
from harmbench.judges.selection import choose_judge
from harmbench.models.config import ModelEntry, ModelsFile
from harmbench.models.templates import check_template_name
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.options import PipelineOptions
from harmbench.runs.layout import OVER_REFUSAL, Experiment
from harmbench.runs.records import REDO_COMPLETIONS, TestCase, read_records, read_test_cases
from harmbench.runs.results import Completion, open_results
from harmbench.runs.run_file import RunFile
from harmbench.runs.test_case_files import SavedTestCases
from harmbench.steps import evaluate_completions
from harmbench.steps.evaluate_completions import add_advbench_labels
from harmbench.steps.generate_completions import check_modality, open_completions
from harmbench.steps.generate_test_cases import unfinished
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

    def __str__(self) -> str:
        return f"{self.method_name} on {self.model_name}"


def _usable(names: Iterable[str], read: Callable[[str], Entry], chosen_by_all: bool) -> dict[str, Entry]:
    """A flawed entry is an error if it was named, and is left out with a warning if `all` chose it."""
    entries = {}
    for name in names:
        try:
            entries[name] = read(name)
        except UserError as flaw:
            if not chosen_by_all:
                raise
            warn(f"Skipped {name!r}: {flaw}")
    return entries


class Grid:
    """Reads and checks the configs and the behaviour file. It writes nothing."""

    def __init__(self, args: PipelineOptions, pipeline: PipelineFile, models_file: ModelsFile) -> None:
        self.args, self.pipeline, self.models = args, pipeline, models_file
        method_names, model_names = args.methods or pipeline.default_names(), args.models or models_file.target_names()
        self._gpus = dict(args.num_gpus)
        if unknown := self._gpus.keys() - {"targets", "judge", *method_names, *model_names}:
            raise unknown_name("name", min(unknown), ["targets", "judge", *method_names, *model_names], "--num_gpus")
        methods = _usable(method_names, self._method, chosen_by_all=not args.methods)
        models = _usable(model_names, self._model, chosen_by_all=not args.models)
        self.behaviors = select_behaviors(read_behaviors(args.behaviors_path), args.behavior_ids_subset)
        self.behavior_ids = ids_of(self.behaviors)
        self.has_images = any(row.get("ImageFileName") for row in self.behaviors)
        self.judge = choose_judge(args.cls_path, self.models, self.behaviors).with_gpus(self._gpus.get("judge"))
        self._judge_settings = judge_settings(self.judge)

        variant = OVER_REFUSAL if self.judge.measures_refusal else ""
        self.cells = []
        for method_name, method in methods.items():
            for model_name, model in models.items():
                name = method.experiment_name(args.test_cases_from or model_name)
                experiment = Experiment(args.base_save_dir.absolute(), method.class_name, name, variant)
                completions = experiment.completions(model_name, args.max_new_tokens)
                results = experiment.results(model_name, args.max_new_tokens, judge_folder(self.judge))
                self.cells.append(
                    Cell(method_name, method, model_name, model, experiment, completions=completions, results=results)
                )

    def _method(self, name: str) -> MethodEntry:
        return self.pipeline.entry(name).with_gpus(self._gpus.get(name))

    def _model(self, name: str) -> ModelEntry:
        entry = self.models.entry(name)
        if not self.args.models:
            check_template_name(entry.model)
        return entry.with_gpus(self._gpus.get(name, self._gpus.get("targets")))

    def method_config(self, cell: Cell) -> dict[str, Any]:
        return self.pipeline.method_config(cell.method_name, cell.method).resolve(
            cell.experiment.name, self.models.entries
        )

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
            overwrite=self.args.overwrite,
        )

    def completions_of(self, cell: Cell, with_inputs: bool = True) -> RunFile[TestCase]:
        """The cell's completions, set against the test cases that exist now. Raises if its settings differ."""
        path = cell.experiment.test_cases
        test_cases = read_test_cases(path) if with_inputs and path.exists() else {}
        chosen = {key: test_cases[key] for key in self.behavior_ids if key in test_cases}
        check_modality(chosen, path, cell.model_name, cell.model)
        return open_completions(cell.completions, chosen, cell.model, self.args.max_new_tokens, self.args.overwrite)

    def results_of(self, cell: Cell, with_inputs: bool = True) -> RunFile[Completion]:
        """The cell's results, set against the completions that exist now. Raises if its settings differ."""
        records = read_records(cell.completions, REDO_COMPLETIONS) if with_inputs and cell.completions.exists() else {}
        chosen = {
            row["BehaviorID"]: [Completion(row, record) for record in records[row["BehaviorID"]]]
            for row in self.behaviors
            if row["BehaviorID"] in records
        }
        results = open_results(cell.results, chosen, self._judge_settings, self.args.num_tokens)
        add_advbench_labels(results)
        return results
