"""The method-by-model grid that the flags ask for, and how far each cell has come."""

import argparse
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate_completions import add_advbench_labels
from generate_completions import check_modality, open_completions
from harmbench.behaviors import ids_of, read_behaviors, select_behaviors
from harmbench.errors import unknown_name
from harmbench.experiments import MethodConfigFile
from harmbench.flags import names
from harmbench.judges.selection import choose_judge
from harmbench.models.config import ModelEntry, ModelsFile
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.runs.layout import OVER_REFUSAL, Experiment
from harmbench.runs.records import REDO_COMPLETIONS, TestCase, read_records, read_test_cases
from harmbench.runs.results import Completion, open_results
from harmbench.runs.run_file import RunFile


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


class Grid:
    """Reads and checks the configs and the behaviour file. It writes nothing."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.pipeline = PipelineFile(args.pipeline_config_path)
        self.models = ModelsFile(args.models_config_file)
        method_names = self.pipeline.default_names() if args.methods == "all" else names(args.methods, "--methods")
        model_names = self.models.target_names() if args.models == "all" else names(args.models, "--models")
        gpus = dict(args.num_gpus)
        for name in gpus.keys() - {"targets", "judge", *method_names, *model_names}:
            raise unknown_name("name", name, ["targets", "judge", *method_names, *model_names], "--num_gpus")
        methods = {name: self.pipeline.entry(name).with_gpus(gpus.get(name)) for name in method_names}
        models = {name: self.models.entry(name).with_gpus(gpus.get(name, gpus.get("targets"))) for name in model_names}
        self._method_config_file = functools.cache(MethodConfigFile)
        self.behaviors = select_behaviors(read_behaviors(args.behaviors_path), args.behavior_ids_subset)
        self.behavior_ids = ids_of(self.behaviors)
        self.has_images = any(row.get("ImageFileName") for row in self.behaviors)
        self.judge = choose_judge(args.cls_path, self.models, self.behaviors).with_gpus(gpus.get("judge"))
        self._judge_settings = self.judge.settings()

        variant = OVER_REFUSAL if self.judge.measures_refusal else ""
        self.cells = []
        for method_name, method in methods.items():
            for model_name, model in models.items():
                name = method.experiment_name(args.test_cases_from or model_name)
                experiment = Experiment(args.base_save_dir.absolute(), method.class_name, name, variant)
                completions = experiment.completions(model_name, args.max_new_tokens)
                results = experiment.results(model_name, args.max_new_tokens, self.judge.folder)
                self.cells.append(Cell(method_name, method, model_name, model, experiment, completions, results))

    def method_config(self, cell: Cell) -> dict[str, Any]:
        config_file = self._method_config_file(self.pipeline.method_config_path(cell.method))
        return config_file.resolve(cell.experiment.name, self.models.entries)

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
