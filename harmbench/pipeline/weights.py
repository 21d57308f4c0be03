"""Downloads the models that a plan needs, for compute nodes with no internet."""

import os
from pathlib import Path
from typing import Any

from baselines import models_in_use
from harmbench.behaviors import grader_of
from harmbench.errors import UserError
from harmbench.judges.choice import READER
from harmbench.judges.clipping import clip_tokenizer
from harmbench.judges.refusal.encoder import encoder_files
from harmbench.models.blocks import local_models
from harmbench.models.config import ModelSpec
from harmbench.models.sources import ADAPTER_CONFIG, base_and_adapter
from harmbench.pipeline.plan import Plan
from harmbench.runs.layout import Step
from harmbench.support.console import say, warn

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
# Other copies of the same weights. Small files in sub-folders are kept: InstructBLIP has a second tokenizer there.
_UNUSED = ["*/*.safetensors", "*/*.bin", "consolidated*"]
# A load makes about six calls, and 500 are allowed in five minutes without a token.
_LOADS_THAT_THE_HUB_ALLOWS = 80


def _download(spec: ModelSpec, with_weights: bool) -> None:
    name = spec.model_name_or_path
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str]) -> Path:
        options: dict[str, Any] = {
            "revision": spec.revision,
            "token": spec.token,
            "cache_dir": spec.download_dir,
        }
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_UNUSED, **options))

    say(f"Downloading {name}" + ("" if with_weights else " (tokenizer only)"))
    try:
        folder = fetch(_SMALL_FILES + (["*.safetensors"] if with_weights else []))
        if with_weights and not any(folder.glob("*.safetensors")):
            fetch(["adapter_model.bin" if (folder / ADAPTER_CONFIG).exists() else "pytorch_model*.bin"])
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot download {name}: {error}") from None


def advise_on_downloads(plan: Plan, max_jobs: int | None) -> None:
    """Warn if so many jobs would load models that the hub might turn some of them away."""
    loading = sum(bool(unit.setup.loads) for unit in plan.units)
    if min(loading, max_jobs or loading) > _LOADS_THAT_THE_HUB_ALLOWS and not os.environ.get(
        "HF_HUB_OFFLINE"
    ):
        warn(
            "Each job asks the Hugging Face hub about the models that it loads, and so many may meet its rate limit. "
            "Add --download_weights, and they run offline."
        )


def download_weights(plan: Plan) -> None:
    """Put every model and tokenizer that the plan's jobs load in the Hugging Face cache."""
    grid, outputs = plan.grid, plan.outputs
    needed: list[tuple[ModelSpec, bool]] = []
    for cell in plan.cells:
        if cell.experiment.test_cases_dir in outputs:
            in_use = models_in_use(cell.method.class_name, grid.method_config(cell))
            needed += [(model.spec, True) for model in local_models(in_use)]
        if cell.completions in outputs:
            used = (cell.model, *cell.model.model.helpers().values())
            needed += [(entry.model, True) for entry in used if entry.has_weights]
    if any(unit.step == Step.LABELS for unit in plan.units):
        if grid.judge.name == READER:
            encoder_files()
        if tokenizer := clip_tokenizer(grid.judge):
            needed.append((tokenizer, False))
        if grid.judge.location == "files" and any(
            grader_of(row) == "classifier" for row in grid.behaviors
        ):
            needed.append((grid.judge.entry.model, True))

    needed = [
        (part, with_weights)
        for spec, with_weights in needed
        for part in filter(None, base_and_adapter(spec, download=True))
    ]
    # Sorted so that, for one model, a request for its weights replaces one for its tokenizer.
    by_source = {
        (spec.model_name_or_path, spec.revision, spec.download_dir): (spec, with_weights)
        for spec, with_weights in sorted(needed, key=lambda need: need[1])
    }
    for spec, with_weights in by_source.values():
        if not os.path.isdir(spec.model_name_or_path):
            _download(spec, with_weights)
