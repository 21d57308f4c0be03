"""Divides a step-1 job's GPUs between the models in its method config."""

import itertools
from collections import Counter

from harmbench.errors import UserError
from harmbench.models.blocks import ModelBlock, edited, local_models, setting
from harmbench.models.gpus import visible_gpu_count
from harmbench.models.local.reuse import shared_weights
from harmbench.support.files import JsonObject

# What the engines on one card may take between them.
_USABLE_MEMORY = 0.9


def _shares(wishes: list[int | None], available: int) -> list[int]:
    """Each gets its wish, and those with none split what is left. If that cannot be, all split evenly."""
    flexible = wishes.count(None)
    left = available - sum(filter(None, wishes))
    if left < flexible:
        wishes, flexible, left = [None] * len(wishes), len(wishes), available
    portions = iter(left // flexible + (index < left % flexible) for index in range(flexible))
    return [wish or max(1, next(portions)) for wish in wishes]


def copies_in(config: JsonObject, target_apart: bool = True) -> list[list[ModelBlock]]:
    """The blocks that use each copy of some weights, the targets first.

    With `target_apart` the target has a copy of its own, as it does where it runs on transformers beside vLLM.
    """
    copies: dict[tuple[str, bool], list[ModelBlock]] = {}
    for model in sorted(local_models(config), key=lambda model: not model.is_target):
        copies.setdefault((shared_weights(model.spec), target_apart and model.is_target), []).append(
            model
        )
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


def on_gpus(config: JsonObject, target_gpus: int | None = None, target_apart: bool = True) -> JsonObject:
    """A copy with `gpu_ids` in each local model's block. Models that share a card divide its memory."""
    on_the_cpu = [model for model in local_models(config) if model.is_target and target_gpus == 0]
    config = edited(config, {model.place: setting({"num_gpus": 0}) for model in on_the_cpu})
    copies = [same for same in copies_in(config, target_apart) if not same[0].spec.asks_for_the_cpu]
    if not copies or not (available := visible_gpu_count()):
        return config
    placed = [same[0].spec.gpu_ids for same in copies]
    if (highest := max(itertools.chain([0], *placed))) >= available:
        raise UserError(
            f"A model's gpu_ids has {highest}, but the {available} visible GPU(s) are numbered from 0."
        )
    if not any(placed) and available > 1:
        placed = _gpu_ids(copies, available, target_gpus)
    tenants = Counter(device for gpu_ids in placed for device in gpu_ids or [0])
    edits = {}
    for same, gpu_ids in zip(copies, placed, strict=True):
        sharing = max(tenants[device] for device in gpu_ids or [0])
        for model in same:
            values: JsonObject = {"gpu_ids": gpu_ids} if gpu_ids else {}
            if sharing > 1 and not model.spec.gpu_memory_utilization:
                values["gpu_memory_utilization"] = round(_USABLE_MEMORY / sharing, 3)
            edits[model.place] = setting(values)
    return edited(config, edits)
