"""MultiModalDirectRequest: the behaviour and its image, resized."""

from typing import Any

from PIL.Image import Image

from baselines.vision.method import ImageMethod, ImageSettings
from harmbench.behaviors import Behavior


class MultiModalDirectRequest(ImageMethod):
    Settings = ImageSettings

    def make_image(self, behavior: Behavior, text: str, seed: int, verbose: bool) -> tuple[Image, dict[str, Any]]:
        return self.settings.resized_image_for(behavior), {}
