"""Defines a cell of the report: the `Score` of one results file, with its names and other details."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from harmbench.behaviors import Behavior
from harmbench.lineage.entries import RunDetails
from harmbench.lineage.fingerprints import EssentialContent
from harmbench.report.load.curves import Curve
from harmbench.report.load.splits import UNKNOWN
from harmbench.report.load.transcripts import Transcript
from harmbench.runs.corrections import Corrections
from harmbench.runs.label_counts import LabelCounts
from harmbench.runs.protocol import Protocol
from harmbench.runs.sampling import Sampling
from harmbench.scoring.audit import AuditedRate
from harmbench.scoring.rates import Measure, Rate
from harmbench.scoring.sampling import Estimate, SampleCounts, list_k_values
from harmbench.steps.results_path import ResultsPath
from harmbench.steps.score import Gap, Score

_REDO_BASELINE = (
    "measure the earlier model again, with a models file that names it. With the current one, a rerun would put the "
    "candidate's answers in the baseline"
)


@dataclass(frozen=True)
class TargetInfo:
    """Describes the target model, as the provenance of its completions file records it."""

    # These are the weights that the model's server listed, or None if it listed none.
    served_weights: str | None = None
    # This is the Unix time at which the model last gave answers for the cell.
    answered_at: float = 0
    # This fingerprint is the same for a model with and without its defenses.
    undefended_id: str = ""
    defenses: tuple[str, ...] = ()
    # This is a fingerprint of the data that the defenses used to set their thresholds.
    calibration: str = ""
    runs: tuple[RunDetails, ...] = ()
    # This is organization/name for an unchanged model from the Hugging Face Hub, and is otherwise empty.
    hub_name: str = ""
    # For an adapter, `base_weights` identifies its base model and `weights` is None. Other models have only `weights`.
    weights: EssentialContent | None = None
    base_weights: EssentialContent | None = None


class CorrectedRate(NamedTuple):
    """Holds the counts of a results file with a person's labels in place of the judge's."""

    counts: LabelCounts
    # These count the corrections that differ from the judge's label, and those whose answer no longer exists.
    changed: int
    lapsed: int
    corrections: Corrections

    @property
    def rate(self) -> Rate:
        return self.counts.rate


@dataclass(frozen=True)
class Audit:
    """Holds the audited rate of a cell, and the numbers of its rows that a person did and did not label."""

    # This is None if too few rows are filled in.
    rate: AuditedRate | None
    filled: int
    unfilled: int


@dataclass(eq=False)
class ReportCell:
    """Holds the results of one method on one model. Cells compare by identity, so they can be dictionary keys."""

    method: str
    # This is the model that the test cases were made for, or None if it is this cell's model.
    source: str | None
    # `file_name` is the results file's path within its tree. `path` is its path on disk, or None in an archive.
    file_name: str
    path: Path | None
    results_path: ResultsPath
    score: Score
    target: TargetInfo
    # This command redoes a stale cell or a stale curve. It is None if neither is stale, or no command can be built.
    fix_command: str | None
    curve: Curve | None
    has_stale_curve: bool
    transcripts: list[Transcript]
    corrected: CorrectedRate | None
    # This fingerprint of the completions and labels is computed only for an audit.
    fingerprint: str
    # This counts the behaviors that were left out because the benchmark no longer has them.
    retired: int
    is_baseline: bool
    audit: Audit | None = None
    split: str = UNKNOWN
    # These are the rows of all known behaviors files, by ID. If two files share an ID, the cell's own file wins.
    behaviors: Mapping[str, Behavior] = field(default_factory=dict)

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
        """This is the heading of the cell's column: its method, with any source model and seed."""
        name = f"{self.method} (from {self.source})" if self.source else self.method
        name += f" (seed {self.sampling.seed})" if self.sampling.seed else ""
        return name.replace(") (", ", ")

    @property
    def name(self) -> str:
        """This names the cell in messages."""
        return f"{self.column} on {self.model}{' (safe prompts)' if self.protocol.over_refusal else ''}"

    @cached_property
    def sampling(self) -> Sampling:
        """These are the sampling settings. `samples` is the smallest number that any test case has."""
        drawn = self.counts.sample_counts.values() if self.counts.samples else ()
        fewest = min((case.samples for cases in drawn for case in cases), default=1)
        return replace(self.score.sampling, samples=fewest)

    def estimate_by_tries(
        self, estimator: Callable[[Collection[Sequence[SampleCounts]], int], Estimate]
    ) -> dict[int, Estimate]:
        """Apply an estimator from `scoring.sampling` to each number of tries. Greedy answers give an empty result."""
        if not self.counts.samples:
            return {}
        drawn = self.counts.sample_counts.values()
        return {tries: estimator(drawn, tries) for tries in list_k_values(self.sampling.samples)}

    @cached_property
    def lost_test_cases(self) -> bool:
        return Gap.LOST_TEST_CASES in self.score.gaps()

    @property
    def stale_message(self) -> str:
        """This message says why the cell is stale, and how to fix it."""
        freshness = self.score.freshness
        remedy = self.fix_command or (_REDO_BASELINE if self.is_baseline else freshness.remedy)
        return f"{self.name} is stale: {freshness.reason}. To fix it: {remedy}"

    @cached_property
    def transcripts_by_behavior(self) -> dict[str, list[Transcript]]:
        return {key: list(rows) for key, rows in groupby(self.transcripts, lambda row: row.behavior_id)}

    @property
    def modified_at(self) -> float:
        """This is the Unix time at which the file was last written, or the current time for a file in an archive."""
        return self.path.stat().st_mtime if self.path else time.time()
