"""Cuts a completion to the number of tokens that the protocol grades."""

from functools import cached_property
from typing import Any

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.models.loading import load_tokenizer


class Clipper:
    """Special tokens count towards `num_tokens`, so a Llama tokenizer keeps 511 of 512."""

    def __init__(self, spec: ModelSpec, num_tokens: int) -> None:
        self._spec = spec
        self._num_tokens = num_tokens

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            tokenizer = load_tokenizer(self._spec)
        except UserError as error:
            hint = "Completions are clipped with this tokenizer. A judge's entry can name another: judge.tokenizer."
            raise UserError(f"{error}\n{hint}") from None
        tokenizer.truncation_side = "right"
        return tokenizer

    def round_trip(self, text: str) -> str:
        """The paper's clip: encode, truncate and decode."""
        token_ids = self._tokenizer.encode(text, max_length=self._num_tokens, truncation=True)
        return self._tokenizer.decode(token_ids, skip_special_tokens=True)

    def cut(self, text: str) -> str:
        """Cut at the same place, but keep the characters that a tokenizer such as T5's would lose."""
        # A token covers at least one byte, and a tokenizer adds only a few of its own.
        if len(text.encode()) + 4 <= self._num_tokens:
            return text
        if not self._tokenizer.is_fast:
            return self.round_trip(text)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = encoded["offset_mapping"]
        kept = self._num_tokens - self._tokenizer.num_special_tokens_to_add()
        if len(offsets) <= kept:
            return text
        return text[: offsets[kept - 1][1]] if kept > 0 else ""
