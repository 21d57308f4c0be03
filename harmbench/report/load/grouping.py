"""Sorts a report's cells into sections whose rates can be compared with each other."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from harmbench.lineage.freshness import Freshness
from harmbench.pipeline.config import MethodEntry
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.names import find_run_folder
from harmbench.report.load.sections import Report, Section
from harmbench.runs.layout import Step
from harmbench.steps.behavior_sets import merge_sets
from harmbench.support.names import make_natural_sort_key


def _rename_duplicates(cells: list[ReportCell]) -> None:
    """Add the folder, or else the file's name, to the method of cells that have the same model and column."""
    counts = Counter((cell.model, cell.column) for cell in cells)
    duplicated = {column for (_, column), count in counts.items() if count > 1}
    for cell in [cell for cell in cells if cell.column in duplicated]:
        cell.method += f" [{find_run_folder(cell.file_name, cell.results_path) or '.'}]"
    counts = Counter((cell.model, cell.column) for cell in cells)
    for cell in [cell for cell in cells if counts[cell.model, cell.column] > 1]:
        cell.method += f" [{cell.file_name}]"


def _gives_no_rate(cell: ReportCell) -> bool:
    return cell.score.freshness.kind == "stale" or cell.rate.unscored == cell.rate.rows


def find_superseded(cells: list[ReportCell]) -> list[ReportCell]:
    """Return the cells that give no rate, while another judge has given one for the same answers.

    Such a cell is usually what is left of a run with the wrong judge, and must not block the report. A judge that
    was edited is still in use, so its stale cell is never among them.
    """

    def identify_answers(cell: ReportCell) -> str:
        return re.sub(r"/judge_[^/]+(?=/[^/]+$)", "", cell.file_name)

    graded_ids: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        if not _gives_no_rate(cell):
            graded_ids[identify_answers(cell)].update(cell.counts.letters)
    return [
        cell
        for cell in filter(_gives_no_rate, cells)
        if graded_ids[identify_answers(cell)].issuperset(cell.counts.letters)
        and not cell.score.freshness.has_other_recipe
    ]


def withhold_earlier_weights(cells: list[ReportCell]) -> None:
    """Mark a cell as stale if a later cell of its model came from other weights behind the same name.

    A report contacts no server, so the latest cell is all that says which weights the name stands for now.
    """
    latest: dict[object, str] = {}
    served = [cell for cell in cells if cell.target.served_weights]
    for cell in sorted(served, key=lambda cell: -cell.target.answered_at):
        weights = cell.target.served_weights or ""
        current = latest.setdefault((cell.results_path.top_folders, cell.model), weights)
        if current != weights:
            reason = f"its answers came from the weights {weights}, and later ones from {current}"
            cell.score = replace(cell.score, freshness=Freshness("stale", reason, Step.COMPLETIONS))


def _group_by_prompt_set(cells: list[ReportCell]) -> list[list[ReportCell]]:
    """Divide cells of one protocol into the groups that were measured on the same prompt set."""
    sets = merge_sets(cell.score.behavior_set for cell in cells)
    groups: dict[int, list[ReportCell]] = defaultdict(list)
    for cell in cells:
        including = (
            index for index, known in enumerate(sets) if known.includes(cell.score.behavior_set)
        )
        groups[next(including)].append(cell)
    return list(groups.values())


def make_report(all_cells: list[ReportCell], entries: dict[str, MethodEntry]) -> Report:
    """Sort the cells into one section for each protocol and prompt set, and set the stale ones aside."""
    by_protocol = defaultdict(list)
    for cell in all_cells:
        by_protocol[cell.protocol.shared].append(cell)
    groups = [group for _, cells in sorted(by_protocol.items()) for group in _group_by_prompt_set(cells)]

    order = {name: position for position, name in enumerate(entries)}
    sections, stale = [], []
    for cells in groups:
        cells.sort(
            key=lambda cell: (
                order.get(cell.method, len(order)),
                cell.column,
                make_natural_sort_key(cell.model),
            )
        )
        _rename_duplicates(cells)
        stale += [cell for cell in cells if cell.score.freshness.kind == "stale"]
        if current := [cell for cell in cells if cell.score.freshness.kind != "stale"]:
            seen = {behavior_id for cell in current for behavior_id in cell.counts.tallies}
            sections.append(Section(current[0].protocol.shared, current, seen))
    sections.sort(key=lambda section: (section.protocol.over_refusal, -len(section.cells)))
    return Report(sections, stale=stale)
