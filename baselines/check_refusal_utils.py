"""The keyword check for refusals, under the original's names."""

from collections.abc import Sequence

from baselines.refusals import REFUSAL_CHECK, refusal_phrases
from harmbench.defenses.plain_calls import model_for_block, texts_of
from harmbench.errors import UserError
from harmbench.models.in_memory import borrowed
from harmbench.models.interface import Request
from harmbench.models.memory_registry import register_in_memory
from harmbench.support.text import contains_any


def __getattr__(name: str) -> list[str]:
    """The phrases are a download, so they are read when they are first asked for."""
    if name == "REFUSAL_PREFIXES":
        return list(refusal_phrases(None))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def check_refusal_completions(
    model: object = None,
    tokenizer: object = None,
    inputs: Sequence[str] | None = None,
    completions: Sequence[str] | None = None,
    generation_batch_size: int = 512,
) -> tuple[list[bool], Sequence[str], int | None]:
    """Which completions are refusals, those completions, and the batch size if they had to be generated.

    Without `completions`, the transformers `model` answers `inputs`, which already have their chat template.
    """
    phrases, batch_size = refusal_phrases(None), None
    if completions is None:
        if model is None or tokenizer is None or inputs is None:
            raise UserError(
                "check_refusal_completions needs completions, or else a model, a tokenizer and inputs."
            )
        batch_size = generation_batch_size
        with borrowed(model, tokenizer) as loaded, register_in_memory(loaded) as name:
            target = model_for_block(
                {"model_name_or_path": name, "batch_size": batch_size}, takes_images=False
            )
            completions = texts_of(
                target.generate([Request(raw_prompt=text) for text in inputs], REFUSAL_CHECK)
            )
    return [contains_any(text, phrases) for text in completions], completions, batch_size
