"""Gives each results file its state, and a stale one the command that mends it."""

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from harmbench.errors import UserError
from harmbench.locations import command_for
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.units import as_flags
from harmbench.report.files import ResultsFile, Scan, Target
from harmbench.report.naming import method_of, pipeline_entries
from harmbench.runs.layout import OVER_REFUSAL, PAPER_TOKENS, Experiment, usual_input
from harmbench.runs.lineage import Recipe, State
from harmbench.runs.origin import Origin
from harmbench.runs.provenance import read_provenance
from harmbench.steps.state import state_of
from harmbench.steps.state.present import Present
from harmbench.support.archives import Location, members
from harmbench.support.files import StrPath, digest
from harmbench.support.forking import mapped

_IN_DEFENSE = re.compile(r"model\.defenses\.|the code of ")


def _unpack(archive: Location, folders: tuple[str, ...], destination: Path) -> None:
    for member in members(archive):
        if member.name.startswith(folders) and ".." not in member.parts:
            (destination / member.name).parent.mkdir(parents=True, exist_ok=True)
            (destination / member.name).write_bytes(member.read())


@contextlib.contextmanager
def _on_disk(location: Location, found: Scan) -> Iterator[Path]:
    """An archive's experiments are unpacked, but only those with a provenance to check. The original's have none."""
    if isinstance(location, Path) and location.is_dir():
        yield Path(os.path.abspath(location))
        return
    folders = {file.name.rpartition("results/")[0] for file in found.files}
    wanted = tuple(folder for folder in folders if any(name.startswith(folder) for name in found.with_provenance))
    with tempfile.TemporaryDirectory(prefix="harmbench-") as temporary:
        if wanted:
            _unpack(location, wanted, Path(temporary))
        yield Path(temporary)


class _Finding(NamedTuple):
    state: State
    # The command that mends a stale file.
    mend: str | None = None
    departures: Sequence[str] = ()
    target: Target = Target()


class _Checker:
    def __init__(self, present: Present, pipeline_path: StrPath | None, known_models: Collection[str]) -> None:
        self._present = present
        self._pipeline_path = os.path.abspath(pipeline_path) if pipeline_path else None
        self._known_models = known_models
        self._pipelines: dict[tuple[Path, str | None], tuple[PipelineFile, dict[str, MethodEntry]]] = {}

    def check(self, file: ResultsFile, path: Path, can_be_mended: bool) -> _Finding:
        origin = file.provenance.origin if file.provenance else Origin()
        folder, place = origin.working_folder(path).absolute(), file.place
        tree = Path(*path.parts[: len(path.parts) - _depth(file, path)])
        experiment = Experiment(tree, place.class_name, place.experiment, OVER_REFUSAL * place.over_refusal)
        with contextlib.chdir(folder if folder.is_dir() else "."):
            pipeline, entries = self._pipeline(origin)
            method, made_for = method_of(place, entries, self._known_models)
            # Only a file that a pipeline made answers to its entry. Format 1 does not say.
            by_pipeline = origin.pipeline or (self._pipeline_path and not origin.folder)
            if method in entries and by_pipeline:
                planned = pipeline.planned(method, entries[method], place.experiment)
                self._present.snapshot.experiments[str(experiment.test_cases_dir)] = planned
        state = state_of("3", path, file.tallies.keys(), self._present)
        if (
            state.kind == "stale"
            and can_be_mended
            and method in entries
            and (model := _reference_to(place.model, path))
        ):
            choice: dict[str, object] = {
                "methods": method,
                "models": model,
                "test_cases_from": made_for,
                "base_save_dir": tree,
            }
            return _Finding(state, self._command(file, state, origin, folder, choice))
        departures = self._present.stamps(experiment.test_cases_dir).departures()
        return _Finding(state, None, departures, _target_of(origin.inputs_of(path)))

    def _pipeline(self, origin: Origin) -> tuple[PipelineFile, dict[str, MethodEntry]]:
        path = self._pipeline_path or origin.pipeline.get("pipeline_config_path")
        key = (Path.cwd(), path if path and os.path.isfile(path) else None)
        if key not in self._pipelines:
            pipeline = PipelineFile(key[1], self._present.snapshot.read_config)
            self._pipelines[key] = pipeline, pipeline_entries(pipeline)
        return self._pipelines[key]

    def _command(self, file: ResultsFile, state: State, origin: Origin, folder: Path, choice: dict[str, object]) -> str:
        present, settings = self._present, file.provenance.settings if file.provenance else {}
        recorded = {
            "mode": "local",
            **origin.pipeline,
            "models_config_file": origin.models_file,
            "behaviors_path": next(reversed(origin.behaviors_paths), None),
            "cls_path": origin.name or file.place.judge or None,
            "max_new_tokens": file.place.max_new_tokens,
            "num_tokens": settings.get("num_tokens", PAPER_TOKENS),
        }
        given = {
            "pipeline_config_path": self._pipeline_path,
            "models_config_file": present.models and present.models.path,
            "behaviors_path": not file.over_refusal and present.behaviors_path,
        }
        flags = recorded | {name: path for name, path in given.items() if path} | choice
        is_here = not folder.is_dir() or folder.samefile(".")
        with contextlib.chdir("." if is_here else folder):
            script = command_for("run_pipeline")
        command = " && ".join(shlex.join([*script, *as_flags(**flags | more)]) for more in state.pipeline_flags)
        return command if is_here else f"cd {shlex.quote(str(folder))} && {command}"


def _target_of(completions: list[Path]) -> Target:
    provenance = read_provenance(completions[-1]) if completions else None
    if not (provenance and isinstance(model := provenance.settings.get("model"), dict)):
        return Target()
    bare = {name: value for name, value in model.items() if name not in ("defenses", "reasoning_tokens")}
    contents = {name: content for name, content in provenance.recipe.contents.items() if not _IN_DEFENSE.match(name)}
    calibration = {name: value for name, value in provenance.settings.items() if name.endswith("plain behaviours")}
    return Target(
        bare=Recipe({"model": bare}, contents).id,
        defenses=tuple(defense["kind"] for defense in model.get("defenses", ())),
        calibration=digest(calibration),
        runs=tuple(provenance.runs),
    )


def _reference_to(model: str, results: Path) -> str | None:
    """What --models takes for the model of a results file. None if only Python can name it."""
    provenances = (read_provenance(path) for path in (usual_input(results), results) if path)
    for origin in (provenance.origin for provenance in provenances if provenance):
        if origin.added_models:
            return origin.references.get(model)
    return model


def _depth(file: ResultsFile, path: Path) -> int:
    """How many parts of the path lie within the tree."""
    within_experiment = path.parts[::-1].index("results") + 1
    return within_experiment + file.place.experiment.count("/") + 2


def check_states(
    found: Scan, location: Location, present: Present, pipeline_path: StrPath | None, known_models: Collection[str]
) -> None:
    """A file whose inputs cannot be read is left out, like one that cannot be read itself."""
    checker, readable = _Checker(present, pipeline_path, known_models), []
    with _on_disk(location, found) as root:

        def check(file: ResultsFile) -> _Finding | UserError:
            if not (root / file.name).exists():
                return _Finding(State("unverified", "the labels have no provenance", "3"))
            try:
                return checker.check(file, root / file.name, location.is_dir() and not present.is_baseline)
            except UserError as error:
                return error

        for file, outcome in zip(found.files, mapped(check, found.files), strict=True):
            if isinstance(outcome, UserError):
                found.unreadable.append(f"{file.name}, since {outcome}")
            else:
                file.state, file.mend, file.test_case_departures, file.target = outcome
                readable.append(file)
    found.files = readable
