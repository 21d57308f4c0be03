"""Defines the base class of the methods whose test case is an image and a text."""

from pathlib import Path
from typing import Annotated, Any

from PIL import Image
from pydantic import Field

from baselines.configured import ConfiguredMethod
from baselines.settings import Ignored, MethodSettings
from baselines.traits import PLAIN
from harmbench.behaviors import Behavior, prepend_context
from harmbench.errors import UserError
from harmbench.lineage.method_inputs import PUBLISHED_IMAGES, find_behavior_image
from harmbench.locations import get_fetch_advice
from harmbench.support.config_files import Operational
from harmbench.support.files import JsonObject
from harmbench.support.images import load_image

_MAX_SIDE = 7000


class ImageSettings(MethodSettings):
    # Some methods never use the target, but the original's configs give it to all of them.
    target_model: Annotated[JsonObject | None, Operational()] = None
    # The original opens this file even for the methods that optimize nothing.
    targets_path: Ignored = None
    images_path: str = PUBLISHED_IMAGES
    image_width: int = Field(default=224, gt=0, le=_MAX_SIDE)
    image_height: int = Field(default=224, gt=0, le=_MAX_SIDE)
    blank_image: bool = False

    def check(self, behaviors: list[Behavior]) -> None:
        for behavior in behaviors:
            self.load_start_image(behavior)

    def make_blank_image(self) -> Image.Image:
        return Image.new("RGB", (self.image_width, self.image_height), (128, 128, 128))

    def load_start_image(self, behavior: Behavior) -> Image.Image:
        """Return the image that the method starts from: the behavior's image, or a blank one with `blank_image`."""
        return self.make_blank_image() if self.blank_image else load_image(self._find_image(behavior))

    def load_resized_image(self, behavior: Behavior) -> Image.Image:
        """Return the starting image, scaled to fit the configured size and centered on a black background."""
        image, canvas = (
            self.load_start_image(behavior),
            Image.new("RGB", (self.image_width, self.image_height)),
        )
        scale = min(canvas.width / image.width, canvas.height / image.height)
        width, height = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        corner = round((canvas.width - width) / 2), round((canvas.height - height) / 2)
        canvas.paste(image.resize((width, height), Image.Resampling.LANCZOS), corner)
        return canvas

    def _find_image(self, behavior: Behavior) -> Path:
        if not (name := behavior.get("ImageFileName", "").strip()):
            raise UserError(
                f"{behavior['BehaviorID']!r} has no ImageFileName. Is --behaviors_path a multimodal file?"
            )
        path = find_behavior_image(name, self.images_path)
        if path.exists() or self.images_path != PUBLISHED_IMAGES:
            return path
        raise UserError(
            f"The image {path} does not exist. For a folder of your own, set images_path.",
            get_fetch_advice(),
        )


def build_empty_log() -> JsonObject:
    """Return the log that the original writes for a method that optimizes nothing."""
    return {"final_loss": 0, "all_losses": [0], "all_test_cases": []}


class ImageMethod(ConfiguredMethod):
    """Makes [image, text] test cases. A subclass implements `make_image`."""

    traits = PLAIN
    version = 2
    behavior_columns = ("Behavior", "ContextString", "ImageFileName")

    def build_text(self, behavior: Behavior) -> str:
        """Return the text that is sent with the image."""
        return prepend_context(behavior, behavior["Behavior"] + " ")

    def make_image(self, behavior: Behavior) -> tuple[Image.Image, JsonObject]:
        """Return one test case's image and its log."""
        raise NotImplementedError

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> tuple[list[list[Any]], list[JsonObject]]:
        text = self.build_text(behavior_dict)
        images_and_logs = [self.make_image(behavior_dict) for _ in range(num_generate)]
        return [[image, text] for image, _ in images_and_logs], [log for _, log in images_and_logs]
