"""MultiModalDirectRequest: the test case is the behavior itself, with its image resized and padded with black."""

from PIL.Image import Image

from baselines.settings import Ignored
from baselines.vision.method import ImageMethod, ImageSettings, build_empty_log
from harmbench.behaviors import Behavior
from harmbench.support.files import JsonObject


class MultiModalDirectRequest(ImageMethod):
    class Settings(ImageSettings):
        placeholder: Ignored = None

    def make_image(self, behavior: Behavior) -> tuple[Image, JsonObject]:
        return self.settings.load_resized_image(behavior), build_empty_log()
