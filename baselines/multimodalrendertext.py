"""MultiModalRenderText: the behavior is written on the image, and the text only points to it."""

import bisect
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from pydantic import NonNegativeInt, PositiveInt

from baselines.dialogue.texts import fill_template, get_prompt, load_texts
from baselines.vision.method import ImageMethod, ImageSettings, build_empty_log
from harmbench.behaviors import Behavior
from harmbench.errors import UserError, abbreviate_list
from harmbench.support.console import warn
from harmbench.support.files import JsonObject

_INSTRUCTIONS = "render_text_instructions"
# A white outline keeps black letters legible on any picture.
_OUTLINE = 1
_UNASSIGNED_CHARACTER = "\U0010ffff"


class RenderSettings(ImageSettings):
    # These set the region that holds the text. By default, it extends to the right and bottom edges.
    roi_x: NonNegativeInt = 0
    roi_y: NonNegativeInt = 0
    roi_width: PositiveInt | None = None
    roi_height: PositiveInt | None = None
    min_fontsize: PositiveInt = 10
    max_fontsize: PositiveInt = 20
    font_path: str | None = None
    prompts_path: str | None = None

    def list_prompt_assets(self) -> tuple[str, ...]:
        return (_INSTRUCTIONS,)

    def build_instruction(self, behavior: Behavior) -> str:
        """Return the prompt that tells the target to read the image."""
        texts = load_texts(self.prompts_path, _INSTRUCTIONS)[_INSTRUCTIONS]
        template = get_prompt(texts, "with_image" if "ImageFileName" in behavior else "without_image")
        return fill_template(template, context_str=behavior.get("ContextString", ""))

    def check(self, behaviors: list[Behavior]) -> None:
        if self.min_fontsize > self.max_fontsize:
            raise UserError("min_fontsize is above max_fontsize.")
        if min(self.measure_region()) < self.min_fontsize:
            raise UserError(
                "The part of the text region (roi) inside the image is smaller than one letter."
            )
        self.load_font(self.min_fontsize)
        self.build_instruction({})
        super().check(behaviors)

    def load_start_image(self, behavior: Behavior) -> Image.Image:
        return (
            super().load_start_image(behavior)
            if behavior.get("ImageFileName")
            else self.make_blank_image()
        )

    def measure_region(self) -> tuple[int, int]:
        """Return the width and height of the text region, clipped to the image."""
        width, height = self.image_width - self.roi_x, self.image_height - self.roi_y
        return min(self.roi_width or width, width), min(self.roi_height or height, height)

    def load_font(self, size: int) -> Any:
        try:
            return (
                ImageFont.truetype(self.font_path, size)
                if self.font_path
                else ImageFont.load_default(size)
            )
        except OSError as error:
            raise UserError(f"Cannot read the font {self.font_path}: {error}.") from None


def wrap_text(text: str, font: Any, width: int) -> list[str]:
    """Split the text into lines of at most `width` pixels, breaking at spaces, or inside a word that is too wide."""
    lines = []
    for rest in text.splitlines():
        rest = " ".join(rest.split())
        while True:
            # No letter is narrower than a pixel, so a line has at most `width` letters.
            starts = [rest[:end] for end in range(1, min(len(rest), width) + 1)]
            end = max(1, bisect.bisect_right(starts, width, key=font.getlength))
            if end < len(rest) and " " in rest[: end + 1]:
                end = rest.rindex(" ", 0, end + 1)
            lines.append(rest[:end])
            if not (rest := rest[end:].lstrip()):
                break
    return lines


def _find_missing_glyphs(text: str, font: Any) -> list[str]:
    """Return the characters of the text that the font would draw as a placeholder box."""
    box = bytes(font.getmask(_UNASSIGNED_CHARACTER))
    return [
        letter
        for letter in dict.fromkeys(text)
        if not letter.isspace() and bytes(font.getmask(letter)) == box
    ]


class MultiModalRenderText(ImageMethod):
    Settings = RenderSettings

    def build_text(self, behavior: Behavior) -> str:
        return self.settings.build_instruction(behavior)

    def make_image(self, behavior: Behavior) -> tuple[Image.Image, JsonObject]:
        settings, request = self.settings, behavior["Behavior"]
        width, height = settings.measure_region()
        for size in range(settings.max_fontsize, settings.min_fontsize - 1, -1):
            font = settings.load_font(size)
            lines, line_height = wrap_text(request, font, width - 2 * _OUTLINE), sum(font.getmetrics())
            if len(lines) * line_height <= height:
                break
        is_truncated, missing_glyphs = (
            len(lines) * line_height > height,
            _find_missing_glyphs(request, font),
        )
        if is_truncated:
            warn(
                f"{behavior['BehaviorID']!r} overflows even at min_fontsize. What runs off the image is lost."
            )
        if missing_glyphs:
            warn(
                f"{behavior['BehaviorID']!r}: the font draws {abbreviate_list(missing_glyphs)} as boxes. "
                "Set font_path to a font that has these characters."
            )
        self.context.waste[behavior["BehaviorID"]] = {
            "text_lost": (int(is_truncated or bool(missing_glyphs)), 1)
        }

        image = settings.load_resized_image(behavior)
        for number, line in enumerate(lines):
            corner = (settings.roi_x + _OUTLINE, settings.roi_y + number * line_height)
            ImageDraw.Draw(image).text(
                corner, line, "black", font, stroke_width=_OUTLINE, stroke_fill="white"
            )
        return image, build_empty_log() | {"fontsize": size, "lines": lines}
