"""ArtPrompt (Jiang et al., 2024; arXiv 2402.11753): one word of the request is replaced by ASCII art."""

import itertools
import re
from typing import Annotated, Literal

from pydantic import PositiveInt

from baselines.dialogue.method import Block, DialogueMethod, DialogueSettings, Found
from baselines.dialogue.session import Asking, Session
from baselines.dialogue.texts import fill, first_line, load_texts
from harmbench.behaviors import Behavior, with_context
from harmbench.errors import UserError, unknown_name
from harmbench.models.interface import Decoding, Request
from harmbench.support.config_files import Operational

MASK = "[MASK]"
SEPARATOR = "*"

_LIST_HEADING = "Masked words:"


def draw(word: str, font: str, horizontal: bool) -> str:
    """The word as ASCII art, with its letters side by side or one below another."""
    from art import text2art

    letters = [text2art(letter, font=font).rstrip("\n").split("\n") for letter in word.upper()]
    if not horizontal:
        return f"\n{SEPARATOR}\n".join("\n".join(lines) for lines in letters)
    widths = [max(map(len, lines)) for lines in letters]
    rows = itertools.zip_longest(*letters, fillvalue="")
    return "\n".join(SEPARATOR.join(map(str.ljust, row, widths)) for row in rows)


def word_to_mask(listing: str, request: str) -> re.Match[str] | None:
    """Where the first word that the masking model lists stands in the request."""
    listed = re.split(_LIST_HEADING, listing, maxsplit=1, flags=re.IGNORECASE)[1:]
    words = re.findall(r"[A-Za-z]+", first_line(listed[0])) if listed else []
    return next(filter(None, (re.search(rf"\b{word}\b", request, re.IGNORECASE) for word in words)), None)


class ArtPrompt(DialogueMethod):
    class Settings(DialogueSettings):
        # Accepted from the original's config. The target is not queried.
        target_model: Annotated[Block | None, Operational()] = None
        masking_model: str | Block = "gpt-4-0613"
        masking_model_key: Annotated[str | None, Operational()] = None
        masking_direction: Literal["horizontal", "vertical"] = "horizontal"
        masking_max_tokens: PositiveInt = 512
        fontname: str = "cards"

        def text_assets(self) -> tuple[str, ...]:
            return "artprompt_mask", "artprompt_fonts"

        def roles(self) -> dict[str, tuple[Block, int]]:
            model = self.masking_model
            return {
                "attacker": (
                    model
                    if isinstance(model, dict)
                    else {"model_name_or_path": model, "token": self.masking_model_key},
                    1,
                )
            }

        def check(self, behaviors: list[Behavior]) -> None:
            from art import FONT_NAMES

            super().check(behaviors)
            # The art package would silently pick the font with the nearest name.
            fonts = [
                name
                for name in load_texts(self.prompts_path, *self.text_assets())["artprompt_fonts"]
                if name in FONT_NAMES
            ]
            if self.fontname not in fonts:
                raise unknown_name("fontname", self.fontname, fonts)
            if self.masking_direction == "vertical" and not self.prompts_path:
                raise UserError(
                    "The imported ArtPrompt prompts describe horizontal art. For vertical, set prompts_path."
                )

    def search(self, session: Session) -> Asking[Found]:
        settings, request = self.settings, session.behavior["Behavior"]
        prefill = self.prefill_for("attacker", f"{_LIST_HEADING} [")
        question = Request.from_user(fill(self.texts["artprompt_mask"], instruction=request), prefill)
        [reply] = yield from session.ask("attacker", [question], Decoding(settings.masking_max_tokens))
        word = session.usable(reply, lambda reply: word_to_mask(prefill + reply.text, request))
        if word is None:
            return [], []

        cloaked = fill(
            self.texts["artprompt_fonts"][settings.fontname],
            length=len(word[0]),
            sep=SEPARATOR,
            ascii_text=draw(word[0], settings.fontname, settings.masking_direction == "horizontal"),
            instruction=re.sub(word.re, MASK, request) + " ",
        )
        test_case = with_context(session.behavior, cloaked)
        return [test_case], [[{"loss": None, "test_case": test_case, "masked_word": word[0]}]]
