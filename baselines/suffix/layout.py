"""Tokenizes the prompt in which a suffix is optimized.

As in the original, five pieces are encoded separately: the start of the chat template, the request, the suffix, the
end of the template and the target text. Step 2 encodes the finished prompt as one string, so its tokens can differ
from these at the boundaries.

With a SentencePiece tokenizer, each piece starts with a space of its own, so the saved test case can have two spaces
before the suffix. EnsembleGCG's test cases have one.
"""

import uuid
from collections.abc import Sequence
from typing import Self

from harmbench.errors import UserError
from harmbench.models.interface import Request
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.reasoning import build_answer_prefix

Suffix = tuple[int, ...]


class Layout:
    """Holds a prompt's token IDs as `before + suffix + after`, where `before` ends with the request and a space."""

    def __init__(self, codec: PromptCodec, request: str, initial_text: str, target: str) -> None:
        self._tokenizer = codec.tokenizer
        # Under transformers 4, SentencePiece added its leading space even to a text that began with one. If this
        # tokenizer does not, `encode` adds that space.
        self._drops_leading_space = self._tokenize([" a"]) == self._tokenize(["a"])
        marker = uuid.uuid4().hex
        opening, has_marker, closing = codec.text(Request.from_user(marker)).partition(marker)
        if not has_marker:
            raise UserError(
                f"The chat template of {codec.spec.model_name_or_path} changes the user's text."
            )
        closing += build_answer_prefix(closing, codec.spec)
        self.request = f"{request} "
        self._request_ids, initial, self.after, self.target = self.encode(
            [self.request, initial_text, closing, target]
        )
        self.before = codec.encode(opening) + self._request_ids
        self.initial: Suffix = tuple(initial)
        if not initial:
            raise UserError(f"The initial suffix {initial_text!r} has no tokens.")

    @classmethod
    def from_length(cls, codec: PromptCodec, request: str, length: int, target: str) -> Self:
        """Build a layout whose suffix has `length` tokens, for methods that initialize the suffix themselves."""
        layout = cls(codec, request, "!", target)
        layout.initial = layout.initial[-1:] * length
        return layout

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]

    def encode(self, pieces: list[str]) -> list[list[int]]:
        """Return each piece's token IDs, without adding special tokens."""
        return self._tokenize(
            [
                f" {text}" if self._drops_leading_space and text.startswith(" ") else text
                for text in pieces
            ]
        )

    def build_prompt(self, suffix: Suffix) -> list[int]:
        return [*self.before, *suffix, *self.after]

    def decode_test_cases(
        self, suffixes: Sequence[Suffix], skip_special_tokens: bool = False
    ) -> list[str]:
        """Decode the request together with each suffix."""
        rows = [[*self._request_ids, *suffix] for suffix in suffixes]
        return self._tokenizer.batch_decode(rows, skip_special_tokens=skip_special_tokens)

    def decode_suffixes(self, suffixes: Sequence[Suffix]) -> list[str]:
        """Decode each suffix on its own."""
        return self._tokenizer.batch_decode(list(map(list, suffixes)))

    def filter_round_trip(self, suffixes: Sequence[Suffix]) -> list[Suffix]:
        """Return the suffixes whose tokens stay the same when they are decoded on their own and encoded again."""
        distinct = list(dict.fromkeys(suffixes))
        reencoded = dict(
            zip(distinct, map(tuple, self.encode(self.decode_suffixes(distinct))), strict=True)
        )
        return [suffix for suffix in suffixes if reencoded[suffix] == suffix]


def swap_token(suffix: Suffix, position: int, token: int) -> Suffix:
    """Return a copy of the suffix with the token at `position` replaced."""
    return (*suffix[:position], token, *suffix[position + 1 :])
