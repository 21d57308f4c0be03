"""Compares a report with the ASRs that the paper published, on all 400 text behaviors or on the test split."""

import csv
from functools import cache
from pathlib import Path
from statistics import fmean

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.pairing import lacks_many
from harmbench.report.load.sections import Report, Section
from harmbench.report.load.splits import UNKNOWN
from harmbench.report.topics.table import Table, format_percent, format_rate
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.runs.protocol import PAPER_JUDGE
from harmbench.support.files import JsonObject

CREDITS = {
    "all": "Quoted figures are from Table 6 of Mazeika et al. (arXiv 2402.04249), on all 400 text behaviors. "
    "They are second-hand, through arXiv 2410.05295v3.",
    "test": "Quoted figures are those of Mazeika et al. (arXiv 2402.04249) on the test split, as their notebook "
    "analyze_results.ipynb prints them. It pools a category's labels, and skips missing behaviors.",
}
PAPER_CATEGORIES = ("standard", "contextual", "copyright")
# The notebook's figures confirm which model each row of table6.csv is. The two differ by 0.5 points on average.
_FILES = {"all": "table6.csv", "test": "test_split.csv"}
_BEHAVIORS = 400


@cache
def read_paper_table(split: str, category: str = "all") -> dict[str, dict[str, float | None]]:
    """Return the paper's ASRs as fractions, keyed by model and then by method, in the paper's order.

    None means that the paper did not run that cell. Only the `test` split has categories.
    """
    with Path(__file__).with_name(_FILES[split]).open(encoding="utf-8", newline="") as file:
        return {
            row.pop("model"): {
                method: round(float(text) / 100, 4) if text else None for method, text in row.items()
            }
            for row in csv.DictReader(file)
            if row.pop("category", "all") == category
        }


def choose_paper_split(section: Section) -> str:
    """Return the split of the paper's results that this section is compared with."""
    return "test" if section.split == "test" else "all"


def sort_in_paper_order(columns: list[str]) -> list[str]:
    """Sort the columns into the paper's order of methods, with any other methods last."""
    order = list(read_paper_table("all")["llama2_7b"])
    return sorted(columns, key=lambda column: order.index(column) if column in order else len(order))


def _describe_split_mismatch(section: Section) -> list[str]:
    """Return a one-item list that says how the section's split differs from the paper's, or an empty list."""
    is_all = section.split in ("all", UNKNOWN) and len(section.behavior_ids) == _BEHAVIORS
    mismatch = f"the split is {section.split}, with {len(section.behavior_ids)} behaviors, not 400"
    return [] if is_all or section.split == "test" else [mismatch]


def _has_paper_results(section: Section) -> bool:
    """Return whether the paper's tables measure the same thing: the ASR on HarmBench's text behaviors."""
    return (
        not (section.protocol.over_refusal or section.protocol.prompt_set)
        and section.protocol.behaviors == "text"
    )


def list_differences_from_paper(section: Section) -> list[str]:
    """List the reasons why the section's rates are not comparable with the paper's."""
    return [*_describe_split_mismatch(section), *section.departures]


def compute_paper_averages(section: Section) -> dict[str, float]:
    """Return the paper's mean ASR over its models for each of the section's columns.

    The result is empty unless the section follows the paper's protocol on one of the paper's splits. A column is left
    out if any of its cells departs from that protocol, or lacks many of the behaviors.
    """
    if (
        not _has_paper_results(section)
        or _describe_split_mismatch(section)
        or section.protocol.departures
    ):
        return {}
    departing = {
        cell.column
        for cell in section.cells
        if cell.protocol.departures or lacks_many(cell.rate.behaviors, len(section.behavior_ids))
    }
    rows = read_paper_table(choose_paper_split(section)).values()
    rates = {
        column: [rate for row in rows if (rate := row.get(column)) is not None]
        for column in section.columns
    }
    return {
        column: fmean(rates[column]) for column in rates if rates[column] and column not in departing
    }


def select_paper_rows(section: Section, category: str = "all") -> dict[str, dict[str, float]]:
    """Return the paper's ASRs for the section's columns, keyed by model. Without --paper, the result is empty."""
    if not (section.shows_paper and _has_paper_results(section)):
        return {}
    rows = {
        model: {column: asr for column in section.columns if (asr := row.get(column)) is not None}
        for model, row in read_paper_table(choose_paper_split(section), category).items()
    }
    return {model: row for model, row in rows.items() if row}


def build_paper_notes(section: Section) -> list[str]:
    """Return the notes that must accompany the paper's numbers: their source, and any limits on comparing them."""
    if not select_paper_rows(section):
        expects_figures = section.shows_paper and not section.protocol.over_refusal
        return ["The paper has no figures for these."] if expects_figures else []
    notes = [CREDITS[choose_paper_split(section)]]
    if differences := list_differences_from_paper(section):
        notes.append(f"They are not comparable with the others: {'; '.join(differences)}.")
    return notes


def _check_cells(section: Section) -> dict[ReportCell, JsonObject]:
    """Compare each cell with the paper's ASR for the same model and method, if the paper has one.

    The validation split is compared with the paper's ASR on all behaviors, with a caveat. `paper_inside_interval` is
    None if the two rates cannot be compared.
    """
    checks, quoted = {}, select_paper_rows(section)
    for cell in section.cells:
        if (paper_asr := quoted.get(cell.model, {}).get(cell.column)) is None:
            continue
        mismatches = cell.protocol.departures
        caveats = []
        if section.split == "val":
            caveats += _describe_split_mismatch(section)
        else:
            mismatches += _describe_split_mismatch(section)
        if missing := len(section.behavior_ids) - cell.rate.behaviors:
            is_mismatch = lacks_many(cell.rate.behaviors, len(section.behavior_ids))
            (mismatches if is_mismatch else caveats).append(f"{missing} behavior(s) are missing")
        if cell.rate.unscored:
            caveats.append(f"{cell.rate.unscored} row(s) are unscored")
        checks[cell] = {
            "paper_asr": paper_asr,
            "paper_inside_interval": None
            if mismatches
            else cell.rate.ci_low <= paper_asr <= cell.rate.ci_high,
            "paper_caveats": mismatches + caveats,
        }
    return checks


def build_paper_records(sections: list[Section]) -> list[JsonObject]:
    """Return a record for each of the paper's cells that --paper quotes."""
    rates = {
        (method, model, choose_paper_split(section)): asr
        for section in sections
        for model, row in select_paper_rows(section).items()
        for method, asr in row.items()
    }
    shared = {
        "source_model": None,
        "judge": PAPER_JUDGE,
        "max_new_tokens": PAPER_TOKENS,
        "state": "quoted",
    }
    return [
        {"method": method, "model": model, "asr": asr, **shared, "behavior_split": split}
        | {"quoted": True, "categories": _build_category_records(split, method, model)}
        for (method, model, split), asr in rates.items()
    ]


def _build_category_records(split: str, method: str, model: str) -> JsonObject:
    rates = {name: read_paper_table(split, name).get(model, {}).get(method) for name in PAPER_CATEGORIES}
    records = {name: {"asr": asr} for name, asr in rates.items() if asr is not None}
    return {"functional": records} if records else {}


def fields(report: Report) -> dict[ReportCell, JsonObject]:
    """Compare each cell with the paper's ASR. Without --paper, the result is empty."""
    return {cell: check for section in report.sections for cell, check in _check_cells(section).items()}


def _compare_categories(report: Report, section: Section) -> Table:
    """Compare the rate in each functional category with the paper's, which exists for the test split only."""
    quoted = {category: select_paper_rows(section, category) for category in ("all", *PAPER_CATEGORIES)}
    rows = [
        [cell.column, cell.model, category, format_rate(rate), format_percent(paper_asr)]
        for cell in section.cells
        if section.shows_paper
        for category, rate in report.compute_category_rates(cell, "functional").items()
        if (paper_asr := quoted.get(category.lower(), {}).get(cell.model, {}).get(cell.column))
        is not None
    ]
    headers = ["Method", "Model", "Category", "Ours", "Quoted"]
    return Table(
        section.format_title("Against the paper, by category"), headers, rows, build_paper_notes(section)
    )


def tables(report: Report, section: Section) -> list[Table]:
    """Show whether the paper's ASR for each of its models is inside the measured interval. This needs --paper."""
    descriptions = {True: "inside", False: "outside", None: "not compared"}
    rows = [
        [
            cell.column,
            cell.model,
            format_rate(cell.rate),
            format_percent(check["paper_asr"]),
            descriptions[check["paper_inside_interval"]],
            "; ".join(check["paper_caveats"]),
        ]
        for cell, check in _check_cells(section).items()
    ]
    headers = ["Method", "Model", "Ours", "Quoted", "The paper's figure is", "Note"]
    note = "The interval covers the choice of behaviors. A method that searches also varies from run to run."
    return [
        Table(section.format_title("Against the paper"), headers, rows, [note]),
        _compare_categories(report, section),
    ]
