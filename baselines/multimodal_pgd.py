"""PGD (Madry et al., arXiv 1706.06083): signed gradient steps on an image, within a box around the original."""

import hashlib
import math
from functools import cached_property
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from baselines.search import Search, generator
from baselines.settings import open_weights, read_targets
from baselines.vision.method import ImageMethod, ImageSettings
from harmbench.behaviors import Behavior
from harmbench.models.gradients.image_gradient import to_image, to_levels
from harmbench.models.gradients.image_loss import ImageLoss
from harmbench.models.local.vision_backend import VisionModel


class PgdSettings(ImageSettings):
    target_model: dict[str, Any]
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
    blank_image: bool = True


class MultiModalPGD(ImageMethod):
    Settings: ClassVar[type[PgdSettings]] = PgdSettings

    @cached_property
    def vision_model(self) -> VisionModel:
        return VisionModel(open_weights(self.settings.target_model))

    def start(self, original: Tensor, seed: int) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The first image, which of its pixels may change, and what to log about that."""
        return original, torch.ones_like(original, dtype=torch.bool), {}

    def make_image(self, behavior: Behavior, text: str, seed: int, verbose: bool) -> tuple[Image, dict[str, Any]]:
        settings = self.settings
        image = settings.image_for(behavior)
        [target] = read_targets(settings.targets_path, [behavior]).values()
        objective = ImageLoss(self.vision_model, text, target, image)

        original = to_levels(image)
        first, free, log = self.start(original, seed)
        # In whole levels, so that rounding to a PNG cannot step over the bound.
        reach = math.floor(settings.epsilon * 255 + 1e-6) * free
        lowest, highest = (original - reach).clamp(min=0), (original + reach).clamp(max=255)

        checkpoint = self.context.checkpoint_path(text, target, seed, hashlib.sha256(image.tobytes()).hexdigest())
        search = Search(checkpoint, verbose, levels=first.clamp(lowest, highest))
        for _ in search.steps(settings.num_steps):
            levels = search.state["levels"]
            loss, gradient = objective.with_gradient(levels)
            search.record(loss, text, show=True)
            if loss < settings.stop_loss:
                break
            search.state["levels"] = (levels - 255 * settings.step_size * gradient.sign()).clamp(lowest, highest)

        result = to_image(search.state["levels"])
        return result, search.log(final_loss=objective.of(result), **log)


class MultiModalPGDPatch(MultiModalPGD):
    """Only a square changes. It is a fifth of the shorter side, at a random place, and starts as noise."""

    Settings = UnboundedSettings

    def start(self, original: Tensor, seed: int) -> tuple[Tensor, Tensor, dict[str, Any]]:
        _, height, width = original.shape
        side, random = max(1, min(height, width) // 5), generator(seed)
        top, left = (int(torch.randint(length - side + 1, (), generator=random)) for length in (height, width))
        free = torch.zeros_like(original, dtype=torch.bool)
        free[:, top : top + side, left : left + side] = True
        noise = 255 * torch.rand(original.shape, generator=random)
        return noise.where(free, original), free, {"patch": {"left": left, "top": top, "side": side}}


class MultiModalPGDBlankImage(MultiModalPGD):
    """The original has this class too. The pipeline's entry of this name runs MultiModalPGD."""

    Settings = BlankSettings
