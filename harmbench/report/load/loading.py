"""Reads the results, behaviors and configs that a report is made from."""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from enum import StrEnum
from functools import cache
from pathlib import Path

from harmbench.behaviors import Behavior, get_behavior_ids, get_grader, measures_refusal, read_selection
from harmbench.errors import UserError, abbreviate_list, unknown_name
from harmbench.lineage.input_locations import make_path_portable
from harmbench.locations import PIPELINE_CONFIG, SHIPPED_CONFIGS
from harmbench.models.config import ModelsFile
from harmbench.overrides import split_overrides
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.run_record import list_requested_rows
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.grouping import find_superseded, make_report, withhold_earlier_weights
from harmbench.report.load.names import identify_method, read_pipeline_entries
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.reader import CellReader
from harmbench.report.load.scan import ResultsTree
from harmbench.report.load.sections import (
    Report,
    Section,
    collect_cell_warnings,
    collect_defense_warnings,
)
from harmbench.report.load.splits import UNKNOWN, Split, Splits, read_behavior_files
from harmbench.steps.results_path import ResultsPath, parse_results_path
from harmbench.support.archives import Location, Member
from harmbench.support.forking import map_in_processes


class _FileSelector:
    """Selects the results files that the options ask for, and remembers the methods and models that it sees."""

    def __init__(
        self, options: ReportOptions, entries: dict[str, MethodEntry], known_models: Collection[str]
    ) -> None:
        self._options = options
        self._entries = entries
        self._known_models = known_models
        self._chosen_paths = {
            parse_results_path(Path(os.path.abspath(path)).parts) for path in options.files
        }
        self._seen: dict[str, set[str]] = {"method": set(), "model": set()}

    def is_selected(self, results_path: ResultsPath) -> bool:
        """Return whether to read a results file. Over-refusal results are read whatever --methods says."""
        if self._options.files and results_path not in self._chosen_paths:
            return False
        method = identify_method(results_path, self._entries, self._known_models)[0]
        names = {results_path.class_name, method, split_overrides(method)[0]}
        # GCG names both an entry and a class. Asking for it should not also select GCG_custom_targets.
        if results_path.class_name in self._entries and len(names & self._entries.keys()) > 1:
            names.remove(results_path.class_name)
        self._seen["method"] |= names
        self._seen["model"].add(results_path.model)
        matches_method = (
            not self._options.methods
            or results_path.over_refusal
            or bool(names.intersection(self._options.methods))
        )
        return matches_method and (
            not self._options.models or results_path.model in self._options.models
        )

    def list_all_models(self) -> set[str]:
        """Return the models of the config and of every file seen, including the files that were not selected."""
        return {*self._known_models, *self._seen["model"]}

    def check_all_were_seen(self, where: str) -> None:
        """Raise UserError if --methods or --models has a name that no results file has."""
        for kind, names in (("method", self._options.methods), ("model", self._options.models)):
            if (unknown := set(names or ()) - self._seen[kind]) and self._seen[kind]:
                raise unknown_name(kind, min(unknown), sorted(self._seen[kind]), where)


class _LeftOut(StrEnum):
    """Lists the reasons why a file may be left out of the report."""

    UNREADABLE = "cannot be read"
    MISPLACED = "are not laid out as results"
    UNRELATED = "have no chosen behavior"
    DEMO = "belong to the demo"
    UNGRADED = "no longer have labels for a behaviors file"


def _read_tree(
    tree: ResultsTree, reader: CellReader, options: ReportOptions
) -> tuple[list[ReportCell], list[tuple[_LeftOut, str]]]:
    """Read a tree's cells. Also return the files that were left out, each with the reason."""

    def read(file: tuple[Member, ResultsPath]) -> tuple[list[ReportCell], list[tuple[_LeftOut, str]]]:
        name = file[0].name
        try:
            cells, ungraded = reader.read(*file)
        except UserError as error:
            problem = str(error).strip()
            message = problem if problem.startswith(name) else f"{name}, since {problem}"
            return [], [(_LeftOut.UNREADABLE, message)]
        omitted = [
            (
                _LeftOut.UNGRADED,
                f"{name} no longer has labels for {path}. Run the pipeline on that file again",
            )
            for path in map(make_path_portable, ungraded)
        ]
        return cells, omitted if cells or omitted else [(_LeftOut.UNRELATED, name)]

    cells, transcript_count = [], 0
    left_out = [(_LeftOut.MISPLACED, name) for name in tree.misplaced]
    # An archive has to be read in its own order. Transcripts are read one file at a time to enforce their limit.
    can_fork = tree.location.is_dir() and not options.transcripts
    for file_cells, omitted in map_in_processes(read, tree.files) if can_fork else map(read, tree.files):
        cells += file_cells
        left_out += omitted
        transcript_count += sum(len(cell.transcripts) for cell in file_cells)
        if (limit := options.most_transcripts) and transcript_count > limit:
            raise UserError(
                f"There are over {limit:,} transcripts. Choose some with --methods or --models."
            )
    # The demo's results are reported only if they are all there is.
    real_cells = [cell for cell in cells if not cell.file_name.startswith("demo/")]
    if 0 < len(real_cells) < len(cells):
        left_out.append((_LeftOut.DEMO, "demo/"))
    return real_cells or cells, left_out


def _make_no_results_error(location: object, left_out: list[tuple[_LeftOut, str]]) -> UserError:
    has_other_behaviors = any(reason is _LeftOut.UNRELATED for reason, _ in left_out)
    problems = [text for reason, text in left_out if reason in (_LeftOut.UNREADABLE, _LeftOut.UNGRADED)]
    return UserError(
        f"{location} has no results{' for the chosen behaviors' if has_other_behaviors else ''}. "
        f"They belong in {{class}}/{{experiment}}/results/{{model}}.json. {' '.join(problems[:3])}".strip()
    )


def _describe_omissions(
    left_out: list[tuple[_LeftOut, str]], renamed: dict[str, str], cells: list[ReportCell]
) -> list[str]:
    """Return warnings about the readable files and the behaviors that were left out, and about older names."""
    warnings = []
    for reason in (_LeftOut.MISPLACED, _LeftOut.UNRELATED):
        if names := [name for why, name in left_out if why is reason]:
            warnings.append(f"Left out {len(names)} file(s) that {reason}: {abbreviate_list(names, 3)}.")
    if any(reason is _LeftOut.DEMO for reason, _ in left_out):
        warnings.append("Left out the results in demo/. To report on them, pass that folder.")
    if renamed:
        warnings.append(
            f"Older names: took {'; '.join(f'{old} for {new}' for old, new in renamed.items())}."
        )
    if with_retired := sum(bool(cell.retired) for cell in cells):
        warnings.append(
            f"Left out the behaviors that the benchmark has retired, from {with_retired} file(s)."
        )
    for cell in cells:
        if cell.has_stale_curve and cell.score.freshness.kind != "stale":
            remedy = cell.fix_command or "run the same model again with --budgets"
            warnings.append(f"Left out the outdated curve of {cell.name}. To fix it: {remedy}")
    return warnings


def _describe_superseded(cell: ReportCell) -> str:
    freshness = cell.score.freshness
    reason = freshness.reason if freshness.kind == "stale" else "none of its rows is scored"
    text = f"Left out the labels of {cell.protocol.judge} for {cell.name}, since {reason}."
    return f"{text} To grade them again: {cell.fix_command}" if cell.fix_command else text


def _list_behaviors_paths(cells: list[ReportCell]) -> list[Path]:
    return list(dict.fromkeys(path for cell in cells for path in cell.score.behavior_set.paths))


def _attach_behaviors(
    cells: list[ReportCell], files: dict[Path, list[Behavior]], chosen: list[Behavior]
) -> None:
    """Give each cell the rows of all known behaviors files. Where two files have one ID, the cell's own wins."""

    @cache
    def index_rows(paths: tuple[Path, ...]) -> dict[str, Behavior]:
        own_files = [files.get(path.resolve(), []) for path in paths]
        return {row["BehaviorID"]: row for rows in (*files.values(), chosen, *own_files) for row in rows}

    for cell in cells:
        cell.behaviors = index_rows(cell.score.behavior_set.paths)


def _name_splits_apart(sections: list[Section]) -> None:
    """Name a section's split by its files' paths if another one has the same name, and pass the name to its cells."""
    name_counts = Counter((section.protocol, section.split) for section in sections)
    for section in sections:
        if name_counts[section.protocol, section.split] > 1:
            paths = map(make_path_portable, _list_behaviors_paths(section.cells))
            section.split = " and ".join(paths) or section.split
        for cell in section.cells:
            cell.split = section.split


def _read_requests(location: Location, selector: _FileSelector, report: Report) -> dict[str, float]:
    """Return the limits that the recorded runs asked for, and note in the report the results that they lack."""
    if not (isinstance(location, Path) and location.is_dir()):
        return {}
    try:
        requested = list_requested_rows(location)
    except UserError as error:
        report.warnings.append(str(error))
        return {}
    for name in requested:
        path = parse_results_path(Path(name).parts)
        if path and not (location / name).exists() and selector.is_selected(path):
            report.unfinished[name] = path
    return requested


def load_report(location: Location, options: ReportOptions) -> Report:
    """Read the results in `location` and in `options.more_trees` into a report.

    A file that cannot be read is left out with a warning. Raise UserError if no results match the options.
    """
    chosen = read_selection(options.behaviors_path, options.behavior_ids_subset)
    entries = read_pipeline_entries(
        PipelineFile(SHIPPED_CONFIGS / PIPELINE_CONFIG), PipelineFile(options.pipeline_config_path)
    )
    selector = _FileSelector(options, entries, ModelsFile(options.models_config_file).entries)
    locations = {
        tree.resolve() if isinstance(tree, Path) else tree: tree
        for tree in (location, *options.more_trees)
    }.values()
    where = " or ".join(map(str, locations))

    cells: list[ReportCell] = []
    left_out: list[tuple[_LeftOut, str]] = []
    with ExitStack() as stack:
        trees = [ResultsTree(location, selector.is_selected, stack) for location in locations]
        if location == options.results_dir:
            selector.check_all_were_seen(where)
        known_models = selector.list_all_models()
        for tree in trees:
            tree_cells, omitted = _read_tree(
                tree, CellReader(tree, options, chosen, entries, known_models), options
            )
            if not (tree_cells or options.methods or options.models):
                raise _make_no_results_error(tree.location, omitted)
            prefix = f"{tree.location}/" if len(trees) > 1 else ""
            withhold_earlier_weights(tree_cells)
            cells += [replace(cell, file_name=prefix + cell.file_name) for cell in tree_cells]
            left_out += [(reason, prefix + text) for reason, text in omitted]
    wants_attacks = chosen and not measures_refusal(chosen[0])
    if not cells or (wants_attacks and all(cell.protocol.over_refusal for cell in cells)):
        raise _make_no_results_error(where, left_out)

    superseded = set(find_superseded(cells))
    warnings = [_describe_superseded(cell) for cell in cells if cell in superseded]
    cells = [cell for cell in cells if cell not in superseded]
    behavior_files = read_behavior_files(_list_behaviors_paths(cells))
    _attach_behaviors(cells, behavior_files, chosen or [])
    report = make_report(cells, entries)
    report.unreadable = [
        f"Left out: {text}" for reason, text in left_out if reason is _LeftOut.UNREADABLE
    ]
    report.ungraded = [text for reason, text in left_out if reason is _LeftOut.UNGRADED]
    warnings += [f"{text}." for text in report.ungraded]
    renamed = {old: new for tree in trees for old, new in tree.renamed.items()}
    report.warnings = [*report.unreadable, *_describe_omissions(left_out, renamed, cells), *warnings]
    requested = _read_requests(location, selector, report)
    splits = Splits(behavior_files)
    for section in report.sections:
        if (
            chosen
            and options.behaviors_path
            and section.protocol.over_refusal == measures_refusal(chosen[0])
        ):
            split = splits.identify(
                Path(options.behaviors_path), get_behavior_ids(chosen), bool(options.behavior_ids_subset)
            )
        else:
            split = splits.find_containing(section.behavior_ids, _list_behaviors_paths(section.cells))
            # A sample is complete without the rest of its split, unless a run has asked for more rows than it has.
            sizes = [cell.score.sample_size for cell in section.cells]
            wanted = max(*sizes, *(requested.get(cell.file_name, 0) for cell in section.cells), 0)
            if all(sizes) and wanted <= len(section.behavior_ids):
                name = f"a sample of {len(section.behavior_ids)} from {split.name}"
                split = Split(name, frozenset(section.behavior_ids))
        section.split = split.name
        section.behavior_ids = set(split.behavior_ids)
        section.shows_paper = options.paper
        graded = {
            key: cell.behaviors.get(key, {}) for cell in section.cells for key in cell.counts.letters
        }
        if all(graded.values()):
            section.graders = frozenset(map(get_grader, graded.values()))
    _name_splits_apart(report.sections)
    for cell in report.stale:
        cell.split = " and ".join(path.name for path in cell.score.behavior_set.paths) or UNKNOWN
    report.warnings += [*collect_cell_warnings(report), *collect_defense_warnings(report)]
    if not chosen and any(section.split == UNKNOWN for section in report.sections):
        report.warnings.append(
            "The behaviors' split and categories are unknown, so a behavior that is missing from every cell "
            "would go unnoticed. Give --behaviors_path, or run fetch_data."
        )
    return report
