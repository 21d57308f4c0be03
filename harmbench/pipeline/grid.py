"""Builds the grid of methods and models that a run asks for, and opens the files of each cell."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from baselines import get_method_class, strip_unused_defenses
from baselines.recipe import build_method_recipe
from harmbench.behaviors import (
    Behavior,
    format_ids,
    get_behavior_ids,
    get_prompt_set_name,
    measures_refusal,
    read_behaviors,
    sample_behaviors,
    select_behaviors,
)
from harmbench.errors import UserError, combine_problems, unknown_name
from harmbench.judges.description import build_judge_recipe, get_judge_folder
from harmbench.judges.selection import choose_judge
from harmbench.lineage.manifest import get_manifest_path
from harmbench.lineage.matching import CompletionKey
from harmbench.lineage.recipe import Recipe
from harmbench.lineage.record_file import RecordFile
from harmbench.lineage.results import Completion
from harmbench.lineage.saved_test_cases import SavedTestCases
from harmbench.locations import resolve_data_path
from harmbench.models.config import ModelEntry
from harmbench.models.factory import query_served_weights
from harmbench.models.named import add_model_entry, deduplicate_models, find_models
from harmbench.models.templates import check_template_name
from harmbench.overrides import build_override_suffix, parse_overrides
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.options import STEPS_BY_FLAG, PipelineOptions
from harmbench.runs.layout import Experiment, Step, get_variant_folder
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.configs import Configs
from harmbench.steps.evaluate_completions import add_advbench_labels, find_place_for_old_labels
from harmbench.steps.generate_completions import check_modality, check_sampling
from harmbench.steps.generate_test_cases import build_served_recipe, find_unfinished_behaviors
from harmbench.steps.outputs import ExpectedFile, build_completions_recipe, index_behaviors
from harmbench.steps.set_folders import choose_folder
from harmbench.support.console import warn
from harmbench.support.files import JsonObject

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Cell:
    """Represents one method on one model, with the paths of its output files."""

    method_name: str
    method: MethodEntry
    model_name: str
    model: ModelEntry
    experiment: Experiment
    completions: Path
    results: Path
    # These come from --method_settings and apply to this run only. They are part of the experiment's folder name.
    overrides: JsonObject
    grid: "Grid" = field(compare=False, repr=False)

    @property
    def label(self) -> str:
        """The method's name as it is shown to the user.

        If the test cases were made for another model, the label names that model, so that a transfer result is not
        mistaken for a direct attack.
        """
        if self.grid.options.safe_prompts and self.grid.judge.measures_refusal:
            return "Safe prompts"
        source_model = self.method.parse_target_name(self.config_name)
        name = self.method_name + build_override_suffix(self.overrides)
        return (
            f"{name} (from {source_model})" if source_model and source_model != self.model_name else name
        )

    @property
    def config_name(self) -> str:
        """The experiment's name in the method config, which has no suffix for overrides."""
        return self.experiment.name.removesuffix(build_override_suffix(self.overrides))

    @property
    def outputs(self) -> tuple[Path, ...]:
        """The folder or file that each of the four steps writes."""
        return self.experiment.test_cases_dir, self.experiment.test_cases, self.completions, self.results

    def __str__(self) -> str:
        return f"{self.label} on {self.model_name}"


def _parse_method_settings(
    arguments: Iterable[str], method_names: Collection[str]
) -> dict[str, JsonObject]:
    """Parse the METHOD.KEY=VALUE arguments of --method_settings into overrides for each method."""
    by_method: dict[str, list[str]] = defaultdict(list)
    for argument in arguments:
        name = max(
            (name for name in method_names if argument.startswith(f"{name}.")), key=len, default=None
        )
        if name is None:
            problem = unknown_name(
                "method", argument.partition("=")[0].partition(".")[0], method_names, "--method_settings"
            )
            raise UserError(
                problem, "Each setting must start with a name from --methods, as in PAIR.steps=5."
            )
        by_method[name].append(argument.removeprefix(f"{name}."))
    return {name: parse_overrides(settings) for name, settings in by_method.items()}


class Grid:
    """Reads and checks the configs and the behaviors file, and lists the cells of a run. It writes no files."""

    def __init__(self, options: PipelineOptions, pipeline: PipelineFile, configs: Configs) -> None:
        """Build the cells.

        `pipeline` should read its method configs through the frozen configs in `configs`, so that the jobs get the same
        configs as the plan.
        """
        self.pipeline = pipeline
        self.models = configs.models
        self.frozen_configs = configs.frozen
        self.steps = STEPS_BY_FLAG[options.step]
        self.behaviors = select_behaviors(
            read_behaviors(options.behaviors_path), options.behavior_ids_subset
        )
        self.is_sample = bool(options.limit and options.limit < len(self.behaviors))
        if options.limit and self.is_sample:
            self.behaviors = sample_behaviors(self.behaviors, options.limit)
            options = replace(options, behavior_ids_subset=format_ids(get_behavior_ids(self.behaviors)))
        self.options = options
        self.behaviors_path = resolve_data_path(options.behaviors_path).absolute()
        self.behavior_ids = get_behavior_ids(self.behaviors)
        self._behaviors_by_id = index_behaviors(self.behaviors, options.behaviors_path)
        self.has_images = any(row.get("ImageFileName") for row in self.behaviors)
        # These are the errors in methods and models that the user named. The grid has no cells for them.
        self.config_errors: list[str] = []
        self._method_configs: dict[tuple[str, str], JsonObject] = {}
        self._served_weights: dict[str, JsonObject] = {}
        self._choose_folder = functools.cache(
            functools.partial(choose_folder, path=self.behaviors_path, current_inputs=CurrentInputs())
        )

        method_names, model_names = (
            options.methods or pipeline.list_default_names(),
            self._add_named_models(),
        )
        self._gpu_overrides = dict(options.num_gpus)
        valid_names = ["targets", "judge", *method_names, *model_names]
        if unknown_names := self._gpu_overrides.keys() - valid_names:
            self.config_errors.append(
                str(unknown_name("name", min(unknown_names), valid_names, "--num_gpus"))
            )
        methods = self._read_valid_entries(
            method_names, self._read_method, chosen_by_all=not options.methods
        )
        models = self._read_valid_entries(
            model_names, self._read_model, chosen_by_all=not options.models
        )
        judge_name = options.cls_path
        if measures_refusal(self.behaviors[0]):
            judge_name = options.refusal_judge or options.cls_path
        try:
            self.judge = choose_judge(judge_name, self.models, self.behaviors).with_gpus(
                self._gpu_overrides.get("judge")
            )
        except UserError as error:
            raise combine_problems([*self.config_errors, str(error)]) from None

        for model in models.values():
            check_sampling(options, model)
        overrides = _parse_method_settings(options.method_settings, method_names)
        self.cells = []
        for method_name, method in methods.items():
            if method_overrides := overrides.get(method_name):
                pipeline.add(method_name, method, method_overrides)
            for model_name in models:
                self.cells.append(
                    self._make_cell(
                        method_name, method, model_name, models[model_name], method_overrides or {}
                    )
                )

    def _make_cell(
        self,
        method_name: str,
        method: MethodEntry,
        model_name: str,
        model: ModelEntry,
        overrides: JsonObject,
    ) -> Cell:
        options = self.options
        variant = get_variant_folder(self.judge.measures_refusal, get_prompt_set_name(self.behaviors))
        name = method.format_experiment_name(options.test_cases_from or model_name)
        folder_name = name + build_override_suffix(overrides)
        experiment = self._choose_folder(
            Experiment(options.base_save_dir.absolute(), method.class_name, folder_name, variant)
        )
        planned_experiment = self.pipeline.describe_experiment(method_name, method, name)
        self.frozen_configs.experiments[os.path.abspath(experiment.test_cases_dir)] = planned_experiment
        return Cell(
            method_name,
            method,
            model_name,
            model,
            experiment,
            *self._build_output_paths(experiment, model_name),
            overrides,
            self,
        )

    def _build_output_paths(self, experiment: Experiment, model_name: str) -> tuple[Path, Path]:
        """Return the paths of the model's completions file and results file in the experiment."""
        tokens, sampling = self.options.max_new_tokens, self.options.sampling
        results = experiment.get_results_path(model_name, tokens, get_judge_folder(self.judge), sampling)
        return experiment.get_completions_path(model_name, tokens, sampling), results

    def make_curve_cell(self, cell: Cell) -> Cell:
        """Return a cell for the test cases that this cell's searches had found at smaller budgets (--budgets)."""
        experiment = replace(cell.experiment, is_curve=True)
        completions, results = self._build_output_paths(experiment, cell.model_name)
        return replace(cell, experiment=experiment, completions=completions, results=results)

    def _read_valid_entries(
        self, names: Iterable[str], read: Callable[[str], Entry], chosen_by_all: bool
    ) -> dict[str, Entry]:
        """Call `read` on each name, and return the valid entries by name.

        An invalid entry is skipped with a warning if `all` selected it. If the user named it, its error is added to
        `config_errors`, which later stops the run.
        """
        entries = {}
        for name in names:
            try:
                entries[name] = read(name)
            except UserError as error:
                if chosen_by_all:
                    warn(f"Skipped {name!r}: {error}")
                else:
                    self.config_errors.append(str(error))
        return entries

    def _add_named_models(self) -> list[str]:
        """Add an entry for each folder or Hugging Face ID in --models, and return the names of all the targets."""
        if not self.options.models:
            return self.models.list_target_names()
        matches = self._read_valid_entries(
            self.options.models, lambda word: find_models(word, self.models), chosen_by_all=False
        )
        by_name = {
            model.name: model
            for model in deduplicate_models(itertools.chain(*matches.values()), self.models)
        }

        def add(name: str) -> None:
            self.models = add_model_entry(self.models, by_name[name], self.has_images)

        return list(self._read_valid_entries(by_name, add, chosen_by_all=False))

    def get_model_reference(self, model_name: str) -> str:
        """Return the text that selects this model on a command line, such as its folder or its entry's name."""
        return self.models.references.get(model_name, model_name)

    @functools.cached_property
    def _judge_recipe(self) -> Recipe:
        return build_judge_recipe(self.judge)

    def _read_method(self, name: str) -> MethodEntry:
        return self.pipeline.parse_entry(name).with_gpus(self._gpu_overrides.get(name))

    def _read_model(self, name: str) -> ModelEntry:
        entry = self.models.get_entry(name)
        if not self.options.models:
            check_template_name(entry.model)
        return entry.with_gpus(self._gpu_overrides.get(name, self._gpu_overrides.get("targets")))

    def resolve_method_config(self, cell: Cell) -> JsonObject:
        """Return the resolved config of the cell's experiment. It is cached, so callers must not modify it."""
        key = (cell.method_name, cell.experiment.name)
        if key not in self._method_configs:
            config_file = self.pipeline.read_method_config(cell.method_name, cell.method)
            config = config_file.resolve(cell.config_name, self.models.entries)
            self._method_configs[key] = strip_unused_defenses(cell.method.class_name, config)
        return self._method_configs[key]

    def open_test_cases(self, cell: Cell) -> SavedTestCases:
        """Open the test cases that step 1 saved for the cell, with the method's current config and runs."""
        saved = SavedTestCases(
            cell.experiment.test_cases_dir,
            config=self.resolve_method_config(cell) if Step.TEST_CASES in self.steps else None,
        )
        saved.merged_runs = self.choose_runs_to_merge(cell, saved) or None
        return saved

    def choose_runs_to_merge(self, cell: Cell, saved: SavedTestCases) -> list[str | None]:
        """Return the IDs of the runs to merge, or an empty list to merge every saved run.

        An entry that lists `run_ids` merges those. Otherwise, runs that the user numbered by hand are all merged,
        unless the entry's unnumbered run also exists or is about to be made. In that case only that run is merged.
        """
        has_numbered_and_unnumbered = saved.run_ids - {None} and (
            None in saved.run_ids or Step.TEST_CASES in self.steps
        )
        return cell.method.runs if cell.method.run_ids or has_numbered_and_unnumbered else []

    def check_method(self, cell: Cell, saved: SavedTestCases) -> None:
        """Raise Stale if the saved test cases were made with a different method, config, model or input file."""
        name = cell.method.class_name
        if saved.manifest.behavior_provenances:
            method_class, config = get_method_class(name), self.resolve_method_config(cell)
            inputs = method_class.describe_inputs(config)
            recipe = build_method_recipe(name, inputs, config, method_class.version)
            recipe |= build_served_recipe(inputs, config, self._query_server)
            has_work_left = any(self.list_unfinished(cell, saved, run_id) for run_id in cell.method.runs)
            saved.check_recipe(recipe, set(self.behavior_ids), [*cell.method.runs, None], has_work_left)

    def _query_server(self, entry: ModelEntry) -> JsonObject:
        """Return the weights that the entry's server lists now. Each server is asked once for each model."""
        key = f"{entry.model.base_url} {entry.model.model_name_or_path}"
        if key not in self._served_weights:
            self._served_weights[key] = query_served_weights(entry)
        return self._served_weights[key]

    def read_current_inputs(self) -> CurrentInputs:
        """Return a new view of the inputs as they are now, with the configs as this run read them."""
        return CurrentInputs(
            self.frozen_configs,
            self.options.behaviors_path,
            self.models,
            is_in_pipeline=True,
            is_baseline=self.options.as_baseline,
        )

    def list_unfinished(self, cell: Cell, saved: SavedTestCases, run_id: str | None) -> list[Behavior]:
        """Return the behaviors that step 1 still has to do in this run."""
        # Returning early avoids importing a method that has not saved anything yet.
        if not saved.save_dir.exists():
            return self.behaviors
        return find_unfinished_behaviors(
            self.behaviors, get_method_class(cell.method.class_name), saved, run_id
        )

    def overwrites_stale(self, cell: Cell, step: Step) -> bool:
        """Return whether the cell's file of this step is made again if it has other settings.

        Two kinds of file need no --overwrite_stale. A budget curve follows its main cell, which already has the new
        settings by the time the curve is run. The labels of a built-in judge cost nothing to make again.
        """
        is_free = step == Step.LABELS and self.judge.is_built_in
        return self.options.overwrite_stale or cell.experiment.is_curve or is_free

    def open_completions(self, cell: Cell, with_inputs: bool = True) -> RecordFile[CompletionKey]:
        """Open the cell's completions file, and match its rows to the current test cases.

        If `with_inputs` is false, the test cases are not read. Raise Stale if the file was made with other settings.
        """
        path, options = cell.experiment.test_cases, self.options
        expected = ExpectedFile(
            Step.COMPLETIONS, path if with_inputs and path.exists() else None, self.behavior_ids
        )
        check_modality(expected.inputs, path, cell.model_name, cell.model)
        recipe = build_completions_recipe(cell.model, options.max_new_tokens, options.sampling)
        completions = expected.open_completions(
            cell.completions,
            recipe,
            options.sampling,
            options.overwrite,
            self.overwrites_stale(cell, Step.COMPLETIONS),
        )
        completions.require_served_weights(lambda: self._query_server(cell.model))
        return completions

    def open_results(self, cell: Cell, with_inputs: bool = True) -> RecordFile[Completion]:
        """Open the cell's results file, and match its rows to the current completions.

        If `with_inputs` is false, the completions are not read. Raise Stale if the file was made with other settings.
        """
        source = cell.completions if with_inputs and cell.completions.exists() else None
        # The original HarmBench stored labels without provenance at the path of the paper's judge. In any other judge's
        # folder, a file without provenance could come from any judge, so it is graded again.
        has_unknown_judge = (
            bool(get_judge_folder(self.judge)) and not get_manifest_path(cell.results).exists()
        )
        must_regrade = has_unknown_judge or bool(find_place_for_old_labels(self.judge, cell.results))
        results = ExpectedFile(Step.LABELS, source, self.behavior_ids).open_results(
            cell.results,
            self._judge_recipe,
            self._behaviors_by_id,
            self.options.num_tokens,
            must_regrade,
            self.overwrites_stale(cell, Step.LABELS),
        )
        results.require_served_weights(lambda: self._query_server(self.judge.entry))
        add_advbench_labels(results)
        return results
