"""Defines the options that choose what a report covers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harmbench.assets.zenodo import parse_location
from harmbench.pipeline.options import PipelineFileOption
from harmbench.report.load.transcripts import Transcript
from harmbench.runs.corrections import Corrections
from harmbench.steps.options import BehaviorFilter, ModelsFileOption
from harmbench.support.archives import Location
from harmbench.support.options import option, parse_names

ARCHIVE_HELP = "a folder, a zip or tar archive, or an archive's URL; zenodo means the paper's archive"


@dataclass(frozen=True, kw_only=True)
class CellFilter(ModelsFileOption, PipelineFileOption, BehaviorFilter):
    """Holds the options that are shared by every command that reads a results tree."""

    results_dir: Location = option(help=ARCHIVE_HELP, parse=parse_location, is_positional=True)
    # For `methods` and `models`, None selects all.
    methods: tuple[str, ...] | None = option(
        None, help="only these methods or classes, separated by commas", parse=parse_names
    )
    models: tuple[str, ...] | None = option(
        None, help="only these models, separated by commas", parse=parse_names
    )


@dataclass(frozen=True, kw_only=True)
class ReportOptions(CellFilter):
    """Holds the options of `load_report`."""

    more_trees: tuple[Location, ...] = option(
        (),
        help="more folders or archives to include in the same report",
        parse=lambda words: list(map(parse_location, words)),
        nargs="*",
        is_positional=True,
    )
    transcripts: bool = option(False, help="include test cases and completions")
    paper: bool = option(
        False, help="add the paper's published numbers, and compare the results with them"
    )

    # The remaining options have no flag.
    # With `transcripts`, the next two choose which rows are loaded and limit their number.
    keeps_row: Callable[[Transcript], bool] = bool
    most_transcripts: int | None = None
    # A baseline is the record of an earlier model, so it is not stale when that model has changed since.
    is_baseline: bool = False
    # In a comparison, a person's label for an answer applies wherever the same answer occurs.
    shared_corrections: Corrections = field(default_factory=dict)
    # If this is not empty, only these results files are read.
    files: Sequence[Path] = ()
    # An audit needs a fingerprint of each cell's completions and labels.
    for_audit: bool = False
