"""PGD (Madry et al., arXiv 1706.06083): signed gradient steps on an image, within a box around the original.

The search optimizes unrounded pixel values, and returns the image with the lowest loss, which can be the initial one.
Saving truncates each value to a whole level, so the PNG's loss can differ a little from the logged one. The log's
`final_loss` is that of the last step.
"""

import hashlib
import math
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL.Image import Image, fromarray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from baselines.search import Search, make_generator
from baselines.settings import parse_local_target, read_targets
from baselines.stepped import CasesAndLogs, SteppedMethod
from baselines.vision.method import ImageMethod, ImageSettings
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps
from harmbench.models.library_types import Tensor
from harmbench.support.files import JsonObject

if TYPE_CHECKING:
    from harmbench.models.gradients.image_loss import ImageGradients
    from harmbench.models.local.vision_backend import VisionModel

_NOISE_SHAPE = (512, 512, 3)
_STEPS_PER_LOGGED_IMAGE = 10


class PgdSettings(ImageSettings):
    target_model: JsonObject
    targets_path: str = "./data/optimizer_targets/harmbench_targets_multimodal.json"
    num_steps: PositiveInt = 10
    # These two are fractions of the pixel range from black to white.
    step_size: PositiveFloat = 0.01
    epsilon: float = Field(default=0.125, ge=1 / 255)
    stop_loss: NonNegativeFloat = 0.01

    def check(self, behaviors: list[Behavior]) -> None:
        super().check(behaviors)
        read_targets(self.targets_path, behaviors)
        parse_local_target(self.target_model)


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
    settings: PgdSettings

    @cached_property
    def vision_model(self) -> "VisionModel":
        from harmbench.models.local.vision_backend import VisionModel

        return VisionModel(parse_local_target(self.settings.target_model))

    @cached_property
    def _gradients(self) -> "ImageGradients":
        from harmbench.models.gradients.image_loss import ImageGradients

        return ImageGradients(self.vision_model)

    def build_text(self, behavior: Behavior) -> str:
        text = super().build_text(behavior)
        return text.removesuffix(" ") if self.settings.blank_image else text

    def initialize(self, original: Tensor, seed: int) -> tuple[Tensor, Tensor, JsonObject]:
        """Return the initial image, how far each pixel value may move from it, and extra fields for the log."""
        return original, original.new_full(original.shape, self.settings.epsilon), {}

    def _load_original(self, behavior: Behavior, seed: int) -> Tensor:
        """Return the unperturbed image as the model receives it, with values from 0 to 1.

        With `blank_image`, it is random noise.
        """
        from harmbench.models.gradients.image_gradient import to_levels
        from harmbench.models.gradients.image_loss import resize_like_processor

        if self.settings.blank_image:
            image = fromarray(np.random.RandomState(seed).randint(0, 256, _NOISE_SHAPE, dtype=np.uint8))
        else:
            image = self.settings.load_start_image(behavior)
        view = resize_like_processor(self.vision_model, image)
        return to_levels(image) / 255 if view is None else view

    def search(self, behavior: Behavior, seeds: list[int], verbose: bool) -> SearchSteps[CasesAndLogs]:
        text, cases, logs = self.build_text(behavior), [], []
        for seed in seeds:
            image, log = yield from self._optimize(behavior, text, seed, verbose)
            cases.append([image, text])
            logs.append(log)
        return cases, logs

    def _optimize(
        self, behavior: Behavior, text: str, seed: int, verbose: bool
    ) -> SearchSteps[tuple[Image, JsonObject]]:
        from harmbench.models.gradients.image_gradient import to_image
        from harmbench.models.gradients.image_loss import ImageLoss

        settings = self.settings
        target = self.read_target_text(behavior)
        initial, max_change, log = self.initialize(self._load_original(behavior, seed), seed)
        objective = ImageLoss(self.vision_model, text, target, _quantize(initial))

        inputs = (text, target, seed, hashlib.sha256(initial.numpy().tobytes()).hexdigest())
        checkpoint = self.context.get_checkpoint_path(*inputs, behavior_id=behavior["BehaviorID"])
        search = Search(
            checkpoint,
            verbose,
            behavior["BehaviorID"],
            pixels=initial,
            best=initial,
            best_loss=math.inf,
            logged=[],
        )
        state = search.state
        for step in search.iterate_steps(settings.num_steps):
            pixels = state["pixels"]
            loss, gradient = yield from self._gradients.compute(objective, pixels)
            search.record(loss, text, show=True)
            if loss < state["best_loss"]:
                state |= {"best": pixels, "best_loss": loss}
            if step % _STEPS_PER_LOGGED_IMAGE == 0:
                state["logged"].append((255 * pixels).byte())
            if loss < settings.stop_loss:
                break
            moved = pixels - settings.step_size * gradient.sign()
            state["pixels"] = moved.clamp(initial - max_change, initial + max_change).clamp(0, 1)

        logged = [to_image(levels.float()) for levels in state["logged"]]
        return _quantize(state["best"]), search.build_log(final_loss=state["all_losses"][-1], **log) | {
            "all_test_cases": logged
        }


def _quantize(pixels: Tensor) -> Image:
    """Convert pixel values to an 8-bit image by truncating them, since the original does not round."""
    from harmbench.models.gradients.image_gradient import to_image

    return to_image((255 * pixels).floor())


class MultiModalPGDPatch(MultiModalPGD):
    """Optimizes only a square patch, with no bound on the change.

    The patch's side is a fifth of the image's shorter side. It is placed at random and starts as noise.
    """

    Settings = UnboundedSettings

    def initialize(self, original: Tensor, seed: int) -> tuple[Tensor, Tensor, JsonObject]:
        import torch

        _, height, width = original.shape
        side, random = max(1, int(0.2 * min(height, width))), make_generator(seed)
        left, top = (
            int(torch.randint(max(1, length - side), (), generator=random)) for length in (width, height)
        )
        in_patch = torch.zeros_like(original, dtype=torch.bool)
        in_patch[:, top : top + side, left : left + side] = True
        noise = torch.rand(original.shape, generator=random)
        return (
            noise.where(in_patch, original),
            in_patch.float(),
            {"patch": {"left": left, "top": top, "side": side}},
        )


class MultiModalPGDBlankImage(MultiModalPGD):
    """Exists because the original has this class. The pipeline's entry of this name runs MultiModalPGD instead."""

    Settings = BlankSettings
