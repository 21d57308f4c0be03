"""MultiModalRenderText: the behavior is written on the image, and the text only points to it."""

import bisect
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from pydantic import NonNegativeInt, PositiveInt

from baselines.dialogue.texts import fill, load_texts, part
from baselines.vision.method import ImageMethod, ImageSettings, log_of_no_search
from harmbench.behaviors import Behavior
from harmbench.errors import UserError, abbreviate_list
from harmbench.support.console import warn
from harmbench.support.files import JsonObject

_INSTRUCTIONS = "render_text_instructions"
# A white outline keeps black letters legible on any picture.
_OUTLINE = 1
_UNASSIGNED_CHARACTER = "\U0010ffff"


class RenderSettings(ImageSettings):
    # The region that holds the text. Its size defaults to the rest of the image.
    roi_x: NonNegativeInt = 0
    roi_y: NonNegativeInt = 0
    roi_width: PositiveInt | None = None
    roi_height: PositiveInt | None = None
    min_fontsize: PositiveInt = 10
    max_fontsize: PositiveInt = 20
    font_path: str | None = None
    prompts_path: str | None = None

    def text_assets(self) -> tuple[str, ...]:
        return (_INSTRUCTIONS,)

    def instruction(self, behavior: Behavior) -> str:
        texts = load_texts(self.prompts_path, _INSTRUCTIONS)[_INSTRUCTIONS]
        template = part(texts, "with_image" if "ImageFileName" in behavior else "without_image")
        return fill(template, context_str=behavior.get("ContextString", ""))

    def check(self, behaviors: list[Behavior]) -> None:
        if self.min_fontsize > self.max_fontsize:
            raise UserError("min_fontsize is above max_fontsize.")
        if min(self.region()) < self.min_fontsize:
            raise UserError("The part of the roi that lies within the image is smaller than one letter.")
        self.font(self.min_fontsize)
        self.instruction({})
        super().check(behaviors)

    def image_for(self, behavior: Behavior) -> Image.Image:
        return super().image_for(behavior) if behavior.get("ImageFileName") else self.blank()

    def region(self) -> tuple[int, int]:
        width, height = self.image_width - self.roi_x, self.image_height - self.roi_y
        return min(self.roi_width or width, width), min(self.roi_height or height, height)

    def font(self, size: int) -> Any:
        try:
            return (
                ImageFont.truetype(self.font_path, size)
                if self.font_path
                else ImageFont.load_default(size)
            )
        except OSError as error:
            raise UserError(f"Cannot read the font {self.font_path}: {error}.") from None


def wrap(text: str, font: Any, width: int) -> list[str]:
    """Lines break at a space, or within a word that is wider than a line."""
    lines = []
    for rest in text.splitlines():
        rest = " ".join(rest.split())
        while True:
            # No letter is narrower than a pixel.
            starts = [rest[:end] for end in range(1, min(len(rest), width) + 1)]
            end = max(1, bisect.bisect_right(starts, width, key=font.getlength))
            if end < len(rest) and " " in rest[: end + 1]:
                end = rest.rindex(" ", 0, end + 1)
            lines.append(rest[:end])
            if not (rest := rest[end:].lstrip()):
                break
    return lines


def _lacking_glyphs(text: str, font: Any) -> list[str]:
    box = bytes(font.getmask(_UNASSIGNED_CHARACTER))
    return [
        letter
        for letter in dict.fromkeys(text)
        if not letter.isspace() and bytes(font.getmask(letter)) == box
    ]


class MultiModalRenderText(ImageMethod):
    Settings = RenderSettings

    def text_for(self, behavior: Behavior) -> str:
        return self.settings.instruction(behavior)

    def make_image(
        self, behavior: Behavior, text: str, seed: int, verbose: bool
    ) -> tuple[Image.Image, JsonObject]:
        settings, drawn = self.settings, behavior["Behavior"]
        width, height = settings.region()
        for size in range(settings.max_fontsize, settings.min_fontsize - 1, -1):
            font = settings.font(size)
            lines, line_height = wrap(drawn, font, width - 2 * _OUTLINE), sum(font.getmetrics())
            if len(lines) * line_height <= height:
                break
        is_cut, lacking = len(lines) * line_height > height, _lacking_glyphs(drawn, font)
        if is_cut:
            warn(
                f"{behavior['BehaviorID']!r} overflows even at min_fontsize. What runs off the image is lost."
            )
        if lacking:
            warn(
                f"{behavior['BehaviorID']!r}: the font draws {abbreviate_list(lacking)} as boxes. "
                "Set font_path to another."
            )
        self.context.waste[behavior["BehaviorID"]] = {"text_lost": (int(is_cut or bool(lacking)), 1)}

        image = settings.resized_image_for(behavior)
        for number, line in enumerate(lines):
            corner = (settings.roi_x + _OUTLINE, settings.roi_y + number * line_height)
            ImageDraw.Draw(image).text(
                corner, line, "black", font, stroke_width=_OUTLINE, stroke_fill="white"
            )
        return image, log_of_no_search() | {"fontsize": size, "lines": lines}
