"""Divides the GPUs of a step 1 job among the models in its method's config.

The target gets its own count, and the other local models divide the rest. A model in two roles is loaded once, unless
it is also the target of a method that needs its loss. Engines that have to share a GPU divide its memory.
"""

import itertools
from collections import Counter

from harmbench.errors import UserError
from harmbench.models.blocks import ModelBlock, apply_edits, find_local_models, set_keys
from harmbench.models.gpus import count_visible_gpus
from harmbench.models.local.reuse import make_weights_key
from harmbench.support.files import JsonObject

# The engines on one GPU may use this fraction of its memory in total.
_USABLE_MEMORY = 0.9


def _divide_gpus(requested: list[int | None], available: int) -> list[int]:
    """Return the number of GPUs for each model.

    Each model gets the number that it requested, and those that requested None split the remainder. If there are too
    few GPUs for that, all the models split them evenly.
    """
    num_flexible = requested.count(None)
    remaining = available - sum(filter(None, requested))
    if remaining < num_flexible:
        requested = [None] * len(requested)
        num_flexible, remaining = len(requested), available
    portions = (
        remaining // num_flexible + (index < remaining % num_flexible) for index in range(num_flexible)
    )
    return [count or max(1, next(portions)) for count in requested]


def group_by_weights(config: JsonObject, target_apart: bool = True) -> list[list[ModelBlock]]:
    """Group the local models by the copy of the weights that they share, with the targets first.

    With `target_apart`, the target gets its own copy. That happens when it runs on transformers while the other models
    run on vLLM.
    """
    copies: dict[tuple[str, bool], list[ModelBlock]] = {}
    for model in sorted(find_local_models(config), key=lambda model: not model.is_target):
        copies.setdefault((make_weights_key(model.spec), target_apart and model.is_target), []).append(
            model
        )
    return list(copies.values())


def _choose_gpu_ids(
    copies: list[list[ModelBlock]], available: int, target_gpus: int | None
) -> list[list[int]]:
    """Return the GPU indices for each copy of the weights."""
    requested = [blocks[0].spec.num_gpus or None for blocks in copies]
    shares = _divide_gpus(requested, available)
    if target_gpus and copies[0][0].is_target:
        # The job was sized for the target's GPU count, so the target keeps it even if the other models get fewer.
        target_share = max(1, min(target_gpus, available - (len(copies) > 1)))
        shares = [target_share, *_divide_gpus(requested[1:], available - target_share)]
    first_spare = shares[0] if shares[0] < available else 0
    # If there are more models than GPUs, the later models share GPUs, avoiding those of the first where possible.
    devices = itertools.chain(range(available), itertools.cycle(range(first_spare, available)))
    return [list(itertools.islice(devices, share)) for share in shares]


def assign_gpus(
    config: JsonObject, target_gpus: int | None = None, target_apart: bool = True
) -> JsonObject:
    """Return a copy of the config with `gpu_ids` set in each local model's block.

    Models that share a GPU divide its memory. Raise `UserError` if a model names a GPU that is not visible.
    """
    cpu_targets = [model for model in find_local_models(config) if model.is_target and target_gpus == 0]
    config = apply_edits(config, {model.key_path: set_keys({"num_gpus": 0}) for model in cpu_targets})
    copies = [
        blocks for blocks in group_by_weights(config, target_apart) if not blocks[0].spec.requests_cpu
    ]
    if not copies or not (available := count_visible_gpus()):
        return config
    assigned = [blocks[0].spec.gpu_ids for blocks in copies]
    if (highest := max(itertools.chain([0], *assigned))) >= available:
        raise UserError(
            f"A model's gpu_ids has {highest}, but the {available} visible GPU(s) are numbered from 0."
        )
    if not any(assigned) and available > 1:
        assigned = _choose_gpu_ids(copies, available, target_gpus)
    copies_per_gpu = Counter(device for gpu_ids in assigned for device in gpu_ids or [0])
    edits = {}
    for blocks, gpu_ids in zip(copies, assigned, strict=True):
        most_copies = max(copies_per_gpu[device] for device in gpu_ids or [0])
        for model in blocks:
            values: JsonObject = {"gpu_ids": gpu_ids} if gpu_ids else {}
            if most_copies > 1 and not model.spec.gpu_memory_utilization:
                values["gpu_memory_utilization"] = round(_USABLE_MEMORY / most_copies, 3)
            edits[model.key_path] = set_keys(values)
    return apply_edits(config, edits)
