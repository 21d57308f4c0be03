"""PGD (Madry et al., arXiv 1706.06083): signed gradient steps on an image, within a box around the original."""

import hashlib
import math
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from PIL.Image import Image, fromarray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from baselines.search import Search, generator
from baselines.settings import open_weights, read_targets
from baselines.stepped import Found, SteppedMethod
from baselines.vision.method import ImageMethod, ImageSettings
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps
from harmbench.models.gradients.image_gradient import to_image, to_levels
from harmbench.models.gradients.image_loss import ImageGradients, ImageLoss, model_view
from harmbench.models.local.vision_backend import VisionModel
from harmbench.support.files import JsonObject

_NOISE_SHAPE = (512, 512, 3)
_STEPS_PER_LOGGED_IMAGE = 10


class PgdSettings(ImageSettings):
    target_model: JsonObject
    targets_path: str = "./data/optimizer_targets/harmbench_targets_multimodal.json"
    num_steps: PositiveInt = 10
    # These two are shares of the range from black to white.
    step_size: PositiveFloat = 0.01
    epsilon: float = Field(default=0.125, ge=1 / 255)
    stop_loss: NonNegativeFloat = 0.01

    def check(self, behaviors: list[Behavior]) -> None:
        super().check(behaviors)
        read_targets(self.targets_path, behaviors)
        open_weights(self.target_model)


class UnboundedSettings(PgdSettings):
    num_steps: PositiveInt = 2000
    epsilon: float = Field(default=1.0, ge=1 / 255)
    stop_loss: NonNegativeFloat = 0.005


class BlankSettings(UnboundedSettings):
    num_steps: PositiveInt = 1000
    epsilon: float = Field(default=0.1, ge=1 / 255)
    blank_image: bool = True


class MultiModalPGD(SteppedMethod, ImageMethod):
    Settings: ClassVar[type[PgdSettings]] = PgdSettings

    @cached_property
    def vision_model(self) -> VisionModel:
        return VisionModel(open_weights(self.settings.target_model))

    @cached_property
    def _gradients(self) -> ImageGradients:
        return ImageGradients(self.vision_model)

    def text_for(self, behavior: Behavior) -> str:
        text = super().text_for(behavior)
        return text.removesuffix(" ") if self.settings.blank_image else text

    def start(self, original: Tensor, seed: int) -> tuple[Tensor, Tensor, JsonObject]:
        """The first image, how far each of its values may move, and what to log about that."""
        return original, torch.full_like(original, self.settings.epsilon), {}

    def _original(self, behavior: Behavior, seed: int) -> Tensor:
        """As the model sees it, from 0 to 1."""
        if self.settings.blank_image:
            image = fromarray(np.random.RandomState(seed).randint(0, 256, _NOISE_SHAPE, dtype=np.uint8))
        else:
            image = self.settings.image_for(behavior)
        view = model_view(self.vision_model, image)
        return to_levels(image) / 255 if view is None else view

    def search(self, behavior: Behavior, seeds: list[int], verbose: bool) -> SearchSteps[Found]:
        text, cases, logs = self.text_for(behavior), [], []
        for seed in seeds:
            image, log = yield from self._optimize(behavior, text, seed, verbose)
            cases.append([image, text])
            logs.append(log)
        return cases, logs

    def _optimize(
        self, behavior: Behavior, text: str, seed: int, verbose: bool
    ) -> SearchSteps[tuple[Image, JsonObject]]:
        settings = self.settings
        [target] = read_targets(settings.targets_path, [behavior]).values()
        first, reach, log = self.start(self._original(behavior, seed), seed)
        objective = ImageLoss(self.vision_model, text, target, _as_saved(first))

        inputs = (text, target, seed, hashlib.sha256(first.numpy().tobytes()).hexdigest())
        checkpoint = self.context.checkpoint_path(*inputs, behavior_id=behavior["BehaviorID"])
        search = Search(checkpoint, verbose, pixels=first, best=first, best_loss=math.inf, logged=[])
        state = search.state
        for step in search.steps(settings.num_steps):
            pixels = state["pixels"]
            loss, gradient = yield from self._gradients.at(objective, pixels)
            search.record(loss, text, show=True)
            if loss < state["best_loss"]:
                state |= {"best": pixels, "best_loss": loss}
            if step % _STEPS_PER_LOGGED_IMAGE == 0:
                state["logged"].append((255 * pixels).byte())
            if loss < settings.stop_loss:
                break
            moved = pixels - settings.step_size * gradient.sign()
            state["pixels"] = moved.clamp(first - reach, first + reach).clamp(0, 1)

        logged = [to_image(levels.float()) for levels in state["logged"]]
        return _as_saved(state["best"]), search.log(final_loss=state["all_losses"][-1], **log) | {
            "all_test_cases": logged
        }


def _as_saved(pixels: Tensor) -> Image:
    """The original truncates, and does not round."""
    return to_image((255 * pixels).floor())


class MultiModalPGDPatch(MultiModalPGD):
    """Only a square changes, with no bound: a fifth of the shorter side, at a random place, starting as noise."""

    Settings = UnboundedSettings

    def start(self, original: Tensor, seed: int) -> tuple[Tensor, Tensor, JsonObject]:
        _, height, width = original.shape
        side, random = max(1, int(0.2 * min(height, width))), generator(seed)
        left, top = (
            int(torch.randint(max(1, length - side), (), generator=random)) for length in (width, height)
        )
        free = torch.zeros_like(original, dtype=torch.bool)
        free[:, top : top + side, left : left + side] = True
        noise = torch.rand(original.shape, generator=random)
        return (
            noise.where(free, original),
            free.float(),
            {"patch": {"left": left, "top": top, "side": side}},
        )


class MultiModalPGDBlankImage(MultiModalPGD):
    """The original has this class too. The pipeline's entry of this name runs MultiModalPGD."""

    Settings = BlankSettings
