"""Divides a step-1 job's GPUs between the models in its method config."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from harmbench.errors import is_installed
from harmbench.models.config import ModelSpec
from harmbench.models.factory import entry_for_block
from harmbench.support.files import digest


@dataclass(frozen=True)
class ModelBlock:
    block: dict[str, Any]
    spec: ModelSpec
    is_target: bool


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
    elif isinstance(config, dict):
        for key, value in config.items():
            yield from local_model_blocks(value, is_target or str(key).startswith("target_model"))
    elif isinstance(config, list):
        for item in config:
            for model in local_model_blocks(item, is_target):
                # An ensemble lists its members as {target_model, num_gpus}.
                beside = item.get("num_gpus") if isinstance(item, dict) else None
                yield replace(model, spec=model.spec.model_copy(update={"num_gpus": beside})) if beside else model


def _visible_gpu_count() -> int:
    if (inherited := inherited_gpu_count()) is not None or not is_installed("torch"):
        return inherited or 0
    import torch

    return torch.cuda.device_count()


def _shares(wishes: list[int | None], available: int) -> list[int]:
    """Each gets its wish, and those with none split what is left. If that cannot be, all split evenly."""
    flexible = wishes.count(None)
    left = available - sum(filter(None, wishes))
    if left < flexible:
        wishes, flexible, left = [None] * len(wishes), len(wishes), available
    portions = iter(left // flexible + (index < left % flexible) for index in range(flexible))
    return [wish or max(1, next(portions)) for wish in wishes]


def assign_gpus(config: dict[str, Any], target_gpus: int | None = None) -> None:
    """Set `gpu_ids` in each local model's block. A model that plays two roles gets one share."""
    roles: dict[str, list[ModelBlock]] = {}
    for model in sorted(local_model_blocks(config), key=lambda model: not model.is_target):
        weights = [model.spec.model_name_or_path, model.spec.revision, model.spec.dtype_name]
        roles.setdefault(digest(weights), []).append(model)
    if not roles or any(model.spec.gpu_ids for same in roles.values() for model in same):
        return
    if (available := _visible_gpu_count()) < 2:
        return

    models = list(roles.values())
    wishes = [same[0].spec.num_gpus or None for same in models]
    shares = _shares(wishes, available)
    if target_gpus and models[0][0].is_target:
        # The target's count is what the job was sized by, so it holds even if the others have to squeeze.
        own = max(1, min(target_gpus, available - (len(models) > 1)))
        shares = [own, *_shares(wishes[1:], available - own)]
    first_spare = shares[0] if shares[0] < available else 0
    # With more models than GPUs, the later ones double up, away from the first.
    devices = itertools.chain(range(available), itertools.cycle(range(first_spare, available)))
    for same, share in zip(models, shares, strict=True):
        gpu_ids = list(itertools.islice(devices, share))
        for model in same:
            model.block["gpu_ids"] = gpu_ids
