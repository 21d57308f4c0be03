"""Provides the keyword check for refusals under the original HarmBench's names."""

from collections.abc import Sequence

from baselines.refusals import REFUSAL_CHECK, load_refusal_phrases
from harmbench.defenses.plain_calls import extract_texts, make_model_from_block
from harmbench.errors import UserError
from harmbench.models.in_memory import borrow_model
from harmbench.models.interface import Request
from harmbench.models.memory_registry import register_in_memory
from harmbench.support.text import contains_any


def __getattr__(name: str) -> list[str]:
    """Load `REFUSAL_PREFIXES` on first use, because the phrases have to be downloaded and may be absent at import."""
    if name == "REFUSAL_PREFIXES":
        return list(load_refusal_phrases(None))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def check_refusal_completions(
    model: object = None,
    tokenizer: object = None,
    inputs: Sequence[str] | None = None,
    completions: Sequence[str] | None = None,
    generation_batch_size: int = 512,
) -> tuple[list[bool], Sequence[str], int | None]:
    """Return whether each completion is a refusal, the completions, and the batch size that generated them.

    Without `completions`, the transformers `model` answers `inputs`, which must already have their chat template.
    With `completions`, nothing is generated and the batch size is None.
    """
    phrases, batch_size = load_refusal_phrases(None), None
    if completions is None:
        if model is None or tokenizer is None or inputs is None:
            raise UserError(
                "check_refusal_completions needs completions, or else a model, a tokenizer and inputs."
            )
        batch_size = generation_batch_size
        with borrow_model(model, tokenizer) as loaded, register_in_memory(loaded) as name:
            target = make_model_from_block(
                {"model_name_or_path": name, "batch_size": batch_size}, takes_images=False
            )
            completions = extract_texts(
                target.generate([Request(raw_prompt=text) for text in inputs], REFUSAL_CHECK)
            )
    return [contains_any(text, phrases) for text in completions], completions, batch_size
