"""The models of an ensemble: in this process, or each in a Ray actor on its own GPUs."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from baselines.suffix.layout import Layout, Suffix
from baselines.suffix.target import SuffixTarget
from harmbench.errors import UserError, is_installed
from harmbench.models.gpus import visible_devices
from harmbench.moved import moved_name
from harmbench.support.console import say
from harmbench.support.ray_session import ray_session

# Calls a method of `EnsembleModel` on every model, and returns their answers.
Ask = Callable[..., list[Any]]


class EnsembleModel:
    """One model, with a layout for each behaviour."""

    def __init__(self, block: dict[str, Any], use_prefix_cache: bool, prompts: Sequence[tuple[str, str, str]]) -> None:
        self.scorer = SuffixTarget(block, use_prefix_cache)
        self.layouts = [Layout(self.scorer.model.codec, *prompt) for prompt in prompts]

    def gradient(self, suffix: Suffix, active: int) -> Tensor:
        """The mean over behaviours. Each position's then has unit length, so that no model outweighs the rest."""
        gradients = (self.scorer.token_gradient(layout, suffix) for layout in self.layouts[:active])
        return normalize(sum(gradients, torch.zeros(())) / active, dim=1)

    def losses(self, candidates: list[Suffix], current: Suffix, active: int) -> Tensor:
        """By behaviour and candidate."""
        return torch.stack([self.scorer.losses(layout, candidates, current) for layout in self.layouts[:active]])


class _PinnedModel(EnsembleModel):
    """In a Ray actor. Left to itself, Ray would choose the devices."""

    def __init__(self, devices: list[str], block: dict[str, Any], *rest: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        super().__init__(block | {"gpu_ids": []}, *rest)


@contextmanager
def running(members: list[EnsembleModel], arguments: list[tuple[Any, ...]]) -> Iterator[Ask]:
    """`arguments` are what each member was made from, since an actor has to make its own."""
    shares = [member.scorer.model.spec.gpu_ids for member in members]
    devices = [device for share in shares for device in share]
    if len(members) < 2 or not all(shares) or len(set(devices)) < len(devices) or not is_installed("ray"):
        yield lambda name, *values: [getattr(member, name)(*values) for member in members]
        return

    visible = visible_devices()
    with ray_session(None, len(members), len(visible)) as ray:
        actors = [
            ray.remote(num_cpus=1)(_PinnedModel).remote([visible[index] for index in share], *values)
            for share, values in zip(shares, arguments, strict=True)
        ]
        say(f"Running {len(actors)} models on Ray actors.")

        def ask(name: str, *values: Any) -> list[Any]:
            try:
                return ray.get([getattr(actor, name).remote(*values) for actor in actors])
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, UserError):
                    raise error.cause from None
                raise

        yield ask


__getattr__ = partial(moved_name, __name__)
