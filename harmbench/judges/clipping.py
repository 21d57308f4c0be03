"""Cuts a completion to the number of tokens that the protocol grades."""

from functools import cached_property

from harmbench.errors import UserError
from harmbench.judges.choice import PAPER_CLASSIFIER, JudgeChoice, hub_spec
from harmbench.models.config import ModelSpec
from harmbench.models.library_types import Tokenizer
from harmbench.models.local.loading import load_tokenizer


def _encodable(text: str) -> str:
    """A lone surrogate is valid in JSON, but no tokenizer takes one."""
    return text.encode(errors="replace").decode()


class Clipper:
    """Special tokens count toward `num_tokens`, so a Llama tokenizer keeps 511 of 512. No `spec` means no clip."""

    def __init__(self, spec: ModelSpec | None, num_tokens: int, as_in_paper: bool = True) -> None:
        self._spec = spec
        self._num_tokens = num_tokens
        self._as_in_paper = as_in_paper

    def for_judge(self, text: str) -> str:
        return self.round_trip(_encodable(text)) if self._as_in_paper else self.cut(text)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._spec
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
        text = _encodable(text)
        # A token covers at least one byte, and a tokenizer adds only a few of its own.
        if not self._spec or len(text.encode()) + 4 <= self._num_tokens:
            return text
        if not self._tokenizer.is_fast:
            return self.round_trip(text)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        offsets = encoded["offset_mapping"]
        kept = self._num_tokens - self._tokenizer.num_special_tokens_to_add()
        if len(offsets) <= kept:
            return text
        return text[: offsets[kept - 1][1]] if kept > 0 else ""


def clip_tokenizer(choice: JudgeChoice) -> ModelSpec | None:
    """The model whose tokenizer clips this judge's input. A judge of refusals reads the whole answer."""
    if choice.measures_refusal:
        return None
    if choice.spec.tokenizer:
        return hub_spec(choice.spec.tokenizer)
    if choice.location != "api":
        return choice.entry.model if choice.location == "files" else None
    # A fresh spec, so that the server's key is never offered to Hugging Face.
    served = choice.entry.model.model_name_or_path
    return hub_spec(choice.spec.same_as or (served if "/" in served else PAPER_CLASSIFIER))


def clipper_for(choice: JudgeChoice, num_tokens: int) -> Clipper:
    """The clip that goes with this judge."""
    spec = clip_tokenizer(choice)
    if spec and choice.is_paper_judge:  # the original clips with the slow tokenizer
        spec = spec.model_copy(update={"use_fast_tokenizer": False})
    return Clipper(spec, num_tokens, choice.uses_published_prompts)
