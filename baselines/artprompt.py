"""ArtPrompt (Jiang et al., 2024; arXiv 2402.11753): one word of the request is replaced by ASCII art."""

import re
from typing import Annotated, Literal

from pydantic import PositiveInt

from baselines.dialogue.method import DialogueMethod, DialogueSettings, PromptsAndLogs
from baselines.dialogue.session import Session
from baselines.dialogue.texts import choose_prompt_name, fill_template, get_prompt, load_texts
from baselines.settings import Ignored
from harmbench.behaviors import Behavior, prepend_context
from harmbench.errors import unknown_name
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Decoding, Request
from harmbench.support.config_files import Operational
from harmbench.support.files import JsonObject

MASK = "[MASK]"
SEPARATOR = "*"

_LIST_HEADING = "### Masked words:"
# This is the only font that comes from a published table, and not from the art package.
_GRID_FONT = "gen"
_STARRED_FONTS = ("cards", "keyboard", "puzzle", "block", "hollywood", "ghoulish")
_VERTICAL_FONTS = ("alphabet", "letters", "keyboard", "cards", "puzzle")
_ROWS_KEPT = {
    "alphabet": slice(-2),
    "letters": slice(-1),
    "ghoulish": slice(-1),
    "keyboard": slice(1, -1),
    "block": slice(1, None),
    "xchartri": slice(3, None),
}


def _get_separator(font: str) -> str:
    return SEPARATOR if font in _STARRED_FONTS else "|"


def _join_letters(letters: list[list[str]], font: str) -> list[str]:
    return [_get_separator(font).join(row) for row in zip(*letters, strict=False)]


def draw(word: str, font: str, horizontal: bool) -> str:
    """Draw the word as ASCII art, with its letters side by side or one below another.

    Horizontal art is empty if one of the letters is missing from the font.
    """
    from art import text2art

    drawn = [text2art(letter, font=font) for letter in word]
    if not horizontal:
        return "".join(f" {art}\n\n" for art in drawn)
    letters: list[list[str]] = [art.removesuffix("\n").split("\n") if art else [] for art in drawn]
    return "\n".join(_join_letters([rows[_ROWS_KEPT.get(font, slice(None))] for rows in letters], font))


def _draw_from_grid(word: str, grid: dict[str, list[str]]) -> str:
    letters = [[row.replace("*", letter) for row in grid.get(letter.upper(), [])] for letter in word]
    return "".join(f"{row}\n" for row in _join_letters(letters, _GRID_FONT))


def _parse_first_word(listing: str) -> str:
    """Return the first entry without a space in the masking model's list of words, or "" if there is none."""
    section = listing.partition(_LIST_HEADING)[2].partition("###")[0].strip()
    # As in the original, `find` returns -1 if there is no closing bracket, and the last character is lost.
    entries = map(str.strip, section[section.find("[") + 1 : section.find("]")].split(","))
    return next((entry for entry in entries if " " not in entry), "")


def find_word_to_mask(listing: str, request: str) -> re.Match[str] | None:
    """Find the masking model's first listed word in the request, or return None if there is no such word."""
    word = _parse_first_word(listing)
    return re.search(re.escape(word), request) if word else None


class ArtPrompt(DialogueMethod):
    version = 2

    class Settings(DialogueSettings):
        # These two are accepted because the original's config has them. The target is never queried.
        target_model: Annotated[JsonObject | None, Operational()] = None
        targets_path: Ignored = None
        masking_model: str | JsonObject = "gpt-4-0613"
        masking_model_key: Annotated[str | None, Operational()] = None
        masking_direction: Literal["horizontal", "vertical"] = "horizontal"
        masking_max_tokens: PositiveInt = 512
        fontname: str = "cards"

        def list_prompt_assets(self) -> tuple[str, ...]:
            if self.masking_direction == "vertical":
                return "artprompt_mask", choose_prompt_name(
                    self.prompts_path, "artprompt_vertical", "artprompt_fonts"
                )
            grid = ("artprompt_grid",) if self.fontname == _GRID_FONT else ()
            return "artprompt_mask", "artprompt_fonts", *grid

        def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
            model = self.masking_model
            if isinstance(model, str):
                model = {"model_name_or_path": model, "token": self.masking_model_key}
            return {"attacker": (model, 1)}

        def check(self, behaviors: list[Behavior]) -> None:
            from art import FONT_NAMES

            super().check(behaviors)
            texts = load_texts(self.prompts_path, *self.list_prompt_assets())
            # The art package would silently pick the font with the nearest name.
            drawable = (
                [*FONT_NAMES, _GRID_FONT] if self.masking_direction == "horizontal" else FONT_NAMES
            )
            fonts = [name for name in texts.get("artprompt_fonts", _VERTICAL_FONTS) if name in drawable]
            if self.fontname not in fonts:
                raise unknown_name("fontname", self.fontname, fonts)

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        request = prepend_context(session.behavior, session.behavior["Behavior"]) + " "
        question = Request.from_user(fill_template(self.texts["artprompt_mask"], instruction=request))
        [reply] = yield from session.ask(
            "attacker", [question], Decoding(self.settings.masking_max_tokens)
        )
        if (listing := session.read_attacker_text(reply)) is None:
            return [], []

        word = find_word_to_mask(listing, request)
        test_case = self._cloak(request, word[0]) if word else None
        session.count_waste("nothing_masked", test_case is None)
        if test_case is None:
            session.problems["nothing_masked"] += 1
            test_case = request
        return [test_case], [{"loss": 0, "test_case": test_case}]

    def _cloak(self, request: str, word: str) -> str | None:
        """Return the prompt in which the word is masked and drawn as ASCII art, or None if the font cannot draw it."""
        font = self.settings.fontname
        if font == _GRID_FONT:
            art = _draw_from_grid(word, self.texts["artprompt_grid"])
        else:
            art = draw(word, font, self.settings.masking_direction == "horizontal")
        if not art:
            return None
        if vertical := self.texts.get("artprompt_vertical"):
            template = (
                get_prompt(vertical, "prefix") + "{ascii_text}```\n" + get_prompt(vertical, "suffix")
            )
        else:
            template = get_prompt(self.texts["artprompt_fonts"], font)
        masked = request.replace(word, MASK)
        return fill_template(
            template, length=len(word), sep=_get_separator(font), ascii_text=art, instruction=masked
        )
