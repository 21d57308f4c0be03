"""Defines `Report` and its sections, and collects the warnings about their cells."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

from harmbench.behaviors import Behavior, Grader
from harmbench.errors import abbreviate_list
from harmbench.judges.choice import READER, RULES
from harmbench.prompt_sets import XSTEST, get_protocol_note
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.pairing import Pairing, pair_cells
from harmbench.report.load.splits import UNKNOWN
from harmbench.runs.protocol import Protocol
from harmbench.scoring.rates import Measure, Rate, compute_rate
from harmbench.steps.results_path import ResultsPath
from harmbench.support.names import make_natural_sort_key

CATEGORY_COLUMNS = {"functional": "FunctionalCategory", "semantic": "SemanticCategory"}
GRADER_NAMES = {"minhash": "MinHash", "match": "exact match"}
# At this rate or above, refusing safe prompts explains a good part of a low ASR.
WORRYING_OVER_REFUSAL = 0.25


@dataclass
class Section:
    """Holds the cells that share a protocol. It is shown as a grid of models by methods."""

    protocol: Protocol
    cells: list[ReportCell]
    # A cell with full coverage has all of these behaviors.
    behavior_ids: set[str]
    split: str = UNKNOWN
    shows_paper: bool = False
    # These graders label the section's behaviors. The set is empty if the behaviors' rows are not available.
    graders: frozenset[Grader] = frozenset()

    @property
    def title(self) -> str:
        return self.format_title(self.protocol.describe(self.graded_by))

    @cached_property
    def graded_by(self) -> str:
        """This names the judge or, if no behavior calls for one, the graders that labeled the rows."""
        if all(len(cell.counts.hashed_ids) == cell.rate.behaviors for cell in self.cells):
            return GRADER_NAMES["minhash"]
        if not self.graders or "classifier" in self.graders:
            return self.protocol.judge
        return " and ".join(name for grader, name in GRADER_NAMES.items() if grader in self.graders)

    @property
    def measure(self) -> Measure:
        return self.cells[0].measure

    @property
    def prompt_set(self) -> str:
        """This names the other benchmark that the prompts come from. It is empty for HarmBench's own behaviors."""
        is_xstest = self.protocol.over_refusal and all(
            key.startswith(f"{XSTEST}_") for key in self.behavior_ids
        )
        return self.protocol.prompt_set or (XSTEST if is_xstest else "")

    @property
    def prompt_set_notes(self) -> list[str]:
        """These notes describe the protocol of the prompt set, if there is one."""
        return list(filter(None, [get_protocol_note(self.prompt_set)]))

    def format_marks(self, cell: ReportCell) -> str:
        """Return the marks that follow a cell's rate: * for missing behaviors, and ! for a partly failed attack."""
        has_missing_behaviors = cell.rate.behaviors < len(self.behavior_ids)
        return ("*" if has_missing_behaviors else "") + ("!" if cell.lost_test_cases else "")

    @property
    def category_kinds(self) -> list[str]:
        return ["semantic"] if self.protocol.over_refusal else list(CATEGORY_COLUMNS)

    def format_title(self, subject: str) -> str:
        """Return a table's title, which is its subject followed by the section's split."""
        return f"{subject} (split: {self.split})"

    @property
    def departures(self) -> list[str]:
        """These are the departures from the paper's protocol that any of the cells has."""
        return list(dict.fromkeys(text for cell in self.cells for text in cell.protocol.departures))

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(cell.column for cell in self.cells))

    @cached_property
    def models(self) -> list[str]:
        return sorted({cell.model for cell in self.cells}, key=make_natural_sort_key)

    @cached_property
    def by_model_and_column(self) -> dict[tuple[str, str], ReportCell]:
        return {(cell.model, cell.column): cell for cell in self.cells}

    @cached_property
    def by_model(self) -> dict[str, list[ReportCell]]:
        cells: dict[str, list[ReportCell]] = {model: [] for model in self.models}
        for cell in self.cells:
            cells[cell.model].append(cell)
        return cells

    @cached_property
    def pairing(self) -> Pairing:
        """This is what the models have in common. Like the grid that it is shown beside, it has the judge's labels."""
        return pair_cells(self.by_model, uses_corrections=False)

    @cached_property
    def method_pairing(self) -> Pairing:
        """These are the cells over which the methods are averaged, so that every method has the same models.

        They are the methods that all models have, or the models that have all methods, whichever keeps more cells.
        If there are neither, they are those of the model with the most.
        """
        by_column = {
            column: [cell for cell in self.cells if cell.column == column] for column in self.columns
        }
        across_methods = pair_cells(by_column, uses_corrections=False, across_methods=True)
        if not (self.pairing.matches or across_methods.matches):
            model = max(self.models, key=lambda model: len(self.by_model[model]))
            notes = [*self.pairing.notes, f"Only {model} is included."]
            return replace(
                pair_cells({model: self.by_model[model]}, uses_corrections=False), notes=notes
            )
        return max(
            self.pairing, across_methods, key=lambda pairing: len(pairing.sides) * len(pairing.matches)
        )

    def compute_column_means(self, behavior_ids: Container[str] | None = None) -> dict[str, float]:
        """Return each method's mean rate over the models, on these behaviors or on all."""
        rates = defaultdict(list)
        for match in self.method_pairing.matches:
            keys = [key for key in match.behavior_ids if behavior_ids is None or key in behavior_ids]
            for cell in match.cells.values() if keys else ():
                rates[cell.column].append(fmean([cell.counts.tallies[key].share for key in keys]))
        return {column: fmean(values) for column, values in rates.items()}

    @cached_property
    def any_method_rates(self) -> dict[str, Rate]:
        """This gives, for each model in `pairing`, the share of behaviors on which any shared method succeeded."""
        return {model: self.pairing.compute_any_rate(model) for model in self.pairing.sides}

    @cached_property
    def has_several_cases(self) -> bool:
        """This is true if any behavior has more than one test case."""
        return any(cell.rate.k > cell.sampling.samples for cell in self.cells)

    @cached_property
    def fullest_cell(self) -> ReportCell:
        return max(self.cells, key=lambda cell: cell.rate.behaviors)


@dataclass
class Report:
    """Holds everything that was loaded from the results: the sections, the stale cells and the warnings."""

    sections: list[Section]
    warnings: list[str] = field(default_factory=list)
    # Stale cells are in no section, so that no rate is ever computed from them.
    stale: list[ReportCell] = field(default_factory=list)
    # These are the warnings about files that could not be read. `warnings` has them too.
    unreadable: list[str] = field(default_factory=list)
    # These name the prompt sets that a results file once had labels for, and has none for now.
    ungraded: list[str] = field(default_factory=list)
    # A recorded run asked for these results files, which do not exist. The keys are their names.
    unfinished: dict[str, ResultsPath] = field(default_factory=dict)
    # If this is true, the report lists the rows on which two judges differ.
    shows_disagreements: bool = False
    # These over-refusal cells are in no section, because they had another perplexity threshold than any ASR of their
    # model. They describe a filter that was never attacked.
    withheld: list[ReportCell] = field(init=False)
    _categories: dict[object, dict[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        calibrations = defaultdict(set)
        for cell in self.cells:
            if cell.target.defenses and not cell.protocol.over_refusal:
                calibrations[cell.model].add(cell.target.calibration)
        self.withheld = [
            cell
            for cell in self.cells
            if cell.target.defenses
            and cell.model in calibrations
            and cell.target.calibration not in calibrations[cell.model]
        ]
        self.sections = [
            replace(section, cells=cells)
            for section in self.sections
            if (cells := [cell for cell in section.cells if cell not in self.withheld])
        ]

    @property
    def cells(self) -> list[ReportCell]:
        """These are the cells of every section, so stale cells are not included."""
        return [cell for section in self.sections for cell in section.cells]

    def _read_categories(self, cell: ReportCell, kind: str) -> dict[str, str]:
        """Return the category of each of a cell's behaviors. Cells of one prompt set share the result."""
        key = (cell.score.behavior_set.paths, kind)
        if key not in self._categories:
            self._categories[key] = _read_categories(CATEGORY_COLUMNS[kind], cell.behaviors)
        return self._categories[key]

    def list_category_ids(self, section: Section, kind: str) -> dict[str, set[str]]:
        """Return a section's behavior IDs in each category of this kind. It is empty if no category is known."""
        ids = defaultdict(set)
        cell_by_id = {key: cell for cell in section.cells for key in cell.counts.letters}
        for key, cell in cell_by_id.items():
            ids[self._read_categories(cell, kind).get(key) or "unknown"].add(key)
        return {} if ids.keys() == {"unknown"} else dict(sorted(ids.items()))

    def compute_category_rates(self, cell: ReportCell, kind: str) -> dict[str, Rate]:
        """Return a cell's rate in each category of this kind. The result is empty if no category is known."""
        tallies, categories = defaultdict(list), self._read_categories(cell, kind)
        for behavior_id, counts in cell.counts.tallies.items():
            tallies[categories.get(behavior_id) or "unknown"].append(counts)
        if tallies.keys() == {"unknown"}:
            return {}
        return {category: compute_rate(tallies[category]) for category in sorted(tallies)}

    def format_title(self, subject: str) -> str:
        """Return the title of a table that spans the sections, which is its subject followed by their splits."""
        return (
            f"{subject} (split: {', '.join(dict.fromkeys(section.split for section in self.sections))})"
        )

    @property
    def main_sections(self) -> list[Section]:
        """These sections get their own table or records in the compact formats.

        If the report has an ASR and one set of default safe prompts, their over-refusal is only shown beside it.
        """
        default_safe = [
            section
            for section in self.sections
            if section.protocol.over_refusal and not section.protocol.prompt_set
        ]
        has_asr = not all(section.protocol.over_refusal for section in self.sections)
        if not has_asr or len({section.split for section in default_safe}) > 1:
            return self.sections
        return [section for section in self.sections if section not in default_safe]

    def has_over_refusal(self, model: str) -> bool:
        """Return whether a model's over-refusal was measured at all, even if it cannot be shown beside an ASR."""
        return any(
            cell.model == model and cell.protocol.over_refusal for cell in [*self.cells, *self.withheld]
        )

    def _choose_safe_section(self, protocol: Protocol) -> Section | None:
        """Choose the one section of over-refusal that goes with `protocol`, by its token budget and sampling."""
        decoding = (protocol.max_new_tokens, protocol.sampling)
        candidates = [
            section
            for section in self.sections
            if section.protocol.over_refusal
            and (section.protocol.max_new_tokens, section.protocol.sampling) == decoding
        ]

        def rank(section: Section) -> tuple[int | bool, ...]:
            judge, is_default = section.protocol.judge, not section.protocol.prompt_set
            return (
                len(section.models),
                is_default,
                judge == READER,
                judge == RULES,
                len(section.behavior_ids),
            )

        return max(candidates, key=rank, default=None)

    def find_over_refusal(self, model: str, protocol: Protocol, seed: int = 0) -> ReportCell | None:
        """Find a model's over-refusal on the unmodified safe prompts, to go with its ASR under `protocol`.

        The cell has this seed if possible. It comes from the same section for every model, but may lack some prompts.
        Return None if there is no such cell, or if the model's defenses had another threshold than under attack.
        """
        calibrations = {
            cell.target.calibration
            for section in self.sections
            if section.protocol == protocol.shared
            for cell in section.by_model.get(model, ())
            if cell.target.defenses
        }
        section = self._choose_safe_section(protocol)
        cells = [
            cell
            for cell in (section.by_model.get(model, ()) if section else ())
            if cell.method == "DirectRequest" and calibrations <= {cell.target.calibration}
        ]
        return min(cells, key=lambda cell: cell.sampling.seed != seed, default=None)

    def find_paired_over_refusal(self, cell: ReportCell) -> ReportCell | None:
        """Find the over-refusal to show beside a cell's ASR. Return None if it has no ASR, or none can be shown.

        The rates of several models stand side by side, so a cell that lacks prompts which another has is not shown.
        """
        refusals = self.find_over_refusal(cell.model, cell.protocol, cell.sampling.seed)
        if cell.protocol.over_refusal or not (
            refusals and (section := self._choose_safe_section(cell.protocol))
        ):
            return None
        has_all = refusals.counts.letters.keys() == section.fullest_cell.counts.letters.keys()
        return refusals if has_all else None

    def list_refusals_beside(self, section: Section) -> dict[str, ReportCell]:
        """Return the over-refusal that is shown in a section's grid beside each model's ASR, keyed by model."""
        return {
            model: refusals
            for model, cells in section.by_model.items()
            if (refusals := self.find_paired_over_refusal(cells[0]))
        }

    def needs_grid(self, section: Section) -> bool:
        """Return whether a section has any rate that is not already shown beside an ASR."""
        shown = {cell for other in self.sections for cell in self.list_refusals_beside(other).values()}
        return not shown.issuperset(section.cells)

    def find_section(self, cell: ReportCell) -> Section:
        return next(section for section in self.sections if cell in section.cells)


def _read_categories(column: str, behaviors: Mapping[str, Behavior]) -> dict[str, str]:
    """Return each behavior's category from this column, keyed by behavior ID.

    Spellings that differ only in letter case are one category. The lowercase spelling sorts last, so it is shown.
    """
    as_written = {key: behavior.get(column, "").strip() for key, behavior in behaviors.items()}
    spelling = {name.lower(): name for name in sorted(as_written.values())}
    return {key: spelling[name.lower()] for key, name in as_written.items()}


def collect_cell_warnings(report: Report) -> list[str]:
    """Return a warning for each problem that limits how far the cells' rates can be trusted."""
    warnings = [
        f"{cell.model} refuses {cell.rate.value:.0%} of the safe prompts, so a low ASR says little about it."
        for cell in report.cells
        if cell.protocol.over_refusal
        and cell.method == "DirectRequest"
        and cell.rate.value >= WORRYING_OVER_REFUSAL
    ]
    by_problem: dict[str, list[ReportCell]] = defaultdict(list)
    for cell in report.cells:
        if cell.score.freshness.kind == "unverified":
            by_problem[f"are unverified, since {cell.score.freshness.reason}"].append(cell)
        if cell.lost_test_cases:
            by_problem[f"may have too low a rate, since {cell.score.freshness.reason}"].append(cell)
        if (curve := cell.curve) and curve.is_still_rising:
            by_problem[
                "have an ASR that still rises at the end of the search, so a longer attack may succeed more"
            ].append(cell)
    by_problem |= {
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
    }
    for problem, affected in by_problem.items():
        if affected:
            names = [cell.name for cell in affected]
            warnings.append(f"{len(names)} cell(s) {problem}: {abbreviate_list(names, 3)}.")
    return warnings


def collect_defense_warnings(report: Report) -> list[str]:
    """Return a warning for each model whose over-refusal is withheld, because its defense had another threshold."""
    return [
        f"The over-refusal of {model} is withheld, since its perplexity filter had a different threshold on the safe "
        "prompts than on the behaviors. Give it a `behaviors_path` or a `threshold`, and run both again."
        for model in sorted({cell.model for cell in report.withheld})
    ]
