"""The options that choose what a report covers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harmbench.assets.zenodo import location_of
from harmbench.pipeline.options import PipelineFileOption
from harmbench.report.load.transcripts import Transcript
from harmbench.steps.options import BehaviorFilter, ModelsFileOption
from harmbench.support.archives import Location
from harmbench.support.options import option, parse_names

ARCHIVE_HELP = "a folder, a zip or a tar, or the URL of one; zenodo stands for the paper's"


@dataclass(frozen=True, kw_only=True)
class CellFilter(ModelsFileOption, PipelineFileOption, BehaviorFilter):
    """The options of every command that reads a results tree."""

    results_dir: Location = option(help=ARCHIVE_HELP, parse=location_of, is_positional=True)
    # In these two, None selects all.
    methods: tuple[str, ...] | None = option(
        None, help="only these methods or classes, with commas", parse=parse_names
    )
    models: tuple[str, ...] | None = option(
        None, help="only these models, with commas", parse=parse_names
    )


@dataclass(frozen=True, kw_only=True)
class ReportOptions(CellFilter):
    more_trees: tuple[Location, ...] = option(
        (),
        help="more of them, to report on together",
        parse=lambda words: list(map(location_of, words)),
        nargs="*",
        is_positional=True,
    )
    transcripts: bool = option(False, help="include test cases and completions")
    paper: bool = option(False, help="add the paper's models, and check ours against them")

    # The remaining options have no flag. With `transcripts`, these two choose the rows and limit their number.
    keeps_row: Callable[[Transcript], bool] = bool
    most_transcripts: int | None = None
    # A baseline is the record of an earlier model, so it is not stale when that model has changed since.
    is_baseline: bool = False
    # If set, the only results files that count.
    files: Sequence[Path] = ()
    for_audit: bool = False
