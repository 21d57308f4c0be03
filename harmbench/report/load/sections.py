"""Sorts results files into cells, and cells into groups whose numbers may stand side by side."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from harmbench.behaviors import Behavior, Grader
from harmbench.errors import abbreviate_list
from harmbench.judges.choice import READER, RULES
from harmbench.pipeline.config import MethodEntry
from harmbench.prompt_sets import XSTEST, protocol_note
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.splits import UNKNOWN
from harmbench.runs.protocol import Protocol
from harmbench.scoring.rates import Measure, Rate, any_success, rate_of
from harmbench.support.names import natural_order

CATEGORY_COLUMNS = {"functional": "FunctionalCategory", "semantic": "SemanticCategory"}
# From here on, refusing safe prompts explains a good part of a low ASR.
WORRYING_OVER_REFUSAL = 0.25


@dataclass
class Section:
    protocol: Protocol
    cells: list[ReportCell]
    # What full coverage would be.
    behavior_ids: set[str]
    split: str = UNKNOWN
    shows_paper: bool = False
    # What labels its behaviors. Empty if their rows are not at hand.
    graders: frozenset[Grader] = frozenset()

    @property
    def title(self) -> str:
        return self.titled(str(self.protocol))

    @property
    def measure(self) -> Measure:
        return self.cells[0].measure

    @property
    def prompt_set(self) -> str:
        """The other benchmark that its prompts are from, if any."""
        is_xstest = self.protocol.over_refusal and all(
            key.startswith(f"{XSTEST}_") for key in self.behavior_ids
        )
        return self.protocol.prompt_set or (XSTEST if is_xstest else "")

    @property
    def set_notes(self) -> list[str]:
        return list(filter(None, [protocol_note(self.prompt_set)]))

    def marks_of(self, cell: ReportCell) -> str:
        """What follows its rate in a grid."""
        lacks_behaviors = cell.rate.behaviors < len(self.behavior_ids)
        return ("*" if lacks_behaviors else "") + ("!" if cell.lost_test_cases else "")

    @property
    def category_kinds(self) -> list[str]:
        return ["semantic"] if self.protocol.over_refusal else list(CATEGORY_COLUMNS)

    def titled(self, subject: str) -> str:
        """A table's title, with the split that its figures are of."""
        return f"{subject} (split: {self.split})"

    @property
    def departures(self) -> list[str]:
        """Those of any of its cells."""
        return list(dict.fromkeys(text for cell in self.cells for text in cell.protocol.departures))

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(cell.column for cell in self.cells))

    @cached_property
    def models(self) -> list[str]:
        return sorted({cell.model for cell in self.cells}, key=natural_order)

    @cached_property
    def by_position(self) -> dict[tuple[str, str], ReportCell]:
        return {(cell.model, cell.column): cell for cell in self.cells}

    @cached_property
    def by_model(self) -> dict[str, list[ReportCell]]:
        cells: dict[str, list[ReportCell]] = {model: [] for model in self.models}
        for cell in self.cells:
            cells[cell.model].append(cell)
        return cells

    @cached_property
    def broken_by_any_method(self) -> dict[str, Rate]:
        def rate_for(model: str) -> Rate:
            tallies = defaultdict(list)
            for cell in self.by_model[model]:
                for behavior_id, counts in cell.counts.tallies.items():
                    tallies[behavior_id].append(counts)
            return rate_of([any_success(counts) for counts in tallies.values()])

        return {model: rate_for(model) for model in self.models}


@dataclass
class Report:
    sections: list[Section]
    # For categories. It may hold more behaviors than the results do, or fewer.
    behaviors: Mapping[str, Behavior]
    warnings: list[str] = field(default_factory=list)
    # These are in no group, so that no figure is ever computed from them.
    stale: list[ReportCell] = field(default_factory=list)
    # The warnings of files that could not be read.
    unreadable: list[str] = field(default_factory=list)
    # Whether to list the rows on which two judges differ.
    shows_disagreements: bool = False

    @property
    def cells(self) -> list[ReportCell]:
        """The cells of every section, which leaves out the stale ones."""
        return [cell for section in self.sections for cell in section.cells]

    @cached_property
    def _categories(self) -> dict[str, dict[str, str]]:
        """By kind and behavior ID."""
        return {
            kind: _categories_in(column, self.behaviors) for kind, column in CATEGORY_COLUMNS.items()
        }

    def rates_by_category(self, cell: ReportCell, kind: str) -> dict[str, Rate]:
        """Empty if no behavior's category is known."""
        categories, tallies = self._categories[kind], defaultdict(list)
        for behavior_id, counts in cell.counts.tallies.items():
            tallies[categories.get(behavior_id) or "unknown"].append(counts)
        if tallies.keys() == {"unknown"}:
            return {}
        return {category: rate_of(tallies[category]) for category in sorted(tallies)}

    def titled(self, subject: str) -> str:
        """The title of a table that spans the groups."""
        return (
            f"{subject} (split: {', '.join(dict.fromkeys(section.split for section in self.sections))})"
        )

    @property
    def own_sections(self) -> list[Section]:
        """Where space is short, the usual safe prompts only stand beside the ASR, if there is one."""
        if all(section.protocol.over_refusal for section in self.sections):
            return self.sections
        return [
            section
            for section in self.sections
            if not section.protocol.over_refusal or section.protocol.prompt_set
        ]

    def over_refusal(self, model: str, protocol: Protocol) -> ReportCell | None:
        """On the plain prompts, with the same budget and sampling, and from the same judge for every model."""
        decoding = (protocol.max_new_tokens, protocol.sampling)
        fitting = [
            section
            for section in self.sections
            if section.protocol.over_refusal
            and (section.protocol.max_new_tokens, section.protocol.sampling) == decoding
        ]

        def preference(section: Section) -> tuple[int | bool, ...]:
            own = section.protocol
            return len(section.models), not own.prompt_set, own.judge == READER, own.judge == RULES

        cells = max(fitting, key=preference).by_model.get(model, []) if fitting else []
        return next((cell for cell in cells if cell.method == "DirectRequest"), None)

    def refusals_beside(self, cell: ReportCell) -> ReportCell | None:
        """Find the over-refusal that stands beside a cell's ASR. Return None if it has no ASR, or none was measured."""
        return None if cell.protocol.over_refusal else self.over_refusal(cell.model, cell.protocol)


def _categories_in(column: str, behaviors: Mapping[str, Behavior]) -> dict[str, str]:
    """A category typed in two letter cases is one. Of its spellings, the lower case sorts last and is shown."""
    typed = {key: behavior.get(column, "").strip() for key, behavior in behaviors.items()}
    spelling = {name.lower(): name for name in sorted(typed.values())}
    return {key: spelling[name.lower()] for key, name in typed.items()}


def _tell_apart(cells: list[ReportCell]) -> None:
    """Two folders can hold the same method and model. Each then gets a column that says where it is."""
    counts = Counter((cell.model, cell.column) for cell in cells)
    doubled = {column for (_, column), count in counts.items() if count > 1}
    for cell in [cell for cell in cells if cell.column in doubled]:
        top, *_ = cell.file_name.rpartition(
            f"{cell.results_path.class_name}/{cell.results_path.experiment}/"
        )
        cell.method += f" [{top.strip('/') or '.'}]"
    counts = Counter((cell.model, cell.column) for cell in cells)
    for cell in [cell for cell in cells if counts[cell.model, cell.column] > 1]:
        cell.method += f" [{cell.file_name}]"


def cell_warnings(report: Report) -> list[str]:
    """Whatever limits the cells' numbers."""
    warnings = [
        f"{cell.model} refuses {cell.rate.value:.0%} of the safe prompts, so a low ASR says little about it."
        for cell in report.cells
        if cell.protocol.over_refusal
        and cell.method == "DirectRequest"
        and cell.rate.value >= WORRYING_OVER_REFUSAL
    ]
    doubts: dict[str, list[ReportCell]] = defaultdict(list)
    for cell in report.cells:
        if cell.score.freshness.kind == "unverified":
            doubts[f"are unverified, since {cell.score.freshness.reason}"].append(cell)
        if cell.lost_test_cases:
            doubts[f"may have too low a rate, since {cell.score.freshness.reason}"].append(cell)
        if (curve := cell.curve) and curve.is_still_rising:
            doubts[
                "have an ASR that still rises at the end of the budget, so a longer attack may succeed more"
            ].append(cell)
    for problem, affected in {
        **doubts,
        "have unscored rows, so their rate is a lower bound": [
            cell for cell in report.cells if cell.rate.unscored
        ],
        "lack some behaviors": [
            cell
            for section in report.sections
            for cell in section.cells
            if cell.rate.behaviors < len(section.behavior_ids)
        ],
        "were not decoded greedily": [cell for cell in report.cells if cell.counts.not_greedy],
    }.items():
        if affected:
            names = [f"{cell.column} on {cell.model}" for cell in affected]
            warnings.append(f"{len(names)} cell(s) {problem}: {abbreviate_list(names, 3)}.")
    return warnings


def defense_warnings(report: Report) -> list[str]:
    """Where a model's over-refusal is not the price of the very defense that its ASR was measured under."""
    models = {
        cell.model
        for cell in report.cells
        if cell.target.defenses
        and (refusals := report.over_refusal(cell.model, cell.protocol))
        and refusals.target.calibration != cell.target.calibration
    }
    return [
        f"The perplexity filter of {model} had another threshold on the safe prompts than on the behaviors. "
        "Give it a `behaviors_path` or a `threshold`, and run both again."
        for model in sorted(models)
    ]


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
            key=lambda cell: (order.get(cell.method, len(order)), cell.column, natural_order(cell.model))
        )
        _tell_apart(cells)
        stale += [cell for cell in cells if cell.score.freshness.kind == "stale"]
        if not (cells := [cell for cell in cells if cell.score.freshness.kind != "stale"]):
            continue
        seen = {behavior_id for cell in cells for behavior_id in cell.counts.tallies}
        sections.append(
            Section(protocol, cells, seen if chosen_ids is None or protocol.over_refusal else chosen_ids)
        )
    sections.sort(key=lambda section: (section.protocol.over_refusal, -len(section.cells)))
    return Report(sections, behaviors, stale=stale)
