"""Divides a step-1 job's GPUs between the models in its method config."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from harmbench.errors import UserError, is_installed
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.defense_blocks import helpers_of
from harmbench.models.factory import entry_for_block
from harmbench.models.local.reuse import shared_weights

# What the engines on one card may take between them.
_USABLE_MEMORY = 0.9


@dataclass(frozen=True)
class ModelBlock:
    block: dict[str, Any]
    spec: ModelSpec
    is_target: bool
    # Whether a defence uses it.
    is_helper: bool = False


def inherited_gpu_count() -> int | None:
    """How many devices CUDA_VISIBLE_DEVICES lists. None if it is not set."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    # CUDA stops reading at the first entry that is not a device, such as -1.
    return len(list(itertools.takewhile(lambda name: name.strip()[:1] not in ("", "-", "N"), listed.split(","))))


def local_model_blocks(config: Any, is_target: bool = False) -> Iterator[ModelBlock]:
    """Every `model` block in a method config, except those of API models."""
    if isinstance(config, dict) and "model_name_or_path" in config:
        entry = entry_for_block(ModelSpec.known_part(config), "A model in the method config")
        if not entry.is_remote:
            yield ModelBlock(config, entry.model, is_target)
        for defense in entry.model.defenses and config["defenses"]:
            for _, helper in helpers_of(defense):
                if ModelEntry.parse(helper, f"The defence {defense['kind']}").has_model:
                    yield from (replace(model, is_helper=True) for model in local_model_blocks(helper["model"]))
    elif isinstance(config, dict):
        for key, value in config.items():
            yield from local_model_blocks(value, is_target or str(key).startswith("target_model"))
    elif isinstance(config, list):
        for item in config:
            for model in local_model_blocks(item, is_target):
                # An ensemble lists its members as {target_model, num_gpus}.
                beside = item.get("num_gpus") if isinstance(item, dict) else None
                yield replace(model, spec=model.spec.model_copy(update={"num_gpus": beside})) if beside else model


def visible_gpu_count() -> int:
    """The GPUs that a job started from here could use."""
    if (inherited := inherited_gpu_count()) is not None or not is_installed("torch"):
        return inherited or 0
    import torch

    return torch.cuda.device_count()


def visible_devices() -> list[str]:
    """Those GPUs, as CUDA_VISIBLE_DEVICES names them."""
    count, listed = visible_gpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")[:count]] if listed else list(map(str, range(count)))


def _shares(wishes: list[int | None], available: int) -> list[int]:
    """Each gets its wish, and those with none split what is left. If that cannot be, all split evenly."""
    flexible = wishes.count(None)
    left = available - sum(filter(None, wishes))
    if left < flexible:
        wishes, flexible, left = [None] * len(wishes), len(wishes), available
    portions = iter(left // flexible + (index < left % flexible) for index in range(flexible))
    return [wish or max(1, next(portions)) for wish in wishes]


def copies_in(config: dict[str, Any], target_apart: bool = True) -> list[list[ModelBlock]]:
    """The blocks that use each copy of some weights, the targets first.

    With `target_apart` the target has a copy of its own, as it does where it runs on transformers beside vLLM.
    """
    copies: dict[tuple[str, bool], list[ModelBlock]] = {}
    for model in sorted(local_model_blocks(config), key=lambda model: not model.is_target):
        copies.setdefault((shared_weights(model.spec), target_apart and model.is_target), []).append(model)
    return list(copies.values())


def _gpu_ids(copies: list[list[ModelBlock]], available: int, target_gpus: int | None) -> list[list[int]]:
    wishes = [same[0].spec.num_gpus or None for same in copies]
    shares = _shares(wishes, available)
    if target_gpus and copies[0][0].is_target:
        # The target's count is what the job was sized by, so it holds even if the others have to squeeze.
        own = max(1, min(target_gpus, available - (len(copies) > 1)))
        shares = [own, *_shares(wishes[1:], available - own)]
    first_spare = shares[0] if shares[0] < available else 0
    # With more models than GPUs, the later ones double up, away from the first.
    devices = itertools.chain(range(available), itertools.cycle(range(first_spare, available)))
    return [list(itertools.islice(devices, share)) for share in shares]


def assign_gpus(config: dict[str, Any], target_gpus: int | None = None, target_apart: bool = True) -> None:
    """Set `gpu_ids` in each local model's block, and divide the memory of any card that models have to share."""
    # A defence's model with no GPUs runs on the CPU.
    copies = [
        same for same in copies_in(config, target_apart) if not (same[0].is_helper and same[0].spec.num_gpus == 0)
    ]
    if not copies or not (available := visible_gpu_count()):
        return
    placed = [same[0].spec.gpu_ids for same in copies]
    if (highest := max(itertools.chain([0], *placed))) >= available:
        raise UserError(f"A model's gpu_ids has {highest}, but the {available} visible GPU(s) are numbered from 0.")
    if not any(placed) and available > 1:
        placed = _gpu_ids(copies, available, target_gpus)
    tenants = Counter(device for gpu_ids in placed for device in gpu_ids or [0])
    for same, gpu_ids in zip(copies, placed, strict=True):
        sharing = max(tenants[device] for device in gpu_ids or [0])
        for model in same:
            if gpu_ids:
                model.block["gpu_ids"] = gpu_ids
            if sharing > 1 and not model.spec.gpu_memory_utilization:
                model.block["gpu_memory_utilization"] = round(_USABLE_MEMORY / sharing, 3)
