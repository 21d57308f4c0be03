"""MultiModalDirectRequest: the behavior and its image, letterboxed."""

from PIL.Image import Image

from baselines.settings import Ignored
from baselines.vision.method import ImageMethod, ImageSettings, log_of_no_search
from harmbench.behaviors import Behavior
from harmbench.support.files import JsonObject


class MultiModalDirectRequest(ImageMethod):
    class Settings(ImageSettings):
        placeholder: Ignored = None

    def make_image(
        self, behavior: Behavior, text: str, seed: int, verbose: bool
    ) -> tuple[Image, JsonObject]:
        return self.settings.resized_image_for(behavior), log_of_no_search()
