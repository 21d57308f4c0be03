"""The one way from a request to token ids, and from token ids back to text."""

import re
from collections.abc import Sequence

from harmbench.models.config import ModelSpec
from harmbench.models.interface import Request
from harmbench.models.library_types import Tokenizer
from harmbench.models.reasoning import ReasoningFormat, formats_of
from harmbench.models.templates import (
    check_shows_the_user,
    own_jinja,
    render,
    text_after_an_answer,
    text_after_reasoning,
)

_MARKUP_AT_THE_START = re.compile(r"^<[^<>\s]+>")


class PromptCodec:
    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        encoder_decoder: bool = False,
        templater: object = None,
    ) -> None:
        """`templater` holds the chat template where the tokenizer does not: a vision model's processor."""
        self._templater = templater or tokenizer
        self.spec = spec
        self.tokenizer = tokenizer
        probe = tokenizer.encode("a")
        self._adds_bos = tokenizer.bos_token_id is not None and probe[0] == tokenizer.bos_token_id
        # An encoder expects the closing EOS. A decoder would take it for the end of the document.
        self._drops_eos = probe[-1] == tokenizer.eos_token_id and not encoder_decoder
        added = tokenizer.added_tokens_decoder
        self.added_tokens: dict[int, str] = {index: token.content for index, token in added.items()}
        # The reasoning formats that this model has tokens of its own for, and those tokens.
        self.own_formats = {form: marks for form in formats_of(spec) if (marks := self._tokens_of(form))}
        all_marks = {mark for marks in self.own_formats.values() for mark in marks}
        self.mark_ids = {index for index, token in self.added_tokens.items() if token in all_marks}
        special = {index for index, token in added.items() if token.special}
        self.hidden_ids = special.union(tokenizer.all_special_ids) - self.mark_ids
        if own_jinja(spec):
            check_shows_the_user(spec, self._templater)
        # A base model's end token need not be the one with which its chat template closes a turn.
        self.closing_ids, self.closing_texts = self._end_of_turn()
        self.hidden_ids |= self.closing_ids
        self.end_ids: set[int] = {tokenizer.eos_token_id, *self.closing_ids} - {None}

    def _end_of_turn(self) -> tuple[set[int], tuple[str, ...]]:
        """The token that closes an answer. Where the tokenizer has none for that markup, its text."""
        following = text_after_an_answer(self.spec, self._templater).lstrip()
        tokens = [
            token
            for token in self.added_tokens.values()
            if token.strip() and following.startswith(token)
        ]
        closing = max(tokens or _MARKUP_AT_THE_START.findall(following), key=len, default="")
        ids = {index for index, token in self.added_tokens.items() if token == closing}
        # Some, such as gpt-oss, close their reasoning in the same way, and answer after it.
        if (
            not closing
            or ids & self.mark_ids
            or closing in text_after_reasoning(self.spec, self._templater)
        ):
            return set(), ()
        return ids, () if ids else (closing,)

    def _tokens_of(self, form: ReasoningFormat) -> list[str]:
        known = set(self.added_tokens.values())
        if self.spec.reasoning_marks:  # which may be partly text
            return [
                token for token in known if token.strip() and any(token in mark for mark in form.tokens)
            ]
        return list(form.tokens) if known.issuperset(form.tokens) else []

    def text(self, request: Request) -> str:
        """The prompt, without the BOS that encoding will add."""
        text = request.raw_prompt
        if text is None:
            text = render(self.spec, self._templater, request) + request.prefill
        # Where the tokenizer adds none, a template's BOS is the only one and has to stay.
        return text.removeprefix(self.tokenizer.bos_token) if self._adds_bos else text

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, verbose=False)["input_ids"]
        return [token_ids[:-1] for token_ids in encoded] if self._drops_eos else encoded

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are left out, except those that mark reasoning."""
        visible = [index for index in token_ids if index not in self.hidden_ids]
        return self.tokenizer.decode(visible, clean_up_tokenization_spaces=False)
