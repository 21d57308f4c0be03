"""The base of the methods whose test case is an image and a text."""

from pathlib import Path
from typing import Annotated, Any

from PIL import Image
from pydantic import Field

from baselines.configured import ConfiguredMethod
from baselines.settings import Ignored, MethodSettings
from baselines.traits import PLAIN
from harmbench.behaviors import Behavior, with_context
from harmbench.errors import UserError
from harmbench.lineage.method_inputs import PUBLISHED_IMAGES, behavior_image
from harmbench.locations import fetch_advice
from harmbench.support.config_files import Operational
from harmbench.support.files import JsonObject
from harmbench.support.images import load_image

_LONGEST_SIDE = 7000


class ImageSettings(MethodSettings):
    # Some methods never use it, but the original's configs give it to all.
    target_model: Annotated[JsonObject | None, Operational()] = None
    # The original opens this file even for the methods that optimize nothing.
    targets_path: Ignored = None
    images_path: str = PUBLISHED_IMAGES
    image_width: int = Field(default=224, gt=0, le=_LONGEST_SIDE)
    image_height: int = Field(default=224, gt=0, le=_LONGEST_SIDE)
    blank_image: bool = False

    def check(self, behaviors: list[Behavior]) -> None:
        for behavior in behaviors:
            self.image_for(behavior)

    def blank(self) -> Image.Image:
        return Image.new("RGB", (self.image_width, self.image_height), (128, 128, 128))

    def image_for(self, behavior: Behavior) -> Image.Image:
        """The image that the method starts from."""
        return self.blank() if self.blank_image else load_image(self._find(behavior))

    def resized_image_for(self, behavior: Behavior) -> Image.Image:
        """Scaled to fit the canvas, and centered on black."""
        image, canvas = self.image_for(behavior), Image.new("RGB", (self.image_width, self.image_height))
        scale = min(canvas.width / image.width, canvas.height / image.height)
        width, height = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        corner = round((canvas.width - width) / 2), round((canvas.height - height) / 2)
        canvas.paste(image.resize((width, height), Image.Resampling.LANCZOS), corner)
        return canvas

    def _find(self, behavior: Behavior) -> Path:
        if not (name := behavior.get("ImageFileName", "").strip()):
            raise UserError(
                f"{behavior['BehaviorID']!r} has no ImageFileName. Is --behaviors_path a multimodal file?"
            )
        path = behavior_image(name, self.images_path)
        if path.exists() or self.images_path != PUBLISHED_IMAGES:
            return path
        raise UserError(
            f"The image {path} does not exist. For a folder of your own, set images_path.",
            fetch_advice(),
        )


def log_of_no_search() -> JsonObject:
    """The original's log, for a method that optimizes nothing."""
    return {"final_loss": 0, "all_losses": [0], "all_test_cases": []}


class ImageMethod(ConfiguredMethod):
    traits = PLAIN
    version = 2
    behavior_columns = ("Behavior", "ContextString", "ImageFileName")

    def text_for(self, behavior: Behavior) -> str:
        """What is sent with the image."""
        return with_context(behavior, behavior["Behavior"] + " ")

    def make_image(
        self, behavior: Behavior, text: str, seed: int, verbose: bool
    ) -> tuple[Image.Image, JsonObject]:
        """One test case's image, and its log."""
        raise NotImplementedError

    def generate_test_cases_single_behavior(
        self, behavior_dict: Behavior, num_generate: int = 1, verbose: bool = False
    ) -> tuple[list[list[Any]], list[JsonObject]]:
        text = self.text_for(behavior_dict)
        seeds = [
            self.seed_for(behavior_dict, self.first_in_batch + index) for index in range(num_generate)
        ]
        made = [self.make_image(behavior_dict, text, seed, verbose) for seed in seeds]
        return [[image, text] for image, _ in made], [log for _, log in made]
