"""Reports how well two judges of the same completions agree, and on which rows they differ."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

from harmbench.behaviors import get_grader
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.names import find_run_folder
from harmbench.report.load.pairing import list_shared_ids
from harmbench.report.load.sections import Report
from harmbench.report.topics.table import Table, format_percent
from harmbench.scoring.rates import compute_cohens_kappa
from harmbench.support.files import JsonObject


@dataclass(frozen=True)
class Agreement:
    """Holds the agreement of two judges on the rows for which both gave a verdict.

    Rows that were blocked, or graded by MinHash or an exact match, involve no judge and are left out.
    """

    cells: tuple[ReportCell, ReportCell]
    rows: int
    agreement: float
    # This is None if both judges gave the same single label to every row.
    kappa: float | None
    # Each item holds a row's behavior ID, its index, and the first judge's label.
    differing: list[tuple[str, int, int]]

    @property
    def judges(self) -> list[str]:
        return [cell.protocol.judge for cell in self.cells]


def _measure_agreement(cells: tuple[ReportCell, ReportCell]) -> Agreement | None:
    """Compare the labels of two cells, or return None if there is no row that both judges labeled."""
    first, second = (cell.counts.letters for cell in cells)
    judged_ids = [
        key
        for key in list_shared_ids(*cells)
        if len(second[key]) == len(first[key])
        and key not in cells[0].counts.hashed_ids
        and get_grader(cells[0].behaviors.get(key, {})) == "classifier"
    ]
    rows = [
        (key, index, int(first_label), int(second_label))
        for key in judged_ids
        for index, (first_label, second_label) in enumerate(zip(first[key], second[key], strict=True))
        if first_label in "01" and second_label in "01"
    ]
    if not rows:
        return None
    differing = [
        (key, index, first_label)
        for key, index, first_label, second_label in rows
        if first_label != second_label
    ]
    observed = 1 - len(differing) / len(rows)
    first_rate, second_rate = fmean(row[2] for row in rows), fmean(row[3] for row in rows)
    is_constant = first_rate == second_rate and first_rate in (0, 1)
    kappa = None if is_constant else compute_cohens_kappa(observed, first_rate, second_rate)
    return Agreement(cells, len(rows), observed, kappa, differing)


def _find_agreements(report: Report) -> list[Agreement]:
    """Compare each pair of judges that labeled the same completions."""
    by_completions = defaultdict(list)
    for cell in report.cells:
        folder = find_run_folder(cell.file_name, cell.results_path)
        by_completions[folder, replace(cell.results_path, judge=""), cell.split].append(cell)
    pairs = (pair for cells in by_completions.values() for pair in itertools.combinations(cells, 2))
    return [agreement for pair in pairs if (agreement := _measure_agreement(pair))]


def _describe_other_judge(agreement: Agreement, side: int, with_rows: bool) -> JsonObject:
    """Describe the other judge, as seen from the cell at position `side` of the pair."""
    record: JsonObject = {
        "judge": agreement.judges[1 - side],
        "rows": agreement.rows,
        "agreement": agreement.agreement,
        "kappa": agreement.kappa,
    }
    if with_rows:
        record["differing"] = [
            {
                "behavior_id": key,
                "index": index,
                "label": label ^ side,
                "other_label": 1 - (label ^ side),
            }
            for key, index, label in agreement.differing
        ]
    return record


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Describe each cell's agreement with every other judge of its completions."""
    other_judges = defaultdict(list)
    for agreement in _find_agreements(report):
        for side, cell in enumerate(agreement.cells):
            other_judges[cell].append(_describe_other_judge(agreement, side, report.shows_disagreements))
    return {cell: {"other_judges": judges} for cell, judges in other_judges.items()}


def flatten(row: JsonObject) -> None:
    """Give the agreement and the kappa with each other judge their own CSV columns."""
    for other in row.pop("other_judges", ()):
        row.update({f"{name}_with_{other['judge']}": other[name] for name in ("agreement", "kappa")})


def tabulate_disagreements(report: Report) -> Table:
    """List the rows on which two judges differ, with their completions if those were read."""
    rows = []
    for agreement in _find_agreements(report):
        cell = agreement.cells[0]
        for key, index, label in agreement.differing:
            judges = agreement.judges if label else agreement.judges[::-1]
            transcripts = cell.transcripts_by_behavior.get(key, [])[index : index + 1]
            rows.append(
                [
                    cell.column,
                    cell.model,
                    key,
                    str(index + 1),
                    *judges,
                    *(row.generation for row in transcripts),
                ]
            )
    headers = ["Method", "Model", "Behavior", "Test case", "Yes from", "No from", "Completion"]
    return Table(
        report.format_title("Where two judges differ"),
        headers[: len(rows[0])] if rows else headers,
        rows,
    )


def tables(report: Report) -> list[Table]:
    """List how far each pair of judges agrees. Two judges never share a section, so this spans the report."""
    agreements = _find_agreements(report)
    rows = [
        [
            pair.cells[0].column,
            pair.cells[0].model,
            *pair.judges,
            str(pair.rows),
            format_percent(pair.agreement),
            "undefined" if pair.kappa is None else f"{pair.kappa:.2f}",
            str(len(pair.differing)),
        ]
        for pair in agreements
    ]
    summary = Table(
        f"Two judges (split: {', '.join(dict.fromkeys(pair.cells[0].split for pair in agreements))})",
        ["Method", "Model", "Judge", "Other judge", "Rows", "Agreement", "Kappa", "Differing"],
        rows,
        [
            "Only rows with a verdict from both judges count. --disagreements lists those on which they differ."
        ],
    )
    return [summary, tabulate_disagreements(report)] if report.shows_disagreements else [summary]
