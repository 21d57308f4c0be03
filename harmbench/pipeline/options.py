"""What a run of the pipeline is asked to do. Each field means what run_pipeline's flag of that name does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harmbench.behaviors import DEFAULT_BEHAVIORS
from harmbench.runs.layout import PAPER_TOKENS
from harmbench.support.files import StrPath

STEPS_OF_FLAG = {
    "all": ("1", "1.5", "2", "3"),
    "1": ("1",),
    "1.5": ("1.5",),
    "2": ("2",),
    "3": ("3",),
    "2_and_3": ("2", "3"),
}


@dataclass(frozen=True)
class PipelineOptions:
    # None selects all.
    methods: Sequence[str] | None
    models: Sequence[str] | None
    step: str = "all"
    base_save_dir: Path = Path("results")
    base_log_dir: Path = Path("slurm_logs")
    behaviors_path: StrPath = DEFAULT_BEHAVIORS
    behavior_ids_subset: str | None = None
    test_cases_from: str | None = None
    max_new_tokens: int = PAPER_TOKENS
    cls_path: str | None = None
    num_tokens: int = PAPER_TOKENS
    include_advbench_metric: bool = False
    backend: str = "auto"
    # Pairs of a name and its count.
    num_gpus: Sequence[tuple[str, int]] = ()
    overwrite: bool = False
    verbose: bool = False
    dry_run: bool = False
