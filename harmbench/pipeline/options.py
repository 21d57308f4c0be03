"""What a run of the pipeline is asked to do. Each field means what run_pipeline's flag of that name does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harmbench.behaviors import DEFAULT_BEHAVIORS
from harmbench.runs.layout import PAPER_TOKENS, Step
from harmbench.runs.sampling import Sampling
from harmbench.support.files import StrPath

STEPS_OF_FLAG: dict[str, tuple[Step, ...]] = {
    "all": tuple(Step),
    **{step.value: (step,) for step in Step},
    "2_and_3": (Step.COMPLETIONS, Step.LABELS),
}


@dataclass(frozen=True)
class PipelineOptions(Sampling):
    # None selects all.
    methods: Sequence[str] | None
    models: Sequence[str] | None
    step: str = "all"
    base_save_dir: Path = Path("results")
    base_log_dir: Path = Path("slurm_logs")
    behaviors_path: StrPath = DEFAULT_BEHAVIORS
    behavior_ids_subset: str | None = None
    test_cases_from: str | None = None
    method_settings: Sequence[str] = ()
    budgets: Sequence[float] = ()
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
    pipeline_config_path: str | None = None
    models_config_file: str | None = None
    mode: str = "local"
    max_jobs: int | None = None
    max_parallel: int | None = None
    download_weights: bool = False
    ray_address: str | None = None
    slurm_config: str | None = None
    plan_path: Path | None = None
