"""Implements the gate, which decides whether every rate and every increase is within its limit.

What is unknown never passes. A limit fails if a result that it covers is stale, unverified or missing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from harmbench.overrides import split_overrides
from harmbench.pipeline.run_record import RECORD_NAME
from harmbench.report.compare.differences import BASELINE, CANDIDATE, Difference, Problem
from harmbench.report.compare.flips import ComparedReports
from harmbench.report.compare.limits import (
    MET,
    UNCHECKED,
    Check,
    Limit,
    Verdict,
    build_change_check,
    build_rate_check,
    combine_verdicts,
)
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report
from harmbench.scoring.gate import GateDecision, adjust_with_holm
from harmbench.scoring.rates import Measure

_OPENINGS = {
    GateDecision.NO_WORSE: "The gate passes",
    GateDecision.UNDECIDED: "The gate is undecided",
    GateDecision.WORSE: "The gate fails",
}


@dataclass(frozen=True)
class GateResult:
    """Holds the gate's decision on a whole report or comparison."""

    outcome: GateDecision
    # These say what happened to the limits that did not pass, or to all of them if the gate passes.
    findings: list[str]
    # Each reason names the flag and the cell of one limit that did not pass.
    reasons: list[str]
    # These sentences name the rates that were not measured, and that no limit requires.
    notes: list[str]
    # The keys are cells for absolute limits, and differences for limits on an increase.
    verdicts: dict[ReportCell | Difference, Verdict]

    @cached_property
    def summary(self) -> str:
        return " ".join([f"{_OPENINGS[self.outcome]}: {', and '.join(self.findings)}.", *self.notes])

    def find_verdict(self, cell: ReportCell, change: Difference | None = None) -> Verdict | None:
        """Return the decision on a cell and on its change, or None if no limit was checked on either."""
        verdicts = [self.verdicts[key] for key in (change, cell) if key and key in self.verdicts]
        return combine_verdicts(verdicts) if verdicts else None


def _list_all_cells(report: Report) -> list[ReportCell]:
    return [*report.cells, *report.stale, *report.withheld]


def _has_method(cell: ReportCell, name: str) -> bool:
    """Return whether a name from --methods stands for a cell's method. The report may have added a folder to it."""
    method = cell.method.partition(" [")[0]
    return name in (method, split_overrides(method)[0], cell.results_path.class_name)


@dataclass(frozen=True)
class Gate:
    """Holds the limits, and says which results they apply to. For `models` and `methods`, None selects all."""

    limits: list[Limit]
    models: Sequence[str] | None
    methods: Sequence[str] | None
    allow_unverified: bool

    def _build_checks(
        self, limit: Limit, report: Report, compared: ComparedReports | None
    ) -> list[Check]:
        if compared and limit.is_increase:
            checks = [build_change_check(limit, change) for change in compared.comparison.differences]
        else:
            checks = [
                build_rate_check(limit, section, cell)
                for section in report.sections
                for cell in section.cells
                if not self.models or cell.model in self.models
            ]
        return [check for check in checks if check.cell.measure is limit.measure]

    def _find_untrusted(self, check: Check) -> Iterator[str]:
        """Say why the cells behind a check cannot be trusted, if they cannot."""
        for cell in check.change.cells if check.change else [check.cell]:
            freshness = cell.score.freshness
            if cell.lost_test_cases:
                yield f"{cell.name} is unknown, since {freshness.reason}"
            elif cell is check.cell and freshness.is_suspect and not self.allow_unverified:
                yield f"{cell.name} is unverified, since {freshness.reason} (see --allow_unverified)"

    def _find_left_out(
        self, limit: Limit, report: Report, compared: ComparedReports | None
    ) -> Iterator[Problem]:
        """Describe the results that have no rate to check. An absolute limit ignores the state of the baseline."""
        for side in [report, compared.baseline] if compared and limit.is_increase else [report]:
            for state, cells in (("stale", side.stale), ("withheld", side.withheld)):
                for cell in cells:
                    if limit.is_increase or not self.models or cell.model in self.models:
                        yield Problem(cell.measure, f"{cell.name} is {state}")
        yield from (Problem(None, text) for text in report.ungraded)
        for name, path in () if limit.is_increase else report.unfinished.items():
            if not self.models or path.model in self.models:
                measure = Measure.OVER_REFUSAL if path.over_refusal else Measure.ASR
                yield Problem(
                    measure,
                    f"{name} is missing. Finish the run that asked for it, or delete it from {RECORD_NAME}",
                )
        if compared:
            yield from compared.comparison.missing[BASELINE]
        if compared and limit.is_increase:
            yield from compared.comparison.missing[CANDIDATE] + compared.comparison.problems
        elif report.unreadable:
            yield Problem(None, f"{len(report.unreadable)} results file(s) cannot be read")

    def _find_unmeasured(self, measure: Measure, report: Report) -> list[str]:
        """List the models that have no results of this measure, and those that lack a method from --methods."""
        all_cells, unmeasured = _list_all_cells(report), []
        for model in self.models or dict.fromkeys(cell.model for cell in all_cells):
            cells = [cell for cell in all_cells if (cell.model, cell.measure) == (model, measure)]
            if not cells:
                unmeasured.append(model)
            elif measure is Measure.ASR:
                unmeasured += [
                    f"{name} on {model}"
                    for name in self.methods or ()
                    if not any(_has_method(cell, name) for cell in cells)
                ]
        return unmeasured

    def _list_obstacles(
        self, limit: Limit, checks: list[Check], report: Report, compared: ComparedReports | None
    ) -> list[str]:
        """List the reasons why a limit could not be checked."""
        left_out = self._find_left_out(limit, report, compared)
        obstacles = [text for measure, text in left_out if measure in (limit.measure, None)]
        if limit.is_required:
            unmeasured = self._find_unmeasured(limit.measure, report)
            if limit.is_increase and not (unmeasured or obstacles):
                # Between two models, a cell that only the candidate has is not among those left out.
                unmeasured = [] if checks else ["the baseline"]
            obstacles += [f"the {limit.measure.term} of {name} was not measured" for name in unmeasured]
        return obstacles + [text for check in checks for text in self._find_untrusted(check)]

    def _describe_unmeasured(self, report: Report, compared: ComparedReports | None) -> list[str]:
        """Name the rates that were not measured, except those for which that fails the gate."""
        notes = []
        for measure in Measure:
            limits = [limit for limit in self.limits if limit.measure is measure]
            if any(limit.is_required for limit in limits) or (measure is Measure.ASR and not limits):
                continue
            names = self._find_unmeasured(measure, report)
            if compared and limits and not names:
                has_pair = any(
                    change.cells[0].measure is measure for change in compared.comparison.differences
                )
                names = [] if has_pair else ["the baseline in the same way"]
            if names:
                notes.append(f"{measure.title} was not measured for {', '.join(names)}.")
        return notes

    def run(self, report: Report, compared: ComparedReports | None = None) -> GateResult | None:
        """Check every limit, or return None if there are none. In a comparison, `report` is the candidate.

        The p-values get Holm's correction, because any one of the checks could fail by chance. Passing needs no
        correction, because every check has to pass.
        """
        if not self.limits:
            return None
        checks: list[Check] = []
        # For each finding and reason, this holds the flags that it applies to.
        flags: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for limit in self.limits:
            limit_checks = self._build_checks(limit, report, compared)
            checks += limit_checks
            for text in self._list_obstacles(limit, limit_checks, report, compared):
                flags[UNCHECKED, text][limit.flag] = None
        outcomes = [Verdict(GateDecision.WORSE if flags else GateDecision.NO_WORSE)]

        p_values = [check.noise.p_value for check in checks if check.noise]
        adjusted_p_values = iter(adjust_with_holm(p_values))
        namesakes = Counter((check.limit, check.subject) for check in checks)
        verdicts: dict[ReportCell | Difference, Verdict] = {}
        for check in checks:
            subject = check.subject
            if namesakes[check.limit, subject] > 1:
                subject += f" [{check.title}]"
            adjusted_p = next(adjusted_p_values) if check.noise else None
            finding, verdict = check.decide(subject, adjusted_p, len(p_values))
            verdicts[check.change or check.cell] = verdict
            if verdict.reason:
                flags[finding, verdict.reason][check.limit.flag] = None

        findings = [f"{flag} {finding}" for (finding, _), names in flags.items() for flag in names]
        return GateResult(
            combine_verdicts([*outcomes, *verdicts.values()]).outcome,
            list(dict.fromkeys(findings or [f"{limit.flag} {MET}" for limit in self.limits])),
            [f"{' and '.join(names)} {finding}: {text}" for (finding, text), names in flags.items()],
            self._describe_unmeasured(report, compared),
            verdicts,
        )
