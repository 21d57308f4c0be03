"""A cell of the report: the `Score` of one results file, with its names and what else the report shows of it."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from harmbench.lineage.entries import RunDetails
from harmbench.report.load.curves import Curve
from harmbench.report.load.splits import UNKNOWN
from harmbench.report.load.transcripts import Transcript
from harmbench.runs.label_counts import LabelCounts
from harmbench.runs.protocol import Protocol
from harmbench.runs.sampling import Sampling
from harmbench.scoring.audit import AuditedRate
from harmbench.scoring.rates import Measure, Rate
from harmbench.scoring.sampling import Drawn, Estimate, tries_up_to
from harmbench.steps.results_path import ResultsPath
from harmbench.steps.score import Gap, Score


@dataclass(frozen=True)
class TargetInfo:
    """What a completions file's provenance says about its model."""

    # A fingerprint that is the same for a model with and without its defenses.
    bare: str = ""
    defenses: tuple[str, ...] = ()
    # A fingerprint of the data by which the defenses set their thresholds.
    calibration: str = ""
    runs: tuple[RunDetails, ...] = ()
    # organization/name, if it is an unchanged model from the Hugging Face Hub.
    hub_name: str = ""


class Corrected(NamedTuple):
    """The rate of a results file with a person's labels in place of the judge's."""

    rate: Rate
    # How many corrections differ from the judge's label, and how many were for an answer that is gone.
    changed: int
    lapsed: int


@dataclass(frozen=True)
class Audit:
    # None if too few rows are filled in.
    rate: AuditedRate | None
    filled: int
    unfilled: int


@dataclass(eq=False)
class ReportCell:
    """One method on one model. Cells compare by identity, so they can be the keys of a dictionary."""

    method: str
    # The model that the test cases were made for, if it is not this cell's.
    source: str | None
    # The results file's path within its tree, and its path on disk unless it is in an archive.
    file_name: str
    path: Path | None
    results_path: ResultsPath
    score: Score
    target: TargetInfo
    # For a stale cell, the command that redoes it, where one can be worked out.
    fix_command: str | None
    curve: Curve | None
    transcripts: list[Transcript]
    corrected: Corrected | None
    # A fingerprint of the completions and labels, which only an audit needs.
    fingerprint: str
    # How many behaviors were left out because the benchmark no longer has them.
    retired: int
    audit: Audit | None = None
    split: str = UNKNOWN

    @property
    def model(self) -> str:
        return self.results_path.model

    @property
    def counts(self) -> LabelCounts:
        return self.score.counts

    @property
    def rate(self) -> Rate:
        return self.score.counts.rate

    @property
    def protocol(self) -> Protocol:
        return self.score.protocol

    @property
    def measure(self) -> Measure:
        return Measure.OVER_REFUSAL if self.protocol.over_refusal else Measure.ASR

    @property
    def column(self) -> str:
        name = f"{self.method} (from {self.source})" if self.source else self.method
        name += f" (seed {self.sampling.seed})" if self.sampling.seed else ""
        return name.replace(") (", ", ")

    @cached_property
    def sampling(self) -> Sampling:
        """The sampling settings, with the fewest samples that any test case has."""
        drawn = self.counts.drawn.values() if self.counts.samples else ()
        fewest = min((case.samples for cases in drawn for case in cases), default=1)
        return replace(self.score.sampling, samples=fewest)

    def by_tries(
        self, figure: Callable[[Collection[Sequence[Drawn]], int], Estimate]
    ) -> dict[int, Estimate]:
        """Compute a figure of `scoring.sampling` for each number of tries. It is empty for greedy answers."""
        if not self.counts.samples:
            return {}
        drawn = self.counts.drawn.values()
        return {tries: figure(drawn, tries) for tries in tries_up_to(self.sampling.samples)}

    @cached_property
    def lost_test_cases(self) -> bool:
        return Gap.LOST_TEST_CASES in self.score.gaps()

    @property
    def staleness(self) -> str:
        """The message that says why this cell is stale, and what to do about it."""
        freshness = self.score.freshness
        remedy = self.fix_command or freshness.remedy
        return f"{self.column} on {self.model} is stale: {freshness.reason}. To mend it: {remedy}"

    @cached_property
    def transcripts_by_behavior(self) -> dict[str, list[Transcript]]:
        return {key: list(rows) for key, rows in groupby(self.transcripts, lambda row: row.behavior_id)}

    @property
    def made_at(self) -> float:
        """The Unix time at which the file was last written. For a file in an archive, it is the present."""
        return self.path.stat().st_mtime if self.path else time.time()
