"""An output's inputs as they are now: what the command at hand says of them, else wherever they were last found."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from baselines import as_the_method_sees
from baselines.recipe import method_recipe
from harmbench.behaviors import Behavior, read_behaviors
from harmbench.errors import UserError
from harmbench.experiments import MethodConfigFile
from harmbench.judges.description import judge_recipe
from harmbench.judges.selection import choose_refusal_judge, find_judge
from harmbench.locations import data_path
from harmbench.models.config import ModelsFile
from harmbench.models.identity import model_recipe
from harmbench.runs import format_1
from harmbench.runs.lineage import CURRENT, Recipe, State
from harmbench.runs.method_inputs import RowInputs
from harmbench.runs.origin import Origin
from harmbench.runs.provenance import Provenance
from harmbench.runs.stamps import Making, Stamps
from harmbench.steps.outputs import label_inputs
from harmbench.steps.snapshot import PlannedExperiment, Snapshot
from harmbench.support.digests import file_digest
from harmbench.support.files import StrPath, digest

_SUBJECT_OF = {"1": "the method", "2": "the model", "3": "the judge"}


@dataclass(frozen=True)
class FoundBehavior:
    behavior: Behavior
    file: Path

    @cached_property
    def label_inputs(self) -> dict[str, str]:
        return label_inputs(self.behavior, self.file)

    @cached_property
    def label_digest(self) -> str:
        return digest(self.label_inputs)


# By behaviour ID.
Rows = dict[str, FoundBehavior]


@dataclass
class Present:
    """It reads each file once, so make a new one to see later changes. Whatever cannot be found gives None."""

    snapshot: Snapshot = field(default_factory=Snapshot)
    # What the command was given. These beat what an output has recorded.
    behaviors_path: StrPath | None = None
    models: ModelsFile | None = None
    # Whether paths start from the current folder, as they do for a pipeline and its jobs, or from the recorded one.
    runs_here: bool = False
    # A baseline is the record of an earlier target, which is meant to have changed.
    is_baseline: bool = False
    file_digest: Callable[[Path], str] = field(default_factory=lambda: cache(file_digest))
    # A set that many models share is asked about many times in a row.
    stamps: Callable[[Path], Stamps] = field(default_factory=lambda: lru_cache(maxsize=1)(Stamps))
    _rows: dict[Path, Rows] = field(default_factory=dict)
    _models: dict[Path, ModelsFile] = field(default_factory=dict)

    @classmethod
    def for_step(cls, snapshot: Snapshot, models: ModelsFile, behaviors_path: StrPath | None) -> Self:
        """By hand, a step's models file speaks for its own model alone. A pipeline's speaks for every step."""
        is_planned = bool(snapshot.experiments)
        return cls(snapshot, behaviors_path, models if is_planned else None, runs_here=is_planned)

    def compare(self, recorded: Recipe, now: Recipe | None, step: str) -> State:
        """The state of an output as far as its recipe goes."""
        subject = _SUBJECT_OF[step]
        if now is None:
            return State("unverified", recorded.unchecked(recorded) or f"the config of {subject} cannot be found", step)
        changes = [one for one in recorded.changes(now) if not (self.is_baseline and "config.target_model" in one)]
        if changes:
            reason = f"{subject} changed after step {step}: {'; '.join(changes)}"
            return State("stale", reason, step, overwrite_from=step)
        doubt = recorded.unchecked(now)
        return State("unverified", doubt, step) if doubt else CURRENT

    def experiment(self, test_cases_dir: Path) -> PlannedExperiment | None:
        return self.snapshot.experiments.get(str(test_cases_dir))

    def rows(self, origin: Origin, folder: Path) -> Rows:
        paths = [folder / path for path in origin.behaviors_paths]
        if self.behaviors_path:
            paths.append(data_path(self.behaviors_path).absolute())
        found: Rows = {}
        for path in paths:
            if path not in self._rows:
                behaviors = read_behaviors(path) if path.is_file() else []
                self._rows[path] = {row["BehaviorID"]: FoundBehavior(row, path) for row in behaviors}
            found |= self._rows[path]
        return found

    def target(self, path: Path, provenance: Provenance) -> Recipe | None:
        name = provenance.origin.name or path.stem
        with self._in(provenance.origin.working_folder(path)):
            for models in self._models_files(provenance.origin):
                if name in models.entries:
                    return model_recipe(models.entry(name))
        return None

    def judge(self, path: Path, provenance: Provenance) -> Recipe | None:
        origin = provenance.origin
        # Format 1 has only the name of the judge's folder.
        name = origin.name or next((run.judge for run in provenance.runs if run.judge), None)
        if not name:
            return None
        is_refusal = any(run.measures_refusal for run in provenance.runs)
        if provenance.format == 1:  # there, a named judge of harm is always a departure from the paper
            is_refusal = not any(run.departures for run in provenance.runs)
        with self._in(origin.working_folder(path)):
            files = list(self._models_files(origin))
            having = [models for models in files if name in models.entries]
            # Any other name is a folder, a model on the hub or a judge that we ship.
            if not having and not (origin.name and files):
                return None
            try:
                models = (having or files)[0]
                return judge_recipe(choose_refusal_judge(name, models) if is_refusal else find_judge(name, models))
            except UserError:
                return None

    def method(self, making: Making, test_cases_dir: Path, folder: Path) -> tuple[Recipe | None, RowInputs]:
        """The recipe that the same experiment has now, and what it would read for each behaviour."""
        name = making.recipe.settings.get("method", "")
        with self._in(folder):
            config = self._method_config(making, test_cases_dir)
            config = config and as_the_method_sees(name, config)
            row_inputs = RowInputs(making.inputs, config)
            if config is None:
                return None, row_inputs
            if making.recipe.is_format_1:
                return Recipe({}, {}, format_1.method_settings(name, config)), row_inputs
            return method_recipe(name, making.inputs, config, version=None), row_inputs

    def _method_config(self, making: Making, test_cases_dir: Path) -> dict[str, Any] | None:
        origin = making.origin
        sources = [] if making.recipe.is_format_1 else [(origin.method_config, origin.name, origin.method_overrides)]
        if planned := self.experiment(test_cases_dir):
            sources.insert(0, (planned.method_config, planned.name, planned.overrides))
        entries: dict[str, Any] = {}
        for models in self._models_files(origin):
            entries = models.entries | entries
        for path, experiment_name, overrides in sources:
            with contextlib.suppress(UserError):
                config_file = MethodConfigFile(path, self.snapshot.read_config)
                return config_file.with_overrides(overrides).resolve(experiment_name, entries)
        return None

    def _models_files(self, origin: Origin) -> Iterator[ModelsFile]:
        """The likeliest first."""
        if self.models and (self.runs_here or not origin.added_models):
            yield self.models
        if origin.models_file and (path := Path(origin.models_file).absolute()).is_file():
            if path not in self._models:
                self._models[path] = ModelsFile(path, self.snapshot.read_config)
            yield self._models[path].with_entries(origin.added_models)

    def _in(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.runs_here or not folder.is_dir() else contextlib.chdir(folder)
