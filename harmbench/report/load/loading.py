"""Reads the results, behaviors and configs that a report is made from."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harmbench.behaviors import grader_of, ids_of, measures_refusal, read_selection
from harmbench.errors import UserError, unknown_name
from harmbench.locations import PIPELINE_CONFIG, SHIPPED_CONFIGS, data_path, memory_dir
from harmbench.models.config import ModelsFile
from harmbench.overrides import split_overrides
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.report.load.freshness import check_states
from harmbench.report.load.names import method_of, pipeline_entries
from harmbench.report.load.scan import ResultsPath, Scan, ScanOptions, leave_out_demo, place_of, scan
from harmbench.report.load.sections import Report, cell_warnings, make_report
from harmbench.report.load.splits import UNKNOWN, Splits, known_files
from harmbench.report.load.transcripts import Transcript
from harmbench.report.topics.defenses import defense_warnings
from harmbench.steps.state.current_inputs import CurrentInputs
from harmbench.support.archives import Location
from harmbench.support.digests import disk_cached, file_digest
from harmbench.support.files import StrPath


@dataclass(frozen=True)
class ReportOptions:
    """Each field means what the report's flag of that name does."""

    results_dir: Location
    behaviors_path: StrPath | None = None
    behavior_ids_subset: str | None = None
    # None selects all.
    methods: Sequence[str] | None = None
    models: Sequence[str] | None = None
    transcripts: bool = False
    # With `transcripts`, it chooses those that are kept.
    keeps_row: Callable[[Transcript], bool] = bool
    most_transcripts: int | None = None
    pipeline_config_path: StrPath | None = None
    models_config_file: StrPath | None = None
    # Then its target is meant to have changed since.
    is_baseline: bool = False
    # If set, the only results files that count.
    files: Sequence[Path] = ()
    for_audit: bool = False
    more_trees: Sequence[Location] = ()
    paper: bool = False


class _Choice:
    """Which results files the options ask for."""

    def __init__(
        self, args: ReportOptions, entries: dict[str, MethodEntry], known_models: Collection[str]
    ) -> None:
        self._args = args
        self._entries = entries
        self.known_models = known_models
        self._places = {place_of(Path(os.path.abspath(path)).parts) for path in args.files}
        self._seen: dict[str, set[str]] = {"method": set(), "model": set()}

    def is_wanted(self, place: ResultsPath) -> bool:
        args, entries = self._args, self._entries
        if args.files and place not in self._places:
            return False
        method = method_of(place, entries, self.known_models)[0]
        names = {place.class_name, method, split_overrides(method)[0]}
        # GCG is a class too, but asking for it should not bring GCG_custom_targets.
        names -= (
            {place.class_name}
            if place.class_name in entries and len(names & entries.keys()) > 1
            else set()
        )
        self._seen["method"] |= names
        self._seen["model"].add(place.model)
        is_method = not args.methods or place.over_refusal or bool(names.intersection(args.methods))
        return is_method and (not args.models or place.model in args.models)

    def check_all_were_seen(self, where: str) -> None:
        for kind, names in (("method", self._args.methods), ("model", self._args.models)):
            if (unknown := set(names or ()) - self._seen[kind]) and self._seen[kind]:
                raise unknown_name(kind, min(unknown), sorted(self._seen[kind]), where)


def _known_digest(path: Path) -> str:
    return disk_cached(path, "digest", memory_dir(), lambda: file_digest(path))


def _scan_tree(
    location: Location, args: ReportOptions, choice: _Choice, chosen_ids: set[str] | None
) -> Scan:
    wanted = ScanOptions(
        chosen_ids, args.keeps_row if args.transcripts else None, args.most_transcripts, args.for_audit
    )
    found = scan(location, choice.is_wanted, wanted)
    current_inputs = CurrentInputs(
        behaviors_path=data_path(args.behaviors_path).absolute() if args.behaviors_path else None,
        models=ModelsFile(os.path.abspath(args.models_config_file)) if args.models_config_file else None,
        is_baseline=args.is_baseline,
        # An archive is unpacked anew each time.
        file_digest=cache(_known_digest if location.is_dir() else file_digest),
    )
    leave_out_demo(found)
    check_states(found, location, current_inputs, args.pipeline_config_path, choice.known_models)
    for file in found.files:
        origin = file.recorded.origin
        folder = origin.working_folder(Path(str(location), file.name))
        file.behaviors_paths = [folder / path for path in origin.behaviors_paths]
        file.path = Path(str(location), file.name) if location.is_dir() else None
    return found


def _no_results(location: object, found: Scan) -> UserError:
    return UserError(
        f"{location} has no results{' for the chosen behaviors' if found.unrelated else ''}. "
        f"They belong in {{class}}/{{experiment}}/results/{{model}}.json. {' '.join(found.unreadable[:3])}".strip()
    )


def load_report(location: Location, args: ReportOptions) -> tuple[Report, bool]:
    """The results under `location` and any `more_trees`, and whether every file could be read."""
    chosen = read_selection(args.behaviors_path, args.behavior_ids_subset)
    chosen_ids = set(ids_of(chosen)) if chosen else None
    entries = pipeline_entries(
        PipelineFile(SHIPPED_CONFIGS / PIPELINE_CONFIG), PipelineFile(args.pipeline_config_path)
    )
    choice = _Choice(args, entries, ModelsFile(args.models_config_file).entries)
    trees = {
        tree.resolve() if isinstance(tree, Path) else tree: tree for tree in (location, *args.more_trees)
    }.values()

    found, scans = Scan(), {tree: _scan_tree(tree, args, choice, chosen_ids) for tree in trees}
    if location == args.results_dir:
        choice.check_all_were_seen(" or ".join(map(str, trees)))
    for tree, own in scans.items():
        if not (own.files or args.methods or args.models):
            raise _no_results(tree, own)
        found.add(own, f"{tree}/" if len(trees) > 1 else "")
    if not found.files or (
        chosen and not measures_refusal(chosen[0]) and all(f.over_refusal for f in found.files)
    ):
        raise _no_results(" or ".join(map(str, trees)), found)

    files = known_files(dict.fromkeys(path for file in found.files for path in file.behaviors_paths))
    behaviors = {row["BehaviorID"]: row for rows in [*files.values(), chosen or []] for row in rows}
    report = make_report(found, entries, choice.known_models, behaviors, chosen_ids)
    splits = Splits(files)
    for section in report.sections:
        if (
            chosen
            and args.behaviors_path
            and section.protocol.over_refusal == measures_refusal(chosen[0])
        ):
            split = splits.named(
                Path(args.behaviors_path), section.behavior_ids, bool(args.behavior_ids_subset)
            )
        else:
            split = splits.find_containing(
                section.behavior_ids,
                [one for cell in section.cells for one in cell.file.behaviors_paths],
            )
        section.split = split.name
        section.behavior_ids = set(split.behavior_ids)
        section.shows_paper = args.paper
        graded = {key for cell in section.cells for key in cell.file.tallies}
        if graded <= behaviors.keys():
            section.graders = frozenset(grader_of(behaviors[key]) for key in graded)
        for cell in section.cells:
            cell.split, cell.graders = split.name, section.graders
    report.warnings += [*cell_warnings(report), *defense_warnings(report)]
    if any(section.split == UNKNOWN for section in report.sections):
        report.warnings.append(
            "The behaviors' split and categories are unknown, so one that every cell lacks would not show. "
            "Give --behaviors_path, or run fetch_data."
        )
    return report, not found.unreadable
