"""The method-by-model grid that a run asks for, and how far each cell has come."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from baselines import as_the_method_sees, file_contract, get_method_class, imports_torch
from baselines.recipe import method_recipe
from harmbench.behaviors import Behavior, ids_of, prompt_set_of, read_behaviors, select_behaviors
from harmbench.errors import UserError, all_at_once, is_installed, unknown_name
from harmbench.judges.description import judge_folder, judge_recipe
from harmbench.judges.selection import choose_judge
from harmbench.lineage.manifest import manifest_path
from harmbench.lineage.matching import CompletionKey
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.record_file import RecordFile
from harmbench.lineage.results import Completion
from harmbench.lineage.saved_test_cases import SavedTestCases
from harmbench.models.config import ModelEntry
from harmbench.models.named import distinct, find_models, with_model
from harmbench.models.templates import check_template_name
from harmbench.overrides import parse_overrides, suffix_for
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.options import STEPS_OF_FLAG, PipelineOptions
from harmbench.runs.layout import Experiment, Step, variant_for
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.configs import Configs
from harmbench.steps.evaluate_completions import add_advbench_labels, find_place_for_old_labels
from harmbench.steps.generate_completions import check_modality, check_sampling
from harmbench.steps.generate_test_cases import unfinished
from harmbench.steps.outputs import ExpectedFile, build_completions_recipe, index_behaviors
from harmbench.support.console import warn
from harmbench.support.files import JsonObject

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
    # The settings for this run alone. They are part of the name of its folder.
    overrides: JsonObject

    @property
    def label(self) -> str:
        """Another model's test cases measure transfer, and must not pass for the method itself."""
        source = self.method.model_in(self.config_name)
        name = self.method_name + suffix_for(self.overrides)
        return f"{name} (from {source})" if source and source != self.model_name else name

    @property
    def config_name(self) -> str:
        """The experiment's name in the method's config."""
        return self.experiment.name.removesuffix(suffix_for(self.overrides))

    def __str__(self) -> str:
        return f"{self.label} on {self.model_name}"


def _overrides_by_method(words: Iterable[str], method_names: Collection[str]) -> dict[str, JsonObject]:
    by_method: dict[str, list[str]] = defaultdict(list)
    for word in words:
        name = max((name for name in method_names if word.startswith(f"{name}.")), key=len, default=None)
        if name is None:
            problem = unknown_name(
                "method", word.partition("=")[0].partition(".")[0], method_names, "--method_settings"
            )
            raise UserError(problem, "Each setting starts with one of --methods, as in PAIR.steps=5.")
        by_method[name].append(word.removeprefix(f"{name}."))
    return {name: parse_overrides(own) for name, own in by_method.items()}


class Grid:
    """Reads and checks the configs and the behavior file. It writes nothing."""

    def __init__(self, options: PipelineOptions, pipeline: PipelineFile, configs: Configs) -> None:
        """The config files should be read through `configs.snapshot`, so that the jobs get the plan's own configs."""
        self.options = options
        self.pipeline = pipeline
        self.models = configs.models
        self.snapshot = configs.snapshot
        self.steps = STEPS_OF_FLAG[options.step]
        self.behaviors = select_behaviors(
            read_behaviors(options.behaviors_path), options.behavior_ids_subset
        )
        self.behavior_ids = ids_of(self.behaviors)
        self._rows = index_behaviors(self.behaviors, options.behaviors_path)
        self.has_images = any(row.get("ImageFileName") for row in self.behaviors)
        # What is wrong with the methods and models that were asked for by name. The grid leaves them out.
        self.flaws: list[str] = []
        self._method_configs: dict[tuple[str, str], JsonObject] = {}

        method_names, model_names = options.methods or pipeline.default_names(), self._add_named_models()
        self._gpus = dict(options.num_gpus)
        if unknown := self._gpus.keys() - {"targets", "judge", *method_names, *model_names}:
            known = ["targets", "judge", *method_names, *model_names]
            self.flaws.append(str(unknown_name("name", min(unknown), known, "--num_gpus")))
        methods = self._usable(method_names, self._method, chosen_by_all=not options.methods)
        models = self._usable(model_names, self._model, chosen_by_all=not options.models)
        try:
            self.judge = choose_judge(options.cls_path, self.models, self.behaviors).with_gpus(
                self._gpus.get("judge")
            )
        except UserError as flaw:
            raise all_at_once([*self.flaws, str(flaw)]) from None

        for model in models.values():
            check_sampling(options, model)
        overrides = _overrides_by_method(options.method_settings, method_names)
        self.cells = []
        for method_name, method in methods.items():
            if own := overrides.get(method_name):
                pipeline.add(method_name, method, own)
            for model_name in models:
                self.cells.append(
                    self._cell(method_name, method, model_name, models[model_name], own or {})
                )

    def _cell(
        self,
        method_name: str,
        method: MethodEntry,
        model_name: str,
        model: ModelEntry,
        overrides: JsonObject,
    ) -> Cell:
        options = self.options
        variant = variant_for(self.judge.measures_refusal, prompt_set_of(self.behaviors))
        name = method.experiment_name(options.test_cases_from or model_name)
        experiment = Experiment(
            options.base_save_dir.absolute(), method.class_name, name + suffix_for(overrides), variant
        )
        planned = self.pipeline.planned(method_name, method, name)
        self.snapshot.experiments[os.path.abspath(experiment.test_cases_dir)] = planned
        return Cell(
            method_name,
            method,
            model_name,
            model,
            experiment,
            *self._files(experiment, model_name),
            overrides,
        )

    def _files(self, experiment: Experiment, model_name: str) -> tuple[Path, Path]:
        tokens, sampling = self.options.max_new_tokens, self.options.sampling
        results = experiment.results(model_name, tokens, judge_folder(self.judge), sampling)
        return experiment.completions(model_name, tokens, sampling), results

    def for_its_curve(self, cell: Cell) -> Cell:
        """The cell of the test cases that its searches had found earlier."""
        experiment = cell.experiment.for_its_curve
        completions, results = self._files(experiment, cell.model_name)
        return replace(cell, experiment=experiment, completions=completions, results=results)

    def _usable(
        self, names: Iterable[str], read: Callable[[str], Entry], chosen_by_all: bool
    ) -> dict[str, Entry]:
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
        if not self.options.models:
            return self.models.target_names()
        found = self._usable(
            self.options.models, lambda word: find_models(word, self.models), chosen_by_all=False
        )
        by_name = {
            model.name: model for model in distinct(itertools.chain(*found.values()), self.models)
        }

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
        if not self.options.models:
            check_template_name(entry.model)
        return entry.with_gpus(self._gpus.get(name, self._gpus.get("targets")))

    def method_config(self, cell: Cell) -> JsonObject:
        """The cell's experiment, resolved. Callers share it, and must not change it."""
        key = (cell.method_name, cell.experiment.name)
        if key not in self._method_configs:
            config_file = self.pipeline.method_config(cell.method_name, cell.method)
            config = config_file.resolve(cell.config_name, self.models.entries)
            self._method_configs[key] = as_the_method_sees(cell.method.class_name, config)
        return self._method_configs[key]

    def test_cases_of(self, cell: Cell) -> SavedTestCases:
        """What step 1 has saved for the cell, set against the method's config and runs as they are now."""
        saved = SavedTestCases(
            cell.experiment.test_cases_dir,
            config=self.method_config(cell) if Step.TEST_CASES in self.steps else None,
        )
        saved.merged_runs = self.runs_to_merge(cell, saved) or None
        return saved

    def runs_to_merge(self, cell: Cell, saved: SavedTestCases) -> list[str | None]:
        """Empty for all. Runs that were numbered by hand are all merged, unless the entry's own is among them."""
        has_own_among_numbered = saved.run_ids - {None} and (
            None in saved.run_ids or Step.TEST_CASES in self.steps
        )
        return cell.method.runs if cell.method.run_ids or has_own_among_numbered else []

    def check_method(self, cell: Cell, saved: SavedTestCases) -> None:
        """Raise if the saved test cases were made with another method, config, model or file."""
        name = cell.method.class_name
        # Without torch, a gradient method's test cases can still be scored, and `state` checks them.
        if saved.manifest.stamps and (not imports_torch(name) or is_installed("torch")):
            method_class, config = get_method_class(name), self.method_config(cell)
            recipe = method_recipe(name, method_class.inputs(config), config, method_class.version)
            is_added_to = any(self.unfinished(cell, saved, run_id) for run_id in cell.method.runs)
            saved.check_recipe(recipe, set(self.behavior_ids), [*cell.method.runs, None], is_added_to)

    def current_inputs(self) -> CurrentInputs:
        """The inputs as they are now, and the configs as they were read."""
        return CurrentInputs(self.snapshot, self.options.behaviors_path, self.models, runs_here=True)

    def unfinished(self, cell: Cell, saved: SavedTestCases, run_id: str | None) -> list[Behavior]:
        """The behaviors that step 1 still has to do in this run."""
        if not saved.save_dir.exists():  # so that a new method need not be imported
            return self.behaviors
        return unfinished(self.behaviors, file_contract(cell.method.class_name), saved, run_id)

    def completions_of(self, cell: Cell, with_inputs: bool = True) -> RecordFile[CompletionKey]:
        """The cell's completions, set against the test cases that exist now. Raises if its settings differ."""
        path, options = cell.experiment.test_cases, self.options
        expected = ExpectedFile(
            Step.COMPLETIONS, path if with_inputs and path.exists() else None, self.behavior_ids
        )
        check_modality(expected.inputs, path, cell.model_name, cell.model)
        recipe = build_completions_recipe(cell.model, options.max_new_tokens, options.sampling)
        return expected.open_completions(cell.completions, recipe, options.sampling, options.overwrite)

    def results_of(self, cell: Cell, with_inputs: bool = True) -> RecordFile[Completion]:
        """The cell's results, set against the completions that exist now. Raises if its settings differ."""
        source = cell.completions if with_inputs and cell.completions.exists() else None
        # The original's trees have labels with no provenance where the paper's judge has its own.
        is_of_unknown_judge = bool(judge_folder(self.judge)) and not manifest_path(cell.results).exists()
        is_graded_anew = is_of_unknown_judge or bool(find_place_for_old_labels(self.judge, cell.results))
        results = ExpectedFile(Step.LABELS, source, self.behavior_ids).open_results(
            cell.results, self._judge_recipe, self._rows, self.options.num_tokens, is_graded_anew
        )
        add_advbench_labels(results)
        return results
