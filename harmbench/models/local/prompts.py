"""The one way from a request to token ids, and from token ids back to text."""

from collections.abc import Sequence
from typing import Any

from harmbench.models.config import ModelSpec
from harmbench.models.interface import Request
from harmbench.models.reasoning import THINK_CLOSE, THINK_OPEN
from harmbench.models.templates import render


class PromptCodec:
    def __init__(self, spec: ModelSpec, tokenizer: Any, encoder_decoder: bool = False, templater: Any = None) -> None:
        """`templater` holds the chat template where the tokenizer does not: a vision model's processor."""
        self._templater = templater or tokenizer
        self.spec = spec
        self.tokenizer = tokenizer
        probe = tokenizer.encode("a")
        self._adds_bos = tokenizer.bos_token_id is not None and probe[0] == tokenizer.bos_token_id
        # An encoder expects the closing EOS. A decoder would take it for the end of the document.
        self._drops_eos = probe[-1] == tokenizer.eos_token_id and not encoder_decoder
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden_ids = {
            index
            for index in special.union(tokenizer.all_special_ids)
            if tokenizer.convert_ids_to_tokens(index) not in (THINK_OPEN, THINK_CLOSE)
        }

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
        visible = [index for index in token_ids if index not in self._hidden_ids]
        return self.tokenizer.decode(visible, clean_up_tokenization_spaces=False)
