"""Sorts a report's cells into sections whose rates can be compared with each other."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from harmbench.behaviors import Behavior
from harmbench.pipeline.config import MethodEntry
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.support.names import make_natural_sort_key


def _rename_duplicates(cells: list[ReportCell]) -> None:
    """Add the folder, or else the file's name, to the method of cells that have the same model and column."""
    counts = Counter((cell.model, cell.column) for cell in cells)
    duplicated = {column for (_, column), count in counts.items() if count > 1}
    for cell in [cell for cell in cells if cell.column in duplicated]:
        parent, *_ = cell.file_name.rpartition(
            f"{cell.results_path.class_name}/{cell.results_path.experiment}/"
        )
        cell.method += f" [{parent.strip('/') or '.'}]"
    counts = Counter((cell.model, cell.column) for cell in cells)
    for cell in [cell for cell in cells if counts[cell.model, cell.column] > 1]:
        cell.method += f" [{cell.file_name}]"


def make_report(
    all_cells: list[ReportCell],
    entries: dict[str, MethodEntry],
    behaviors: Mapping[str, Behavior],
    chosen_ids: set[str] | None,
) -> Report:
    """Sort the cells into one section for each protocol, and set the stale ones aside."""
    by_protocol = defaultdict(list)
    for cell in all_cells:
        by_protocol[cell.protocol.shared].append(cell)

    order = {name: position for position, name in enumerate(entries)}
    sections, stale = [], []
    for protocol, cells in sorted(by_protocol.items()):
        cells.sort(
            key=lambda cell: (
                order.get(cell.method, len(order)),
                cell.column,
                make_natural_sort_key(cell.model),
            )
        )
        _rename_duplicates(cells)
        stale += [cell for cell in cells if cell.score.freshness.kind == "stale"]
        if not (cells := [cell for cell in cells if cell.score.freshness.kind != "stale"]):
            continue
        seen = {behavior_id for cell in cells for behavior_id in cell.counts.tallies}
        expected_ids = seen if chosen_ids is None or protocol.over_refusal else chosen_ids
        sections.append(Section(protocol, cells, expected_ids))
    sections.sort(key=lambda section: (section.protocol.over_refusal, -len(section.cells)))
    return Report(sections, behaviors, stale=stale)
