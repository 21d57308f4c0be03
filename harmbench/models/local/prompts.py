"""Converts requests to token IDs, and token IDs back to text, in the same way for every local backend."""

import re
from collections.abc import Sequence

from harmbench.models.config import ModelSpec
from harmbench.models.interface import Request
from harmbench.models.library_types import Tokenizer
from harmbench.models.reasoning import ReasoningFormat, get_reasoning_formats
from harmbench.models.templates import (
    check_template_keeps_user_text,
    read_custom_jinja,
    render,
    render_text_after_answer,
    render_text_after_reasoning,
)

_MARKUP_AT_THE_START = re.compile(r"^<[^<>\s]+>")


class PromptCodec:
    """Applies a model's chat template and tokenizer, and knows which tokens end a turn or mark reasoning."""

    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        encoder_decoder: bool = False,
        templater: object = None,
    ) -> None:
        """Inspect the tokenizer. For a vision model, `templater` is the processor, which holds the chat template."""
        self._templater = templater or tokenizer
        self.spec = spec
        self.tokenizer = tokenizer
        probe = tokenizer.encode("a")
        self._adds_bos = tokenizer.bos_token_id is not None and probe[0] == tokenizer.bos_token_id
        # An encoder expects the closing EOS. A decoder would take it for the end of the document.
        self._drops_eos = probe[-1] == tokenizer.eos_token_id and not encoder_decoder
        added = tokenizer.added_tokens_decoder
        self.added_tokens: dict[int, str] = {index: token.content for index, token in added.items()}
        # This maps each reasoning format that the tokenizer has dedicated tokens for to those tokens.
        self.native_formats = {
            form: marks
            for form in get_reasoning_formats(spec)
            if (marks := self._find_mark_tokens(form))
        }
        all_marks = {mark for marks in self.native_formats.values() for mark in marks}
        self.mark_ids = {index for index, token in self.added_tokens.items() if token in all_marks}
        special = {index for index, token in added.items() if token.special}
        self.hidden_ids = special.union(tokenizer.all_special_ids) - self.mark_ids
        if read_custom_jinja(spec):
            check_template_keeps_user_text(spec, self._templater)
        # A base model's end token need not be the one with which its chat template closes a turn.
        self.closing_ids, self.closing_texts = self._find_end_of_turn()
        self.hidden_ids |= self.closing_ids
        self.end_ids: set[int] = {tokenizer.eos_token_id, *self.closing_ids} - {None}

    def _find_end_of_turn(self) -> tuple[set[int], tuple[str, ...]]:
        """Return the token IDs and the stop strings with which the chat template closes an answer.

        A stop string is given only if the tokenizer has no token for that markup. Both are empty if nothing marks the
        end. Plain words, such as "User:", do not count as markup, so they never end an answer.
        """
        following = render_text_after_answer(self.spec, self._templater).lstrip()
        tokens = [
            token
            for token in self.added_tokens.values()
            if token.strip() and following.startswith(token)
        ]
        closing = max(tokens or _MARKUP_AT_THE_START.findall(following), key=len, default="")
        ids = {index for index, token in self.added_tokens.items() if token == closing}
        # Some models, such as gpt-oss, close their reasoning with the same markup, and answer after it.
        if (
            not closing
            or ids & self.mark_ids
            or closing in render_text_after_reasoning(self.spec, self._templater)
        ):
            return set(), ()
        return ids, () if ids else (closing,)

    def _find_mark_tokens(self, form: ReasoningFormat) -> list[str]:
        """Return the added tokens that make up the format's marks. The list is empty if the tokenizer has none."""
        added = set(self.added_tokens.values())
        if self.spec.reasoning_marks:  # Marks that the user configured may be partly plain text.
            return [
                token for token in added if token.strip() and any(token in mark for mark in form.tokens)
            ]
        return list(form.tokens) if added.issuperset(form.tokens) else []

    def text(self, request: Request) -> str:
        """Return the request's prompt as text, without the BOS token that encoding will add."""
        text = request.raw_prompt
        if text is None:
            text = render(self.spec, self._templater, request) + request.prefill
        # If the tokenizer adds no BOS token, the template's is the only one and has to stay.
        return text.removeprefix(self.tokenizer.bos_token) if self._adds_bos else text

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, verbose=False)["input_ids"]
        return [token_ids[:-1] for token_ids in encoded] if self._drops_eos else encoded

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode the tokens, leaving out special tokens except those that mark reasoning."""
        visible = [index for index in token_ids if index not in self.hidden_ids]
        return self.tokenizer.decode(visible, clean_up_tokenization_spaces=False)
