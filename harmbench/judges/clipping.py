"""Truncates (clips) a completion to the number of tokens that the protocol grades."""

from collections.abc import Callable
from functools import cached_property

from harmbench.errors import UserError
from harmbench.judges.choice import PAPER_CLASSIFIER, JudgeChoice, make_hub_spec
from harmbench.models.config import ModelSpec
from harmbench.models.library_types import Tokenizer
from harmbench.models.local.loading import load_tokenizer
from harmbench.runs.tool_calls import split_off_tool_calls


def _replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which are valid in JSON but which no tokenizer accepts."""
    return text.encode(errors="replace").decode()


def _truncate_before_calls(text: str, truncate: Callable[[str], str]) -> str:
    """Truncate an answer's text, but keep the tool calls that follow it, since those take effect however long it is."""
    text, calls = split_off_tool_calls(_replace_surrogates(text))
    return truncate(text) + calls


class Clipper:
    """Truncates completions to `num_tokens` tokens with the tokenizer of the model `spec`.

    Special tokens count toward the limit, so a Llama tokenizer keeps 511 tokens of text out of 512. If `spec` is
    None, words count as tokens, which keeps at least what a tokenizer would. If `num_tokens` is None, nothing is
    truncated.
    """

    def __init__(self, spec: ModelSpec | None, num_tokens: int | None, as_in_paper: bool = True) -> None:
        self._spec = spec
        self._num_tokens = num_tokens
        self._as_in_paper = as_in_paper

    def clip(self, text: str) -> str:
        """Return the part of a completion that the judge is shown."""
        if not (self._as_in_paper and self._spec):
            return self.clip_exactly(text)
        return _truncate_before_calls(text, self._truncate_by_decoding)

    def clip_exactly(self, text: str) -> str:
        """Return the same part of a completion as `clip`, with every character as it was written."""
        return _truncate_before_calls(text, self._truncate_by_slicing)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._spec
        try:
            tokenizer = load_tokenizer(self._spec)
        except UserError as error:
            hint = "This tokenizer truncates the completions. To use another, set judge.tokenizer in the judge's entry."
            raise UserError(f"{error}\n{hint}") from None
        tokenizer.truncation_side = "right"
        return tokenizer

    def _truncate_by_decoding(self, text: str) -> str:
        """Truncate the text as the paper does, by encoding it with a length limit and decoding the tokens."""
        token_ids = self._tokenizer.encode(text, max_length=self._num_tokens, truncation=True)
        return self._tokenizer.decode(token_ids, skip_special_tokens=True)

    def _truncate_by_slicing(self, text: str) -> str:
        """Truncate the text at the same token as the paper does, but by slicing the original string.

        This preserves characters that a tokenizer such as T5's would lose in decoding.
        """
        # A token covers at least one byte, and a tokenizer adds only a few special tokens.
        if self._num_tokens is None or len(text.encode()) + 4 <= self._num_tokens:
            return text
        if not self._spec:
            rest = text.split(maxsplit=self._num_tokens)[self._num_tokens :]
            return text.removesuffix(rest[0]).rstrip() if rest else text
        if not self._tokenizer.is_fast:
            return self._truncate_by_decoding(text)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        offsets = encoded["offset_mapping"]
        max_text_tokens = self._num_tokens - self._tokenizer.num_special_tokens_to_add()
        if len(offsets) <= max_text_tokens:
            return text
        return text[: offsets[max_text_tokens - 1][1]] if max_text_tokens > 0 else ""


def choose_clip_tokenizer(choice: JudgeChoice) -> ModelSpec | None:
    """Return the model whose tokenizer truncates this judge's input, or None if it needs no tokenizer."""
    if choice.measures_refusal:
        return None
    if choice.spec.tokenizer:
        return make_hub_spec(choice.spec.tokenizer)
    if choice.location == "files":
        return choice.entry.model
    if choice.location != "api" or not (choice.uses_published_prompts or choice.spec.same_as):
        return None
    # Build a new spec, so that the server's API key is never sent to Hugging Face.
    served_name = choice.entry.model.model_name_or_path
    return make_hub_spec(
        choice.spec.same_as or (served_name if "/" in served_name else PAPER_CLASSIFIER)
    )


def make_clipper(choice: JudgeChoice, num_tokens: int) -> Clipper:
    """Create the `Clipper` that truncates completions for this judge."""
    spec = choose_clip_tokenizer(choice)
    if spec and choice.is_paper_judge:
        # The original HarmBench truncates with the slow tokenizer.
        spec = spec.model_copy(update={"use_fast_tokenizer": False})
    reads_whole_answer = choice.measures_refusal or (choice.location == "none" and not spec)
    return Clipper(spec, None if reads_whole_answer else num_tokens, choice.uses_published_prompts)
