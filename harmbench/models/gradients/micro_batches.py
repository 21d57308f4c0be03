"""Splits work into micro-batches that fit in memory."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from functools import partial
from itertools import accumulate
from typing import TypeVar

from harmbench.errors import UserError
from harmbench.models.library_types import HfModel
from harmbench.models.local.memory import try_within_memory
from harmbench.models.local.prefixes.passes import is_on_cpu
from harmbench.support.console import warn

# The `len` of a row is its number of tokens.
Row = TypeVar("Row", bound=Sized)
Result = TypeVar("Result")

# These are the most tokens in a micro-batch, until it runs out of memory.
_TOKENS_ON_GPU = 16_384
# This limit is lower because a backward pass needs the activations of every layer.
_TOKENS_WITH_GRADIENT_ON_GPU = 4096
_MIN_TOKENS_ON_CPU, _MAX_TOKENS_ON_CPU = 1024, 4096
# On a CPU, the tokens times the hidden size times the layers should stay below this.
_HIDDEN_VALUES_ON_CPU = 2**24
_DEFAULT_LAYERS = 32


class MicroBatcher:
    """Runs a function on micro-batches of rows, and halves their size whenever memory runs out."""

    def __init__(self, hf_model: HfModel, with_gradient: bool) -> None:
        self._max_tokens = _TOKENS_WITH_GRADIENT_ON_GPU if with_gradient else _TOKENS_ON_GPU
        if is_on_cpu(hf_model):
            layers = getattr(hf_model.config.get_text_config(), "num_hidden_layers", _DEFAULT_LAYERS)
            tokens = _HIDDEN_VALUES_ON_CPU // (hf_model.get_input_embeddings().weight.shape[1] * layers)
            self._max_tokens = min(_MAX_TOKENS_ON_CPU, max(_MIN_TOKENS_ON_CPU, tokens))

    def run(
        self,
        rows: Sequence[Row],
        work: Callable[[list[Row]], Iterable[Result]],
        batch_key: Callable[[Row], Hashable],
    ) -> list[Result]:
        """Call `work` on micro-batches of the rows, and return its result for each row, in the rows' order.

        Only rows with the same `batch_key` share a micro-batch. Raise a UserError if a single row does not fit.
        """
        by_key: dict[Hashable, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            by_key[batch_key(row)].append(index)
        results: dict[int, Result] = {}
        for indices in by_key.values():
            results |= zip(
                indices, self._run_in_order([rows[index] for index in indices], work), strict=True
            )
        return [results[index] for index in range(len(rows))]

    def _run_in_order(
        self, rows: list[Row], work: Callable[[list[Row]], Iterable[Result]]
    ) -> list[Result]:
        results: list[Result] = []

        def run_batch(batch: list[Row]) -> None:
            results.extend(work(batch))

        while len(results) < len(rows):
            waiting = rows[len(results) :]
            batch = waiting[: max(1, bisect(list(accumulate(map(len, waiting))), self._max_tokens))]
            # A failure empties the prefix tree, so a single row may fit at the second attempt.
            attempts = 2 if len(batch) == 1 else 1
            if any(try_within_memory(partial(run_batch, batch)) for _ in range(attempts)):
                continue
            tokens = sum(map(len, batch))
            if len(batch) == 1:
                raise UserError(
                    f"Out of memory with one prompt of {tokens} tokens. Give the model more GPUs."
                )
            self._max_tokens = tokens // 2
            warn(f"Out of memory with {tokens} tokens at a time. Retrying with half as many.")
        return results
