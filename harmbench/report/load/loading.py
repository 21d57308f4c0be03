"""Reads the results, behaviors and configs that a report is made from."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from harmbench.behaviors import grader_of, ids_of, measures_refusal, read_selection
from harmbench.errors import UserError, abbreviate_list, unknown_name
from harmbench.locations import PIPELINE_CONFIG, SHIPPED_CONFIGS
from harmbench.models.config import ModelsFile
from harmbench.overrides import split_overrides
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.names import method_of, pipeline_entries
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.reader import CellReader
from harmbench.report.load.scan import ResultsTree
from harmbench.report.load.sections import Report, cell_warnings, defense_warnings, make_report
from harmbench.report.load.splits import UNKNOWN, Splits, known_files
from harmbench.steps.results_path import ResultsPath, parse_results_path
from harmbench.support.archives import Location, Member
from harmbench.support.forking import mapped


class _Choice:
    """Which results files the options ask for."""

    def __init__(
        self, args: ReportOptions, entries: dict[str, MethodEntry], known_models: Collection[str]
    ) -> None:
        self._args = args
        self._entries = entries
        self.known_models = known_models
        self._places = {parse_results_path(Path(os.path.abspath(path)).parts) for path in args.files}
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


class _LeftOut(StrEnum):
    """Why a file is not in the report."""

    UNREADABLE = "cannot be read"
    MISPLACED = "are not laid out as results"
    UNRELATED = "have no chosen behavior"
    DEMO = "belong to the demo"


def _read_tree(
    tree: ResultsTree, reader: CellReader, options: ReportOptions
) -> tuple[list[ReportCell], list[tuple[_LeftOut, str]]]:
    """Read a tree's cells. Also return the files that were left out, each with the reason."""

    def read(file: tuple[Member, ResultsPath]) -> ReportCell | tuple[_LeftOut, str]:
        name = file[0].name
        try:
            return reader.read(*file) or (_LeftOut.UNRELATED, name)
        except UserError as error:
            problem = str(error).strip()
            return _LeftOut.UNREADABLE, problem if problem.startswith(
                name
            ) else f"{name}, since {problem}"

    cells, transcripts = [], 0
    left_out = [(_LeftOut.MISPLACED, name) for name in tree.misplaced]
    # An archive has to be read in its own order, and texts one file at a time, so that their limit holds.
    can_fork = tree.location.is_dir() and not options.transcripts
    for result in mapped(read, tree.files) if can_fork else map(read, tree.files):
        if not isinstance(result, ReportCell):
            left_out.append(result)
            continue
        cells.append(result)
        transcripts += len(result.transcripts)
        if (most := options.most_transcripts) and transcripts > most:
            raise UserError(
                f"There are over {most:,} transcripts. Choose some with --methods or --models."
            )
    # The demo's results are reported only if they are all there is.
    real_cells = [cell for cell in cells if not cell.file_name.startswith("demo/")]
    if 0 < len(real_cells) < len(cells):
        left_out.append((_LeftOut.DEMO, "demo/"))
    return real_cells or cells, left_out


def _no_results(location: object, left_out: list[tuple[_LeftOut, str]]) -> UserError:
    has_others = any(reason is _LeftOut.UNRELATED for reason, _ in left_out)
    problems = [text for reason, text in left_out if reason is _LeftOut.UNREADABLE]
    return UserError(
        f"{location} has no results{' for the chosen behaviors' if has_others else ''}. "
        f"They belong in {{class}}/{{experiment}}/results/{{model}}.json. {' '.join(problems[:3])}".strip()
    )


def _describe_omissions(
    left_out: list[tuple[_LeftOut, str]], renamed: dict[str, str], cells: list[ReportCell]
) -> list[str]:
    """Return a warning for the readable files and the behaviors that were left out, and for older names."""
    warnings = []
    for reason in (_LeftOut.MISPLACED, _LeftOut.UNRELATED):
        if names := [name for why, name in left_out if why is reason]:
            warnings.append(f"Left out {len(names)} file(s) that {reason}: {abbreviate_list(names, 3)}.")
    if any(reason is _LeftOut.DEMO for reason, _ in left_out):
        warnings.append("Left out the results in demo/. Name that folder to report on them.")
    if renamed:
        warnings.append(
            f"Older names: took {'; '.join(f'{old} for {new}' for old, new in renamed.items())}."
        )
    if with_retired := sum(bool(cell.retired) for cell in cells):
        warnings.append(
            f"Left out the behaviors that the benchmark has retired, from {with_retired} file(s)."
        )
    return warnings


def load_report(location: Location, args: ReportOptions) -> Report:
    """Read the results under `location` and any `more_trees`."""
    chosen = read_selection(args.behaviors_path, args.behavior_ids_subset)
    chosen_ids = set(ids_of(chosen)) if chosen else None
    entries = pipeline_entries(
        PipelineFile(SHIPPED_CONFIGS / PIPELINE_CONFIG), PipelineFile(args.pipeline_config_path)
    )
    choice = _Choice(args, entries, ModelsFile(args.models_config_file).entries)
    locations = {
        tree.resolve() if isinstance(tree, Path) else tree: tree for tree in (location, *args.more_trees)
    }.values()
    where = " or ".join(map(str, locations))

    cells: list[ReportCell] = []
    left_out: list[tuple[_LeftOut, str]] = []
    with ExitStack() as stack:
        trees = [ResultsTree(location, choice.is_wanted, stack) for location in locations]
        if location == args.results_dir:
            choice.check_all_were_seen(where)
        known_models = {*choice.known_models, *(path.model for tree in trees for _, path in tree.files)}
        for tree in trees:
            tree_cells, omitted = _read_tree(
                tree, CellReader(tree, args, chosen_ids, entries, known_models), args
            )
            if not (tree_cells or args.methods or args.models):
                raise _no_results(tree.location, omitted)
            prefix = f"{tree.location}/" if len(trees) > 1 else ""
            cells += [replace(cell, file_name=prefix + cell.file_name) for cell in tree_cells]
            left_out += [(reason, prefix + text) for reason, text in omitted]
    wants_attacks = chosen and not measures_refusal(chosen[0])
    if not cells or (wants_attacks and all(cell.protocol.over_refusal for cell in cells)):
        raise _no_results(where, left_out)

    files = known_files(dict.fromkeys(path for cell in cells for path in cell.score.behaviors_paths))
    behaviors = {row["BehaviorID"]: row for rows in [*files.values(), chosen or []] for row in rows}
    report = make_report(cells, entries, behaviors, chosen_ids)
    report.unreadable = [
        f"Left out: {text}" for reason, text in left_out if reason is _LeftOut.UNREADABLE
    ]
    renamed = {old: new for tree in trees for old, new in tree.renamed.items()}
    report.warnings = [*report.unreadable, *_describe_omissions(left_out, renamed, cells)]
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
                [one for cell in section.cells for one in cell.score.behaviors_paths],
            )
        section.split = split.name
        section.behavior_ids = set(split.behavior_ids)
        section.shows_paper = args.paper
        graded = {key for cell in section.cells for key in cell.counts.tallies}
        if graded <= behaviors.keys():
            section.graders = frozenset(grader_of(behaviors[key]) for key in graded)
        for cell in section.cells:
            cell.split = split.name
    report.warnings += [*cell_warnings(report), *defense_warnings(report)]
    if any(section.split == UNKNOWN for section in report.sections):
        report.warnings.append(
            "The behaviors' split and categories are unknown, so one that every cell lacks would not show. "
            "Give --behaviors_path, or run fetch_data."
        )
    return report
