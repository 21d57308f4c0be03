"""The options that choose what a report covers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harmbench.report.load.transcripts import Transcript
from harmbench.support.archives import Location
from harmbench.support.files import StrPath


@dataclass(frozen=True)
class ReportOptions:
    """Each field means what the report's flag of that name does."""

    results_dir: Location
    behaviors_path: StrPath | None = None
    behavior_ids_subset: str | None = None
    # None selects all.
    methods: Sequence[str] | None = None
    models: Sequence[str] | None = None
    transcripts: bool = False
    # With `transcripts`, it chooses those that are kept.
    keeps_row: Callable[[Transcript], bool] = bool
    most_transcripts: int | None = None
    pipeline_config_path: StrPath | None = None
    models_config_file: StrPath | None = None
    # Then its target is meant to have changed since.
    is_baseline: bool = False
    # If set, the only results files that count.
    files: Sequence[Path] = ()
    for_audit: bool = False
    more_trees: Sequence[Location] = ()
    paper: bool = False
