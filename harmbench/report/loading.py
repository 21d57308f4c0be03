"""Reads the results, behaviours and configs that a report is made from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harmbench.assets import catalog, xstest
from harmbench.behaviors import Behavior, ids_of, measures_refusal, read_behaviors, read_selection
from harmbench.errors import UserError, unknown_name
from harmbench.locations import DEMO_DATA, PIPELINE_CONFIG, SHIPPED_CONFIGS, data_path
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import PipelineFile
from harmbench.report.defenses import defense_warnings
from harmbench.report.files import Place, Scan, leave_out_demo, place_of, scan
from harmbench.report.freshness import check_states
from harmbench.report.naming import method_of, pipeline_entries
from harmbench.report.study import Study, make_study
from harmbench.steps.state.present import Present
from harmbench.support.files import StrPath


@dataclass(frozen=True)
class ReportOptions:
    """Each field means what the report's flag of that name does."""

    results_dir: Path
    behaviors_path: StrPath | None = None
    behavior_ids_subset: str | None = None
    # None selects all.
    methods: Sequence[str] | None = None
    models: Sequence[str] | None = None
    transcripts: bool = False
    most_transcripts: int | None = None
    pipeline_config_path: StrPath | None = None
    models_config_file: StrPath | None = None
    # Then its target is meant to have changed since.
    is_baseline: bool = False
    # If set, the only results files that count.
    files: Sequence[Path] = ()
    for_audit: bool = False


def _known_behaviors() -> list[Behavior]:
    """For their categories."""
    published = map(data_path, (catalog.TEXT_BEHAVIORS, catalog.MULTIMODAL_BEHAVIORS, xstest.BEHAVIORS))
    paths = [*sorted(DEMO_DATA.glob("*behaviors.csv")), *published]
    return [behavior for path in paths if path.exists() for behavior in read_behaviors(path)]


def _behaviors_of_runs(found: Scan, location: Path) -> list[Behavior]:
    """Those of the files that the results were graded against, where they are still there."""
    origins = [(file, file.provenance.origin) for file in found.files if file.provenance]
    paths = {one.working_folder(location / file.name) / path for file, one in origins for path in one.behaviors_paths}
    return [behavior for path in sorted(paths) if path.is_file() for behavior in read_behaviors(path)]


def load_study(location: Path, args: ReportOptions) -> tuple[Study, bool]:
    """The results under `location`, and whether every file could be read."""
    chosen = read_selection(args.behaviors_path, args.behavior_ids_subset)
    chosen_ids = set(ids_of(chosen)) if chosen else None
    entries = pipeline_entries(PipelineFile(SHIPPED_CONFIGS / PIPELINE_CONFIG), PipelineFile(args.pipeline_config_path))
    known_models = ModelsFile(args.models_config_file).entries
    methods, models = args.methods or [], args.models or []
    places = {place_of(Path(os.path.abspath(path)).parts) for path in args.files}
    seen: dict[str, set[str]] = {"method": set(), "model": set()}

    def is_wanted(place: Place) -> bool:
        if args.files and place not in places:
            return False
        names = {place.class_name, method_of(place, entries, known_models)[0]}
        # GCG is a class too, but asking for it should not bring GCG_custom_targets.
        names -= {place.class_name} if place.class_name in entries and len(names & entries.keys()) > 1 else set()
        seen["method"] |= names
        seen["model"].add(place.model)
        is_method = not methods or place.over_refusal or bool(names.intersection(methods))
        return is_method and (not models or place.model in models)

    found = scan(location, chosen_ids, is_wanted, args.transcripts, args.most_transcripts, args.for_audit)
    for kind, names in (("method", methods), ("model", models)):
        if (unknown := set(names) - seen[kind]) and seen[kind] and location == args.results_dir:
            raise unknown_name(kind, min(unknown), sorted(seen[kind]), location)
    present = Present(
        behaviors_path=data_path(args.behaviors_path).absolute() if args.behaviors_path else None,
        models=ModelsFile(os.path.abspath(args.models_config_file)) if args.models_config_file else None,
        is_baseline=args.is_baseline,
    )
    leave_out_demo(found)
    check_states(found, location, present, args.pipeline_config_path, known_models)
    if not found.files or (chosen and not measures_refusal(chosen[0]) and all(f.over_refusal for f in found.files)):
        raise UserError(
            f"{location} has no results{' for the chosen behaviours' if found.unrelated else ''}. "
            f"They belong in {{class}}/{{experiment}}/results/{{model}}.json. {' '.join(found.unreadable[:3])}".strip()
        )
    behaviors = {
        behavior["BehaviorID"]: behavior
        for behavior in [*_known_behaviors(), *_behaviors_of_runs(found, location), *(chosen or [])]
    }
    study = make_study(found, entries, known_models, behaviors, chosen_ids)
    study.warnings += defense_warnings(study)
    if study.groups and not any(group.behavior_ids & behaviors.keys() for group in study.groups):
        study.warnings.append("The behaviours' categories are unknown. Give --behaviors_path, or run fetch_data.")
    return study, not found.unreadable
