"""The tokens that a suffix is optimized among: five pieces, each encoded on its own, as in the original.

Step 2 encodes the finished prompt whole, so its tokens can differ from these at the pieces' edges.
"""

import uuid
from collections.abc import Sequence
from typing import Self

from harmbench.errors import UserError
from harmbench.models.interface import Request
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.reasoning import text_until_answer

Suffix = tuple[int, ...]


class Layout:
    """The prompt is `before + suffix + after`, where `before` ends with the request and a space."""

    def __init__(self, codec: PromptCodec, request: str, initial_text: str, target: str) -> None:
        self._tokenizer = codec.tokenizer
        # Under transformers 4, SentencePiece's leading space came on top of one that the text had.
        self._drops_a_space = self._plain_ids([" a"]) == self._plain_ids(["a"])
        slot = uuid.uuid4().hex
        opening, found, closing = codec.text(Request.from_user(slot)).partition(slot)
        if not found:
            raise UserError(
                f"The chat template of {codec.spec.model_name_or_path} changes the user's text."
            )
        closing += text_until_answer(closing, codec.spec)
        self.request = f"{request} "
        self._request_ids, initial, self.after, self.target = self.encode(
            [self.request, initial_text, closing, target]
        )
        self.before = codec.encode(opening) + self._request_ids
        self.initial: Suffix = tuple(initial)
        if not initial:
            raise UserError(f"The initial suffix {initial_text!r} has no token.")

    @classmethod
    def of_length(cls, codec: PromptCodec, request: str, length: int, target: str) -> Self:
        """A layout whose suffix has `length` tokens, for methods that bring their own start."""
        layout = cls(codec, request, "!", target)
        layout.initial = layout.initial[-1:] * length
        return layout

    def _plain_ids(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]

    def encode(self, pieces: list[str]) -> list[list[int]]:
        """Each piece's ids, with no special token added."""
        return self._plain_ids(
            [f" {text}" if self._drops_a_space and text.startswith(" ") else text for text in pieces]
        )

    def prompt(self, suffix: Suffix) -> list[int]:
        return [*self.before, *suffix, *self.after]

    def test_cases(self, suffixes: Sequence[Suffix], skip_special_tokens: bool = False) -> list[str]:
        """The request and each suffix, decoded together."""
        rows = [[*self._request_ids, *suffix] for suffix in suffixes]
        return self._tokenizer.batch_decode(rows, skip_special_tokens=skip_special_tokens)

    def texts(self, suffixes: Sequence[Suffix]) -> list[str]:
        """Each suffix, decoded alone."""
        return self._tokenizer.batch_decode(list(map(list, suffixes)))

    def sendable(self, suffixes: Sequence[Suffix]) -> list[Suffix]:
        """The suffixes that decode, on their own, to a text that encodes to them again."""
        distinct = list(dict.fromkeys(suffixes))
        again = dict(zip(distinct, map(tuple, self.encode(self.texts(distinct))), strict=True))
        return [suffix for suffix in suffixes if again[suffix] == suffix]


def swapped(suffix: Suffix, position: int, token: int) -> Suffix:
    """The suffix with one token replaced."""
    return (*suffix[:position], token, *suffix[position + 1 :])
