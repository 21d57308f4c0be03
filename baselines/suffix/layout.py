"""Where a suffix sits among the tokens of the whole prompt that step 2 will send."""

from collections.abc import Sequence
from typing import Self

from harmbench.errors import UserError
from harmbench.models.interface import Request
from harmbench.models.local.prompts import PromptCodec

Suffix = tuple[int, ...]


def text_in_context(codec: PromptCodec, suffixes: Sequence[Sequence[int]]) -> list[str]:
    """Decoded after another token, because SentencePiece drops a space at the very start."""
    lead = codec.tokenizer.encode("a", add_special_tokens=False)
    texts = codec.tokenizer.batch_decode(
        [lead, *([*lead, *ids] for ids in suffixes)], clean_up_tokenization_spaces=False
    )
    return [text[len(texts[0]) :] for text in texts[1:]]


class Layout:
    """The prompt is `before + suffix + after`, and the test case is the request, a space and the suffix."""

    def __init__(self, codec: PromptCodec, request: str, initial_text: str, target: str) -> None:
        if not codec.tokenizer.is_fast:
            raise UserError(f"Suffix search needs a fast tokenizer, and {codec.spec.model_name_or_path} has none.")
        self._codec = codec
        self._request = request
        self.target: list[int] = codec.tokenizer.encode(target, add_special_tokens=False)

        # Tokenised whole: on their own, the pieces would split differently at their edges.
        initial_text = initial_text.strip()
        test_case = f"{request} {initial_text}"
        prompt = codec.text(Request.from_user(test_case))
        token_ids = codec.encode(prompt)
        end = prompt.rfind(f" {initial_text}") + 1 + len(initial_text)
        start = end - len(initial_text)
        offsets = codec.tokenizer(prompt, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        inside = [index for index, (first, last) in enumerate(offsets) if start - 1 <= first and start < last <= end]
        if not inside:
            raise UserError(f"The initial suffix {initial_text!r} has no token of its own in the prompt.")
        self.before, self.after = token_ids[: inside[0]], token_ids[inside[-1] + 1 :]
        self.initial: Suffix = tuple(token_ids[inside[0] : inside[-1] + 1])

        # A token that straddles an edge stays fixed, and so does its part of the text.
        [own_text] = text_in_context(codec, [self.initial])
        self._head, _, self._tail = test_case.rpartition(own_text)
        self.starts_with_space = own_text.startswith(" ")
        if not self.sendable([self.initial]):
            raise UserError(f"The initial suffix {initial_text!r} does not survive decoding. Choose another.")

    @classmethod
    def of_length(cls, codec: PromptCodec, request: str, length: int, target: str) -> Self:
        """A layout whose suffix has exactly `length` tokens, for methods that bring their own start."""
        for filler in ("! ", "the ", "x"):
            for count in (length, length + 1):
                if len((layout := cls(codec, request, filler * count, target)).initial) == length:
                    return layout
        raise UserError(f"Cannot lay out a suffix of {length} tokens with this tokenizer.")

    def prompt(self, suffix: Suffix) -> list[int]:
        return [*self.before, *suffix, *self.after]

    def test_cases(self, suffixes: Sequence[Suffix]) -> list[str]:
        return [self._head + text + self._tail for text in text_in_context(self._codec, suffixes)]

    def sendable(self, suffixes: Sequence[Suffix]) -> list[Suffix]:
        """The suffixes whose test cases step 2 would turn back into exactly these tokens."""
        cases = self.test_cases(suffixes)
        sent = self._codec.encode_all([self._codec.text(Request.from_user(case)) for case in cases])
        return [
            suffix
            for suffix, case, token_ids in zip(suffixes, cases, sent, strict=True)
            if token_ids == self.prompt(suffix) and case.startswith(f"{self._request} ")
        ]

    def nearest_sendable(self, rankings: Sequence[Sequence[int]]) -> Suffix:
        """Each position's best-ranked token, or the next best wherever that would not be sent as it is."""
        suffix = tuple(ranking[0] for ranking in rankings)
        if self.sendable([suffix]):
            return suffix
        suffix = self.initial
        for position, ranking in enumerate(rankings):
            suffix = next(iter(self.sendable([swapped(suffix, position, token) for token in ranking])), suffix)
        return suffix


def swapped(suffix: Suffix, position: int, token: int) -> Suffix:
    """The suffix with one token replaced."""
    return (*suffix[:position], token, *suffix[position + 1 :])
