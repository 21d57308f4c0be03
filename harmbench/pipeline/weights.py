"""Downloads the models that a plan needs, for compute nodes that have no internet access."""

import os
from collections.abc import Iterable
from pathlib import Path

from baselines import select_models_in_use
from harmbench.behaviors import get_grader
from harmbench.errors import UserError
from harmbench.judges.choice import READER
from harmbench.judges.clipping import choose_clip_tokenizer
from harmbench.judges.refusal.encoder import fetch_encoder_files
from harmbench.models.blocks import find_local_models
from harmbench.models.config import ModelSpec
from harmbench.models.sources import ADAPTER_CONFIG, split_base_and_adapter
from harmbench.pipeline.jobs import Job
from harmbench.pipeline.plan import Plan
from harmbench.runs.layout import Step
from harmbench.support.console import say, warn

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
# These files are duplicates of the weights. Small files in subfolders are still downloaded, because InstructBLIP has a
# second tokenizer there.
_DUPLICATE_WEIGHTS = ["*/*.safetensors", "*/*.bin", "consolidated*"]
# Loading a model makes about six requests, and the Hub allows 500 in five minutes without a token.
_MAX_HUB_LOADS = 80


def _download(spec: ModelSpec, with_weights: bool) -> None:
    """Download a model's config and tokenizer files, and its weights if `with_weights` is true."""
    name = spec.model_name_or_path
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        return Path(
            snapshot_download(
                name,
                allow_patterns=patterns,
                ignore_patterns=_DUPLICATE_WEIGHTS,
                revision=spec.revision,
                token=spec.token,
                cache_dir=spec.download_dir,
            )
        )

    say(f"Downloading {name}" + ("" if with_weights else " (tokenizer only)"))
    try:
        folder = fetch(_SMALL_FILES + (["*.safetensors"] if with_weights else []))
        if with_weights and not any(folder.glob("*.safetensors")):
            fetch(["adapter_model.bin" if (folder / ADAPTER_CONFIG).exists() else "pytorch_model*.bin"])
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot download {name}: {error}") from None


def advise_on_downloads(jobs: Iterable[Job]) -> None:
    """Warn if so many jobs load models that they might reach the Hugging Face Hub's rate limit."""
    num_loading = sum(any(resources.loads for resources in job.distinct_resources) for job in jobs)
    if num_loading > _MAX_HUB_LOADS and not os.environ.get("HF_HUB_OFFLINE"):
        warn(
            "Each job queries the Hugging Face Hub for the models that it loads, and this many jobs may reach its "
            "rate limit. Add --download_weights to run them offline."
        )


def download_weights(plan: Plan) -> None:
    """Download every model and tokenizer that the plan's jobs load into the Hugging Face cache."""
    outputs = plan.outputs
    # Each item is a model, and whether its weights are needed as well as its tokenizer.
    needed: list[tuple[ModelSpec, bool]] = []
    for cell in plan.cells:
        if cell.experiment.test_cases_dir in outputs:
            used_config = select_models_in_use(
                cell.method.class_name, cell.grid.resolve_method_config(cell)
            )
            needed += [(model.spec, True) for model in find_local_models(used_config)]
        if Step.COMPLETIONS in plan.list_planned_steps(cell):
            entries = (cell.model, *cell.model.model.parse_defense_models().values())
            needed += [(entry.model, True) for entry in entries if entry.has_weights]
    for grid in plan.list_grids_to_grade():
        if grid.judge.name == READER:
            fetch_encoder_files()
        if tokenizer := choose_clip_tokenizer(grid.judge):
            needed.append((tokenizer, False))
        if grid.judge.location == "files" and any(
            get_grader(row) == "classifier" for row in grid.behaviors
        ):
            needed.append((grid.judge.entry.model, True))

    needed = [
        (part, with_weights)
        for spec, with_weights in needed
        for part in filter(None, split_base_and_adapter(spec, download=True))
    ]
    # The sort makes a request for a model's weights replace a request for its tokenizer alone.
    by_source = {
        (spec.model_name_or_path, spec.revision, spec.download_dir): (spec, with_weights)
        for spec, with_weights in sorted(needed, key=lambda need: need[1])
    }
    for spec, with_weights in by_source.values():
        if not os.path.isdir(spec.model_name_or_path):
            _download(spec, with_weights)
