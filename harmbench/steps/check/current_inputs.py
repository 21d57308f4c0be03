"""An output's inputs as they are now: what the command at hand says of them, else wherever they were last found."""

import contextlib
import os
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Self

from baselines import METHODS, as_the_method_sees
from baselines.recipe import method_recipe
from harmbench.behaviors import read_recorded_behaviors
from harmbench.errors import UserError
from harmbench.experiments import MethodConfigFile
from harmbench.judges.description import judge_recipe
from harmbench.judges.selection import choose_refusal_judge, find_judge
from harmbench.lineage.entries import RunProvenance
from harmbench.lineage.freshness import CURRENT, Freshness
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.method_inputs import RowInputs
from harmbench.lineage.recipe import Recipe
from harmbench.locations import HERE, data_path
from harmbench.models.config import ModelsFile
from harmbench.models.identity import model_recipe
from harmbench.runs.layout import Step
from harmbench.steps.frozen_configs import FrozenConfigs, PlannedExperiment
from harmbench.steps.outputs import Rows, index_behaviors
from harmbench.support.digests import file_digest
from harmbench.support.files import JsonObject, StrPath

_SUBJECT_OF = {Step.TEST_CASES: "the method", Step.COMPLETIONS: "the model", Step.LABELS: "the judge"}


@dataclass
class CurrentInputs:
    """It reads each file once, so make a new one to see later changes. Whatever cannot be found gives None."""

    snapshot: FrozenConfigs = field(default_factory=FrozenConfigs)
    # What the command was given. These beat what an output has recorded.
    behaviors_path: StrPath | None = None
    models: ModelsFile | None = None
    # Whether paths start from the current folder, as they do for a pipeline and its jobs, or from the recorded one.
    runs_here: bool = False
    # A baseline is the record of an earlier target, which is meant to have changed.
    is_baseline: bool = False
    file_digest: Callable[[Path], str] = field(default_factory=lambda: cache(file_digest))
    # A set that many models share is asked about many times in a row.
    manifest_in: Callable[[Path], Manifest] = field(
        default_factory=lambda: lru_cache(1)(Manifest.of_test_cases)
    )
    _rows: dict[Path, Rows] = field(default_factory=dict)
    _models: dict[tuple[Path, str], ModelsFile] = field(default_factory=dict)

    @classmethod
    def for_step(
        cls, snapshot: FrozenConfigs, models: ModelsFile, behaviors_path: StrPath | None
    ) -> Self:
        """By hand, a step's models file speaks for its own model alone. A pipeline's speaks for every step."""
        is_planned = bool(snapshot.experiments)
        return cls(snapshot, behaviors_path, models if is_planned else None, runs_here=is_planned)

    def compare(self, recorded: Recipe, now: Recipe | None, step: Step) -> Freshness:
        """The state of an output as far as its recipe goes."""
        subject = _SUBJECT_OF[step]
        if now is None:
            reason = recorded.unchecked(recorded) or f"the config of {subject} cannot be found"
            return Freshness("unverified", reason, step, is_suspect=recorded.has_lost_files(None))
        ignored = ("config.target_model",) if self.is_baseline else ()
        if changes := recorded.changes(now, ignored, is_added_to=False):
            reason = f"{subject} changed after step {step}: {'; '.join(changes)}"
            return Freshness("stale", reason, step, overwrite_from=step)
        doubt = recorded.unchecked(now)
        return (
            Freshness("unverified", doubt, step, is_suspect=recorded.has_lost_files(now))
            if doubt
            else CURRENT
        )

    def experiment(self, test_cases_dir: Path) -> PlannedExperiment | None:
        return self.snapshot.experiments.get(str(test_cases_dir))

    def rows(self, origin: InputLocations, folder: Path) -> Rows:
        paths = [folder / path for path in origin.behaviors_paths]
        if self.behaviors_path:
            paths.append(data_path(self.behaviors_path).absolute())
        found: Rows = {}
        for path in paths:
            if path not in self._rows:
                self._rows[path] = index_behaviors(read_recorded_behaviors(path), path)
            found |= self._rows[path]
        return found

    def target(self, path: Path, manifest: Manifest) -> Recipe | None:
        origin = manifest.origin
        name, folder = origin.name or path.stem, self._start(origin.working_folder(path))
        for models in self._models_files(origin, folder):
            if name in models.entries:
                return model_recipe(models.entry(name), folder=folder)
        return None

    def judge(self, path: Path, manifest: Manifest) -> Recipe | None:
        name, folder = manifest.origin.name, self._start(manifest.origin.working_folder(path))
        files = list(self._models_files(manifest.origin, folder))
        if not (name and files):
            return None
        # A name that no file has is a folder, a model on the hub or a judge that we ship.
        models = next((models for models in files if name in models.entries), files[0])
        find = choose_refusal_judge if any(run.measures_refusal for run in manifest.runs) else find_judge
        try:
            return judge_recipe(find(name, models), folder)
        except UserError:
            return None

    def method(
        self, provenance: RunProvenance, test_cases_dir: Path, folder: Path
    ) -> tuple[Recipe | None, RowInputs]:
        """The recipe that the same experiment has now, and what it would read for each behavior."""
        name, folder = provenance.recipe.settings.get("method", ""), self._start(folder)
        config = self._method_config(provenance.origin, test_cases_dir, folder)
        config = config and as_the_method_sees(name, config)
        row_inputs = RowInputs(provenance.inputs, config, folder)
        if config is None:
            return None, row_inputs
        # A report runs no code that a results tree names, so it cannot know the version of a user's own.
        version = METHODS[name].version if name in METHODS else None
        return method_recipe(name, provenance.inputs, config, version, folder), row_inputs

    def _method_config(
        self, origin: InputLocations, test_cases_dir: Path, folder: Path
    ) -> JsonObject | None:
        sources = [(origin.method_config, origin.name, origin.method_overrides)] if origin.folder else []
        if planned := self.experiment(test_cases_dir):
            sources.insert(0, (planned.method_config, planned.name, planned.overrides))
        entries = ChainMap(*(models.entries for models in self._models_files(origin, folder)))
        for path, experiment_name, overrides in sources:
            with contextlib.suppress(UserError):
                config_file = MethodConfigFile(path and folder / path, self.snapshot.read_config)
                return config_file.with_overrides(overrides).resolve(experiment_name, entries)
        return None

    def _models_files(self, origin: InputLocations, folder: Path) -> Iterator[ModelsFile]:
        """The likeliest first."""
        if self.models and self.runs_here:
            yield self.models
        elif self.models and not origin.added_models:
            yield self._models_file(folder, os.path.abspath(self.models.path))
        if origin.models_file and (folder / origin.models_file).is_file():
            yield self._models_file(folder, origin.models_file).with_entries(origin.added_models)

    def _models_file(self, folder: Path, path: str) -> ModelsFile:
        if (folder, path) not in self._models:
            self._models[folder, path] = ModelsFile(folder / path, self.snapshot.read_config, folder)
        return self._models[folder, path]

    def _start(self, recorded: Path) -> Path:
        """The folder from which an output's relative paths start."""
        return HERE if self.runs_here or not recorded.is_dir() else recorded
