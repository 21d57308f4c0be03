"""The models of an ensemble: in this process, or each in a Ray actor on its own GPUs."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from baselines.stepped import BEHAVIORS_AT_ONCE
from baselines.suffix.layout import Layout, Suffix
from baselines.suffix.target import SuffixTarget
from harmbench.errors import UserError, is_installed
from harmbench.models.batched_search import run_batched, run_one
from harmbench.models.gpus import visible_devices
from harmbench.models.spending import counting, spend
from harmbench.scoring.usage import Spending, joined
from harmbench.support.console import say
from harmbench.support.files import JsonObject
from harmbench.support.ray_session import ray_session

# Calls a method of `EnsembleModel` on every model, and returns their answers.
Ask = Callable[..., list[Any]]


class EnsembleModel:
    """One model, with a layout for each behavior."""

    def __init__(
        self, block: JsonObject, use_prefix_cache: bool, prompts: Sequence[tuple[str, str, str]]
    ) -> None:
        self.scorer = SuffixTarget(block, use_prefix_cache)
        self.layouts = [Layout(self.scorer.model.codec, *prompt) for prompt in prompts]

    def gradient(self, suffix: Suffix, active: int) -> Tensor:
        """The mean over behaviors. Each position's then has unit length, so that no model outweighs the rest."""
        searches = (
            (None, self.scorer.token_gradient(layout, suffix)) for layout in self.layouts[:active]
        )
        gradients = (gradient for _, gradient, _ in run_batched(searches, BEHAVIORS_AT_ONCE))
        return normalize(sum(gradients, torch.zeros(())) / active, dim=1).cpu()

    def losses(self, candidates: list[Suffix], current: Suffix, active: int) -> Tensor:
        """By behavior and candidate."""
        return torch.stack(
            [run_one(self.scorer.losses(one, candidates, current)) for one in self.layouts[:active]]
        )


class _PinnedModel(EnsembleModel):
    """In a Ray actor. Left to itself, Ray would choose the devices."""

    def __init__(self, devices: list[str], block: JsonObject, *rest: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        super().__init__(block | {"gpu_ids": []}, *rest)

    def counted(self, name: str, *values: object) -> tuple[Tensor, Spending]:
        """What the method of this name returns, and what it spends in this process."""
        with counting() as spent:
            return getattr(self, name)(*values), spent


@contextmanager
def running(members: list[EnsembleModel], arguments: list[tuple[Any, ...]]) -> Iterator[Ask]:
    """`arguments` are what each member was made from, since an actor has to make its own."""
    shares = [member.scorer.model.spec.gpu_ids for member in members]
    devices = [device for share in shares for device in share]
    if (
        len(members) < 2
        or not all(shares)
        or len(set(devices)) < len(devices)
        or not is_installed("ray")
    ):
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
                answers = ray.get([actor.counted.remote(name, *values) for actor in actors])
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, UserError):
                    raise error.cause from None
                raise
            for model_name, usage in joined(spent for _, spent in answers).items():
                spend(model_name, usage)
            return [answer for answer, _ in answers]

        yield ask
