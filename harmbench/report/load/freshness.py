"""Gives each results file its state, and a stale one the command that mends it."""

import contextlib
import os
import shlex
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from harmbench.errors import UserError
from harmbench.lineage.freshness import Freshness
from harmbench.lineage.input_locations import InputLocations
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.recipe import Recipe
from harmbench.locations import command_for
from harmbench.models.identity import BARE_MODEL_CONTENTS
from harmbench.overrides import as_words, split_overrides
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.units import as_flags
from harmbench.report.load.names import method_of, pipeline_entries
from harmbench.report.load.scan import NOT_RECORDED, Recorded, ResultsFile, Scan, TargetInfo
from harmbench.report.topics.curves import Curve, curve_of
from harmbench.runs.layout import PAPER_TOKENS, Experiment, Step, usual_input, variant_for
from harmbench.runs.protocol import Departure
from harmbench.runs.sampling import Sampling
from harmbench.steps.attack import Attack, attack_of
from harmbench.steps.state import state_of
from harmbench.steps.state.current_inputs import CurrentInputs
from harmbench.steps.summary import data_departures, target_departures
from harmbench.support.archives import Location, members
from harmbench.support.files import StrPath, digest
from harmbench.support.forking import mapped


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
    wanted = tuple(
        folder for folder in folders if any(name.startswith(folder) for name in found.with_provenance)
    )
    with tempfile.TemporaryDirectory(prefix="harmbench-") as temporary:
        if wanted:
            _unpack(location, wanted, Path(temporary))
        yield Path(temporary)


class _Finding(NamedTuple):
    state: Freshness
    # The command that mends a stale file.
    mend: str | None = None
    recorded: Recorded = NOT_RECORDED
    attack: Attack = Attack()
    departures: tuple[Departure, ...] = ()
    target: TargetInfo = TargetInfo()
    curve: Curve | None = None


class _Checker:
    def __init__(
        self, current_inputs: CurrentInputs, pipeline_path: StrPath | None, known_models: Collection[str]
    ) -> None:
        self._current_inputs = current_inputs
        self._pipeline_path = os.path.abspath(pipeline_path) if pipeline_path else None
        self._known_models = known_models
        self._pipelines: dict[tuple[Path, str | None], tuple[PipelineFile, dict[str, MethodEntry]]] = {}

    def check(self, file: ResultsFile, path: Path, can_be_mended: bool) -> _Finding:
        manifest = Manifest.of_records(path)
        origin = manifest.origin
        recorded = Recorded(manifest.settings, origin, manifest.runs)
        folder, place = origin.working_folder(path).absolute(), file.place
        tree = Path(*path.parts[: len(path.parts) - _depth(file, path)])
        variant = variant_for(place.over_refusal, place.prompt_set)
        experiment = Experiment(tree, place.class_name, place.experiment, variant)
        folder = folder if folder.is_dir() else Path.cwd()
        pipeline, entries = self._pipeline(origin, folder)
        method, made_for = method_of(place, entries, self._known_models)
        # Only a file that a pipeline made answers to its entry. One with no origin does not say.
        by_pipeline = origin.pipeline or (self._pipeline_path and not origin.folder)
        entry_name, entry_experiment = split_overrides(method)[0], split_overrides(place.experiment)[0]
        attack = attack_of(
            self._current_inputs.manifest_in(experiment.test_cases_dir), file.tallies.keys()
        )
        overrides = attack.overrides if entry_experiment != place.experiment else {}
        if entry_name in entries and by_pipeline:
            planned = pipeline.planned(entry_name, entries[entry_name], entry_experiment)
            planned = planned.model_copy(update={"overrides": overrides})
            self._current_inputs.snapshot.experiments[str(experiment.test_cases_dir)] = planned

        state = state_of(Step.LABELS, path, file.tallies.keys(), self._current_inputs)
        if state.kind == "stale":
            model = _reference_to(place.model, path) if can_be_mended and entry_name in entries else None
            choice = {
                "methods": entry_name,
                "models": model,
                "test_cases_from": made_for,
                "base_save_dir": tree,
            }
            settings = {"method_settings": [f"{entry_name}.{word}" for word in as_words(overrides)]}
            return _Finding(
                state,
                model and self._command(file, manifest, state, folder, choice | settings),
                recorded,
            )

        sources = origin.inputs_of(path)
        completions = Manifest.of_records(sources[-1]) if sources else None
        departures = data_departures(folder / name for name in origin.behaviors_paths)
        departures += target_departures(completions) if completions else []
        curve = curve_of(experiment, path, file.tallies.keys(), attack, self._current_inputs)
        return _Finding(state, None, recorded, attack, tuple(departures), _target_of(completions), curve)

    def _pipeline(
        self, origin: InputLocations, folder: Path
    ) -> tuple[PipelineFile, dict[str, MethodEntry]]:
        path = self._pipeline_path or origin.pipeline.get("pipeline_config_path")
        key = (folder, path if path and os.path.isfile(folder / path) else None)
        if key not in self._pipelines:
            pipeline = PipelineFile(key[1], self._current_inputs.snapshot.read_config, folder)
            self._pipelines[key] = pipeline, pipeline_entries(pipeline)
        return self._pipelines[key]

    def _command(
        self,
        file: ResultsFile,
        manifest: Manifest,
        state: Freshness,
        folder: Path,
        choice: Mapping[str, object],
    ) -> str:
        current_inputs, settings, origin = self._current_inputs, manifest.settings, manifest.origin
        recorded = {
            "mode": "local",
            **origin.pipeline,
            "models_config_file": origin.models_file,
            "behaviors_path": next(reversed(origin.behaviors_paths), None),
            "cls_path": origin.name or file.place.judge or None,
            "max_new_tokens": file.place.max_new_tokens,
            **_sampling_flags(file),
            "num_tokens": settings.get("num_tokens", PAPER_TOKENS),
        }
        given = {
            "pipeline_config_path": self._pipeline_path,
            "models_config_file": current_inputs.models and current_inputs.models.path,
            "behaviors_path": not file.over_refusal and current_inputs.behaviors_path,
        }
        flags = {**recorded, **{name: path for name, path in given.items() if path}, **choice}
        script = command_for("run_pipeline", folder)
        command = " && ".join(
            shlex.join([*script, *as_flags(**flags | more)]) for more in state.pipeline_flags
        )
        return command if folder.samefile(".") else f"cd {shlex.quote(str(folder))} && {command}"


def _sampling_flags(file: ResultsFile) -> dict[str, object]:
    if not file.place.sampling:
        return {}
    return vars(Sampling.of_folder(file.place.sampling)) | {
        "samples": max(file.samples.values(), default=1)
    }


def _target_of(manifest: Manifest | None) -> TargetInfo:
    if not (
        manifest and manifest.provenance and isinstance(model := manifest.settings.get("model"), dict)
    ):
        return TargetInfo()
    bare = {name: value for name, value in model.items() if name not in ("defenses", "reasoning_tokens")}
    contents = manifest.provenance.recipe.contents
    of_bare = {name: contents[name] for name in BARE_MODEL_CONTENTS if name in contents}
    calibration = {
        name: value for name, value in manifest.settings.items() if name.endswith("plain behaviours")
    }
    is_changed = bool(
        model.keys() & {"adapter", "system_message", "defenses", "revision", "quantization"}
    )
    is_as_on_the_hub = "commit" in (contents.get("model") or ()) and not is_changed
    return TargetInfo(
        bare=Recipe({"model": bare}, of_bare).id,
        defenses=tuple(defense["kind"] for defense in model.get("defenses", ())),
        calibration=digest(calibration),
        runs=tuple(manifest.runs),
        hub_name=model["model_name_or_path"] if is_as_on_the_hub else "",
    )


def _reference_to(model: str, results: Path) -> str | None:
    """What --models takes for the model of a results file. None if only Python can name it."""
    for origin in (Manifest.of_records(path).origin for path in (usual_input(results), results) if path):
        if origin.added_models:
            return origin.references.get(model)
    return model


def _depth(file: ResultsFile, path: Path) -> int:
    """How many parts of the path lie within the tree."""
    within_experiment = path.parts[::-1].index("results") + 1
    return within_experiment + file.place.experiment.count("/") + 2


def check_states(
    found: Scan,
    location: Location,
    current_inputs: CurrentInputs,
    pipeline_path: StrPath | None,
    known_models: Collection[str],
) -> None:
    """A file whose inputs cannot be read is left out, like one that cannot be read itself."""
    checker, readable = _Checker(current_inputs, pipeline_path, known_models), []
    with _on_disk(location, found) as root:

        def check(file: ResultsFile) -> _Finding | UserError:
            if not (root / file.name).exists():
                return _Finding(Freshness("unverified", "the labels have no provenance", Step.LABELS))
            try:
                return checker.check(
                    file, root / file.name, location.is_dir() and not current_inputs.is_baseline
                )
            except UserError as error:
                return error

        for file, outcome in zip(found.files, mapped(check, found.files), strict=True):
            if isinstance(outcome, UserError):
                found.unreadable.append(f"{file.name}, since {outcome}")
            else:
                vars(file).update(outcome._asdict())
                readable.append(file)
    found.files = readable
