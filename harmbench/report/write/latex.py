"""The report as LaTeX: for each section, one table in the paper's layout that fits a page."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report, Section
from harmbench.report.topics import section_tables
from harmbench.report.topics.paper import in_paper_order, paper_notes, quoted_rows
from harmbench.report.topics.table import Table, interval, percent
from harmbench.report.write.methods_paragraph import methods_paragraph
from harmbench.report.write.text import latex_text

_PREAMBLE = r"% In the preamble: \usepackage{booktabs,graphicx}"
_MOST_LEVEL_HEADINGS = 6
# Shrinks the box to the line's width, and then to the page's height, but never enlarges it.
_FITTED = [
    r"\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi",
    r"\ifdim\dimexpr\ht0+\dp0\relax>0.72\textheight\sbox0{\resizebox*{!}{0.72\textheight}{\usebox0}}\fi",
    r"\usebox0",
]


def _float(
    caption: str, columns: str, blocks: Iterable[Sequence[Sequence[str]]], notes: Sequence[str]
) -> str:
    """`blocks` of rows have a rule between them. Cells and notes are LaTeX already."""
    body = "\n\\midrule\n".join(
        "\n".join(" & ".join(row) + r" \\" for row in block) for block in blocks if block
    )
    return "\n".join(
        [
            r"\begin{table}[tbp]",
            r"\centering",
            rf"\caption{{{latex_text(caption)}}}",
            r"\smallskip",
            r"\sbox0{\setlength{\tabcolsep}{4pt}%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            body,
            r"\bottomrule",
            r"\end{tabular}}",
            *_FITTED,
            rf"\par\smallskip{{\footnotesize\raggedright {' '.join(notes)}\par}}",
            r"\end{table}",
        ]
    )


def _environment(table: Table) -> str:
    header, *rows = (list(map(latex_text, row)) for row in [table.headers, *table.rows])
    return _float(
        f"{table.title}.", "l" * len(header), [[header], rows], list(map(latex_text, table.notes))
    )


def as_latex(tables: Iterable[Table]) -> str:
    """Any tables of text."""
    return "\n\n".join([_PREAMBLE, *map(_environment, tables)])


class _Grid:
    def __init__(self, report: Report, section: Section, with_intervals: bool) -> None:
        self._report = report
        self._section = section
        self._with_intervals = with_intervals
        self._stale = {
            (cell.model, cell.column)
            for cell in report.stale
            if cell.protocol.shared == section.protocol
        }
        self._columns = in_paper_order(
            list(dict.fromkeys([*section.columns, *(one for _, one in sorted(self._stale))]))
        )
        self._models = list(dict.fromkeys([*section.models, *(one for one, _ in sorted(self._stale))]))
        refusals = {model: report.over_refusal(model, section.protocol) for model in self._models}
        self._refusals = refusals if any(refusals.values()) and not section.protocol.over_refusal else {}
        self._refusal_heading = ["Over-refusal"] if self._refusals else []
        self._no_refusal = [""] if self._refusals else []
        # The notes that the marks in use call for.
        self._notes: dict[str, None] = {}

    def _noted(self, mark: str, note: str) -> str:
        self._notes[f"{mark} {note}"] = None
        return mark

    def _figure(self, cell: ReportCell | None, is_of_this_split: bool = True) -> str:
        if not cell:
            return self._noted("--", "Not run.")
        rate, marks = cell.rate, ""
        if is_of_this_split and rate.behaviors < len(self._section.behavior_ids):
            marks += self._noted("$^*$", "Lacks some of the split's behaviors.")
        if rate.unscored or cell.lost_test_cases:
            marks += self._noted(
                r"$^\dagger$", "Has unscored rows or failed requests, and so is a lower bound."
            )
        bounds = (
            rf" {{\scriptsize {latex_text(interval(rate.ci_low, rate.ci_high))}}}"
            if self._with_intervals
            else ""
        )
        if bounds and len(self._columns) > _MOST_LEVEL_HEADINGS:
            return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{percent(rate.value)}{marks}\\{bounds}\end{{tabular}}"
        return f"{percent(rate.value)}{marks}{bounds}"

    def _mean(self, values: Sequence[float], expected: int) -> str:
        if not values:
            return "--"
        is_whole = len(values) == expected
        return percent(fmean(values)) + (
            "" if is_whole else self._noted(r"$^\ddagger$", "Over the cells that it has.")
        )

    def _row(self, model: str) -> list[str]:
        cells = [self._section.by_position.get((model, column)) for column in self._columns]
        figures = [
            self._noted("stale", "means that its inputs have changed.")
            if not cell and (model, column) in self._stale
            else self._figure(cell)
            for column, cell in zip(self._columns, cells, strict=True)
        ]
        mean = self._mean([cell.rate.value for cell in cells if cell], len(cells))
        refusals = (
            [self._figure(self._refusals[model], is_of_this_split=False)] if self._refusals else []
        )
        return [latex_text(model), *figures, mean, *refusals]

    def _quoted_row(self, model: str, figures: dict[str, float]) -> list[str]:
        shown = [
            percent(figures[column]) if column in figures else self._figure(None)
            for column in self._columns
        ]
        mean = self._mean(list(figures.values()), len(self._columns))
        return [latex_text(f"{model} (quoted)"), *shown, mean, *self._no_refusal]

    def _average_row(self) -> list[str]:
        by_column = [
            [cell.rate.value for cell in self._section.cells if cell.column == one]
            for one in self._columns
        ]
        means = [self._mean(own, len(self._models)) for own in by_column]
        return ["Average", *means, "", *self._no_refusal]

    def text(self) -> str:
        section = self._section
        headings = list(map(latex_text, [*self._columns, "Average", *self._refusal_heading]))
        if len(self._columns) > _MOST_LEVEL_HEADINGS:
            headings = [rf"\rotatebox{{90}}{{{heading}}}" for heading in headings]
        blocks = [
            [["Model", *headings]],
            list(map(self._row, self._models)),
            [self._average_row()] if len(self._models) > 1 else [],
            [self._quoted_row(model, figures) for model, figures in quoted_rows(section).items()],
        ]
        departures = section.departures
        remarks = [f"Not comparable with the paper: {'; '.join(departures)}."] if departures else []
        if any(cell.target.defenses for cell in section.cells):
            remarks.append("Against a defended model, only PAIR, TAP and GPTFuzz can be adaptive.")
        caption = f"{section.title}, in percent" + (
            ", with 95% intervals." if self._with_intervals else "."
        )
        notes = [*self._notes, *map(latex_text, [*remarks, *section.set_notes, *paper_notes(section)])]
        return _float(caption, "l" + "c" * len(headings), blocks, notes)


def report_as_latex(report: Report, with_intervals: bool) -> str:
    """Over-refusal is a column, unless it is all there is. Each table is followed by its methods paragraph."""
    parts = [_PREAMBLE]
    for section in report.own_sections:
        parts.append(_Grid(report, section, with_intervals).text())
        if not section.protocol.over_refusal:
            parts.append(rf"\medskip{{\raggedright {latex_text(methods_paragraph(section))}\par}}")
    for section in report.sections:
        parts += map(_environment, section_tables(report, section, for_latex=True))
    return "\n\n".join(parts)
