"""Finds an output's inputs as they are now, so that they can be compared with what its manifest recorded.

An input comes from the current command if that names it, and otherwise from the location in the manifest.
"""

import contextlib
import os
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Self

from baselines import METHODS, strip_unused_defenses
from baselines.recipe import build_method_recipe
from harmbench.behaviors import read_recorded_behaviors
from harmbench.errors import UserError
from harmbench.experiments import MethodConfigFile
from harmbench.judges.description import build_judge_recipe
from harmbench.judges.selection import choose_refusal_judge, find_judge
from harmbench.lineage.entries import RunProvenance
from harmbench.lineage.freshness import CURRENT, Freshness
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.method_inputs import RowInputs
from harmbench.lineage.recipe import Recipe
from harmbench.locations import HERE, resolve_data_path
from harmbench.models.config import ModelsFile
from harmbench.models.identity import build_model_recipe
from harmbench.runs.layout import Step
from harmbench.steps.frozen_configs import FrozenConfigs, PlannedExperiment
from harmbench.steps.outputs import BehaviorsById, index_behaviors
from harmbench.support.digests import digest_file
from harmbench.support.files import JsonObject, StrPath

_RECIPE_SUBJECTS = {
    Step.TEST_CASES: "the method",
    Step.COMPLETIONS: "the model",
    Step.LABELS: "the judge",
}


@dataclass
class CurrentInputs:
    """Looks up the behaviors, models, judges and method configs that outputs would be made from now.

    Each file is read only once, so create a new instance to see later changes.
    """

    frozen_configs: FrozenConfigs = field(default_factory=FrozenConfigs)
    # These two come from the current command, and take priority over the locations that an output has recorded.
    behaviors_path: StrPath | None = None
    models: ModelsFile | None = None
    # In a pipeline and its jobs, relative paths start from the current folder. Otherwise they start from the folder
    # that the output has recorded.
    is_in_pipeline: bool = False
    # A baseline holds the results of an earlier version of the target, so a changed target does not make it stale.
    is_baseline: bool = False
    file_digest: Callable[[Path], str] = field(default_factory=lambda: cache(digest_file))
    # The latest manifest is cached, because test cases that many models share are checked many times in a row.
    read_test_cases_manifest: Callable[[Path], Manifest] = field(
        default_factory=lambda: lru_cache(1)(Manifest.read_for_test_cases)
    )
    _behaviors_cache: dict[Path, BehaviorsById] = field(default_factory=dict)
    _models_cache: dict[tuple[Path, str], ModelsFile] = field(default_factory=dict)

    @classmethod
    def from_step_configs(
        cls, frozen_configs: FrozenConfigs, models: ModelsFile, behaviors_path: StrPath | None
    ) -> Self:
        """Return the current inputs for a step that is about to check its input files.

        A pipeline uses one models file for every step, so earlier steps are checked against it. The models file of a
        step that is run by hand describes only that step's model, so it is not used for the check.
        """
        is_planned = bool(frozen_configs.experiments)
        return cls(
            frozen_configs, behaviors_path, models if is_planned else None, is_in_pipeline=is_planned
        )

    def compare_recipes(self, recorded: Recipe, current: Recipe | None, step: Step) -> Freshness:
        """Return an output's freshness, judging by its recipe alone. `current` is None if its config was not found."""
        subject = _RECIPE_SUBJECTS[step]
        if current is None:
            reason = recorded.explain_unverified(recorded) or f"the config of {subject} cannot be found"
            return Freshness("unverified", reason, step, is_suspect=recorded.has_lost_files(None))
        ignored = ("config.target_model",) if self.is_baseline else ()
        if changes := recorded.describe_changes(current, ignored, is_added_to=False):
            if not recorded.describe_changes(current, ("judge.version",)):
                # The user has changed nothing, and an upgrade must not take away a number.
                return Freshness("unverified", "an earlier version of the judge gave the labels", step)
            reason = f"{subject} changed after step {step}: {'; '.join(changes)}"
            return Freshness("stale", reason, step, has_other_recipe=True)
        if doubt := recorded.explain_unverified(current):
            return Freshness("unverified", doubt, step, is_suspect=recorded.has_lost_files(current))
        return CURRENT

    def get_planned_experiment(self, test_cases_dir: Path) -> PlannedExperiment | None:
        """Return the plan's experiment for this folder of test cases, or None if the plan has none."""
        return self.frozen_configs.experiments.get(str(test_cases_dir))

    def read_behaviors(self, locations: InputLocations, folder: Path) -> BehaviorsById:
        """Read the behaviors files that an output recorded, and then the command's. A later file's row wins."""
        paths = [folder / path for path in locations.behaviors_paths]
        if self.behaviors_path:
            paths.append(resolve_data_path(self.behaviors_path).absolute())
        behaviors: BehaviorsById = {}
        for path in paths:
            behaviors |= self.read_behaviors_file(path)
        return behaviors

    def read_behaviors_file(self, path: Path) -> BehaviorsById:
        """Read one behaviors file. The result is empty if it is not on this machine, and must not be modified."""
        if path not in self._behaviors_cache:
            self._behaviors_cache[path] = index_behaviors(read_recorded_behaviors(path), path)
        return self._behaviors_cache[path]

    def find_target_recipe(self, path: Path, manifest: Manifest) -> Recipe | None:
        """Return the current recipe of a completions file's target, or None if no models file has its entry."""
        locations = manifest.locations
        name, folder = (
            locations.name or path.stem,
            self._choose_base_folder(locations.find_working_folder(path)),
        )
        for models in self._list_models_files(locations, folder):
            if name in models.entries:
                return build_model_recipe(models.get_entry(name), folder=folder)
        return None

    def find_judge_recipe(self, path: Path, manifest: Manifest) -> Recipe | None:
        """Return the current recipe of a results file's judge, or None if the judge cannot be found."""
        name, folder = (
            manifest.locations.name,
            self._choose_base_folder(manifest.locations.find_working_folder(path)),
        )
        files = list(self._list_models_files(manifest.locations, folder))
        if not (name and files):
            return None
        # A name that is in no models file is a folder, a Hugging Face model or a built-in judge, so any file will do.
        models = next((models for models in files if name in models.entries), files[0])
        find = choose_refusal_judge if any(run.measures_refusal for run in manifest.runs) else find_judge
        try:
            return build_judge_recipe(find(name, models), folder)
        except UserError:
            return None

    def find_method_recipe(
        self, provenance: RunProvenance, test_cases_dir: Path, folder: Path
    ) -> tuple[Recipe | None, RowInputs]:
        """Return the current recipe of an experiment, and the inputs that it would now read for each behavior.

        The recipe is None if the method's config cannot be found.
        """
        name, folder = provenance.recipe.settings.get("method", ""), self._choose_base_folder(folder)
        config = self._resolve_method_config(provenance.locations, test_cases_dir, folder)
        config = config and strip_unused_defenses(name, config)
        row_inputs = RowInputs(provenance.inputs, config, folder)
        if config is None:
            return None, row_inputs
        # A report never imports code that a results folder names, so the version of a user's own method is unknown.
        version = METHODS[name].version if name in METHODS else None
        return build_method_recipe(name, provenance.inputs, config, version, folder), row_inputs

    def _resolve_method_config(
        self, locations: InputLocations, test_cases_dir: Path, folder: Path
    ) -> JsonObject | None:
        """Return an experiment's config from the plan, or else from its recorded file. Return None if both fail."""
        sources = (
            [(locations.method_config, locations.name, locations.method_overrides)]
            if locations.folder
            else []
        )
        if planned := self.get_planned_experiment(test_cases_dir):
            sources.insert(0, (planned.method_config, planned.name, planned.overrides))
        entries = ChainMap(*(models.entries for models in self._list_models_files(locations, folder)))
        for path, experiment_name, overrides in sources:
            with contextlib.suppress(UserError):
                config_file = MethodConfigFile(path and folder / path, self.frozen_configs.read_config)
                return config_file.with_overrides(overrides).resolve(experiment_name, entries)
        return None

    def _list_models_files(self, locations: InputLocations, folder: Path) -> Iterator[ModelsFile]:
        """Yield the models files in which to look up an output's models: first the command's, then the recorded one."""
        if self.models and self.is_in_pipeline:
            yield self.models
        elif self.models and not locations.added_models:
            yield self._read_models_file(folder, os.path.abspath(self.models.path))
        if locations.models_file and (folder / locations.models_file).is_file():
            yield self._read_models_file(folder, locations.models_file).with_entries(
                locations.added_models
            )

    def _read_models_file(self, folder: Path, path: str) -> ModelsFile:
        if (folder, path) not in self._models_cache:
            self._models_cache[folder, path] = ModelsFile(
                folder / path, self.frozen_configs.read_config, folder
            )
        return self._models_cache[folder, path]

    def _choose_base_folder(self, recorded: Path) -> Path:
        """Return the folder from which an output's relative paths start: the recorded one, or the current one."""
        return HERE if self.is_in_pipeline or not recorded.is_dir() else recorded
