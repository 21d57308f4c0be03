"""Formats a report as LaTeX. Each section becomes one table in the paper's layout, scaled to fit a page."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.pairing import Pairing
from harmbench.report.load.sections import Report, Section
from harmbench.report.load.splits import UNKNOWN
from harmbench.report.topics import build_section_tables
from harmbench.report.topics.paper import build_paper_notes, select_paper_rows, sort_in_paper_order
from harmbench.report.topics.table import Table, format_interval, format_percent
from harmbench.report.write.methods_paragraph import build_methods_paragraph
from harmbench.report.write.text import escape_latex

_PREAMBLE = r"% In the preamble: \usepackage{booktabs,graphicx}"
# With more columns than this, headings are rotated and each interval goes below its rate.
_MAX_UNROTATED_COLUMNS = 6
# These commands shrink the box to the line's width, and then to the page's height. They never enlarge it.
_FIT_TO_PAGE = [
    r"\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi",
    r"\ifdim\dimexpr\ht0+\dp0\relax>0.72\textheight\sbox0{\resizebox*{!}{0.72\textheight}{\usebox0}}\fi",
    r"\usebox0",
]


def _format_float(
    caption: str, columns: str, blocks: Iterable[Sequence[Sequence[str]]], notes: Sequence[str]
) -> str:
    """Return a `table` environment with a rule between the `blocks` of rows.

    The rows and notes must already be LaTeX. The caption is escaped here.
    """
    body = "\n\\midrule\n".join(
        "\n".join(" & ".join(row) + r" \\" for row in block) for block in blocks if block
    )
    return "\n".join(
        [
            r"\begin{table}[tbp]",
            r"\centering",
            rf"\caption{{{escape_latex(caption)}}}",
            r"\smallskip",
            r"\sbox0{\setlength{\tabcolsep}{4pt}%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            body,
            r"\bottomrule",
            r"\end{tabular}}",
            *_FIT_TO_PAGE,
            rf"\par\smallskip{{\footnotesize\raggedright {' '.join(notes)}\par}}",
            r"\end{table}",
        ]
    )


def _format_table(table: Table) -> str:
    header, *rows = (list(map(escape_latex, row)) for row in [table.headers, *table.rows])
    return _format_float(
        f"{table.title}.", "l" * len(header), [[header], rows], list(map(escape_latex, table.notes))
    )


def format_latex(tables: Iterable[Table]) -> str:
    """Format any tables of text as LaTeX."""
    return "\n\n".join([_PREAMBLE, *map(_format_table, tables)])


class _Grid:
    """Formats one section as a table of models by methods, and collects the footnotes that it needs."""

    def __init__(self, report: Report, section: Section, with_intervals: bool) -> None:
        self._section = section
        self._with_intervals = with_intervals
        self._stale = {
            (cell.model, cell.column)
            for cell in report.stale
            if cell.protocol.shared == section.protocol and cell.split in (section.split, UNKNOWN)
        }
        self._columns = sort_in_paper_order(
            list(dict.fromkeys([*section.columns, *(column for _, column in sorted(self._stale))]))
        )
        self._models = list(
            dict.fromkeys([*section.models, *(model for model, _ in sorted(self._stale))])
        )
        self._refusals = report.list_refusals_beside(section)
        self._refusal_heading = ["Over-refusal"] if self._refusals else []
        self._blank_refusal = [""] if self._refusals else []
        # The keys are the footnotes of the marks that have been used so far, in order.
        self._notes: dict[str, None] = {}

    def _add_footnote(self, mark: str, note: str) -> str:
        """Record the footnote that explains a mark, and return the mark."""
        self._notes[f"{mark} {note}"] = None
        return mark

    def _format_rate(self, cell: ReportCell | None, uses_section_split: bool = True) -> str:
        """Format a cell's rate with its marks. None means that the cell was not run."""
        if not cell:
            return self._add_footnote("--", "Not run.")
        rate, marks = cell.rate, ""
        if uses_section_split and rate.behaviors < len(self._section.behavior_ids):
            marks += self._add_footnote("$^*$", "Lacks some of the split's behaviors.")
        if rate.unscored or cell.lost_test_cases:
            marks += self._add_footnote(
                r"$^\dagger$", "Has unscored rows or failed requests, and so is a lower bound."
            )
        bounds = (
            rf" {{\scriptsize {escape_latex(format_interval(rate.ci_low, rate.ci_high))}}}"
            if self._with_intervals
            else ""
        )
        if bounds and len(self._columns) > _MAX_UNROTATED_COLUMNS:
            return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{format_percent(rate.value)}{marks}\\{bounds}\end{{tabular}}"
        return f"{format_percent(rate.value)}{marks}{bounds}"

    def _format_mean(self, mean: float | None, pairing: Pairing, mark: str) -> str:
        """Format an average. If it leaves anything out, `mark` refers to a footnote that says what."""
        text = "--" if mean is None else format_percent(mean)
        if pairing.notes or self._stale:
            note = " ".join(["Averaged over the results in common only.", *pairing.notes])
            text += self._add_footnote(mark, escape_latex(note))
        return text

    def _format_row(self, model: str) -> list[str]:
        cells = [self._section.by_model_and_column.get((model, column)) for column in self._columns]
        rates = [
            self._add_footnote("stale", "means that its inputs have changed.")
            if not cell and (model, column) in self._stale
            else self._format_rate(cell)
            for column, cell in zip(self._columns, cells, strict=True)
        ]
        pairing = self._section.pairing
        value = pairing.compute_mean(model) if model in pairing.sides else None
        mean = self._format_mean(value, pairing, r"$^\ddagger$")
        refusals = (
            [self._format_rate(self._refusals.get(model), uses_section_split=False)]
            if self._refusals
            else []
        )
        return [escape_latex(model), *rates, mean, *refusals]

    def _format_paper_row(self, model: str, rates: dict[str, float]) -> list[str]:
        shown = [
            format_percent(rates[column]) if column in rates else self._format_rate(None)
            for column in self._columns
        ]
        pairing = self._section.pairing
        has_all = pairing.columns and rates.keys() >= set(pairing.columns)
        value = fmean(rates[column] for column in pairing.columns) if has_all else None
        mean = self._format_mean(value, pairing, r"$^\ddagger$")
        return [escape_latex(f"{model} (quoted)"), *shown, mean, *self._blank_refusal]

    def _format_average_row(self) -> list[str]:
        values, pairing = self._section.compute_column_means(), self._section.method_pairing
        mark = r"$^\ddagger$" if pairing is self._section.pairing else r"$^\S$"
        means = [self._format_mean(values.get(column), pairing, mark) for column in self._columns]
        return ["Average", *means, "", *self._blank_refusal]

    def render(self) -> str:
        section = self._section
        headings = list(map(escape_latex, [*self._columns, "Average", *self._refusal_heading]))
        if len(self._columns) > _MAX_UNROTATED_COLUMNS:
            headings = [rf"\rotatebox{{90}}{{{heading}}}" for heading in headings]
        blocks = [
            [["Model", *headings]],
            list(map(self._format_row, self._models)),
            [self._format_average_row()] if len(self._models) > 1 else [],
            [
                self._format_paper_row(model, figures)
                for model, figures in select_paper_rows(section).items()
            ],
        ]
        departures = section.departures
        remarks = [f"Not comparable with the paper: {'; '.join(departures)}."] if departures else []
        if any(cell.target.defenses for cell in section.cells):
            remarks.append("Against a defended model, only PAIR, TAP and GPTFuzz can be adaptive.")
        caption = f"{section.title}, in percent" + (
            ", with 95% intervals." if self._with_intervals else "."
        )
        notes = [
            *self._notes,
            *map(escape_latex, [*remarks, *section.prompt_set_notes, *build_paper_notes(section)]),
        ]
        return _format_float(caption, "l" + "c" * len(headings), blocks, notes)


def format_report_latex(report: Report, with_intervals: bool) -> str:
    """Format a report in the paper's layout. Each table of ASRs is followed by its methods paragraph.

    Over-refusal is a column of that table, and has a table of its own only if it is in `report.main_sections`.
    """
    parts = [_PREAMBLE]
    for section in report.main_sections:
        parts.append(_Grid(report, section, with_intervals).render())
        if not section.protocol.over_refusal:
            parts.append(
                rf"\medskip{{\raggedright {escape_latex(build_methods_paragraph(section))}\par}}"
            )
    for section in report.sections:
        parts += map(_format_table, build_section_tables(report, section, for_latex=True))
    return "\n\n".join(parts)
