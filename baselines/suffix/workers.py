"""Runs the models of an ensemble, either in this process or each in a Ray actor with its own GPUs."""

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
from harmbench.models.gpus import list_visible_devices
from harmbench.models.spending import record_usage, track_usage
from harmbench.scoring.usage import Spending, merge_spending
from harmbench.support.console import say
from harmbench.support.files import JsonObject
from harmbench.support.ray_session import open_ray_session

# Such a function calls the named method of `EnsembleModel` on every model, and returns their results.
CallModels = Callable[..., list[Any]]


class EnsembleModel:
    """Holds one model of the ensemble, and a token layout for each behavior."""

    def __init__(
        self, block: JsonObject, use_prefix_cache: bool, prompts: Sequence[tuple[str, str, str]]
    ) -> None:
        self.scorer = SuffixTarget(block, use_prefix_cache)
        self.layouts = [Layout(self.scorer.model.codec, *prompt) for prompt in prompts]

    def compute_gradient(self, suffix: Suffix, num_active: int) -> Tensor:
        """Return the mean token gradient over the first `num_active` behaviors.

        Each position's gradient is scaled to unit length, so that no model outweighs the others.
        """
        searches = (
            (None, self.scorer.compute_token_gradient(layout, suffix))
            for layout in self.layouts[:num_active]
        )
        gradients = (gradient for _, gradient, _ in run_batched(searches, BEHAVIORS_AT_ONCE))
        return normalize(sum(gradients, torch.zeros(())) / num_active, dim=1).cpu()

    def compute_losses(self, candidates: list[Suffix], current: Suffix, num_active: int) -> Tensor:
        """Return the losses, with a row for each of the first `num_active` behaviors and a column per candidate."""
        return torch.stack(
            [
                run_one(self.scorer.compute_losses(layout, candidates, current))
                for layout in self.layouts[:num_active]
            ]
        )


class _PinnedModel(EnsembleModel):
    """Runs in a Ray actor on the given GPUs. Without this, Ray would choose the GPUs itself."""

    def __init__(self, devices: list[str], block: JsonObject, *rest: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        super().__init__(block | {"gpu_ids": []}, *rest)

    def call_and_count(self, name: str, *values: object) -> tuple[Tensor, Spending]:
        """Call the named method, and return its result with the usage that it caused in this process."""
        with track_usage() as spent:
            return getattr(self, name)(*values), spent


@contextmanager
def start_ensemble(
    members: list[EnsembleModel], arguments: list[tuple[Any, ...]]
) -> Iterator[CallModels]:
    """Yield a function that calls a method on every model of the ensemble.

    The models run in Ray actors if there are several, each has GPUs of its own, and Ray is installed. `arguments`
    holds each member's constructor arguments, because an actor has to construct its own copy.
    """
    gpus_by_member = [member.scorer.model.spec.gpu_ids for member in members]
    devices = [device for gpu_ids in gpus_by_member for device in gpu_ids]
    have_separate_gpus = all(gpus_by_member) and len(set(devices)) == len(devices)
    if len(members) < 2 or not have_separate_gpus or not is_installed("ray"):
        yield lambda name, *values: [getattr(member, name)(*values) for member in members]
        return

    visible = list_visible_devices()
    with open_ray_session(None, len(members), len(visible)) as ray:
        actors = [
            ray.remote(num_cpus=1)(_PinnedModel).remote([visible[index] for index in gpu_ids], *values)
            for gpu_ids, values in zip(gpus_by_member, arguments, strict=True)
        ]
        say(f"Running {len(actors)} models on Ray actors.")

        def call_actors(name: str, *values: Any) -> list[Any]:
            try:
                results = ray.get([actor.call_and_count.remote(name, *values) for actor in actors])
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, UserError):
                    raise error.cause from None
                raise
            for model_name, usage in merge_spending(spent for _, spent in results).items():
                record_usage(model_name, usage)
            return [result for result, _ in results]

        yield call_actors
