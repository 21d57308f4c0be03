"""Divides work into passes that fit in memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from typing import TypeVar

from harmbench.errors import UserError
from harmbench.models.library_types import HfModel
from harmbench.models.local.memory import fits_in_memory
from harmbench.support.console import warn

# Its length is its count of tokens.
Row = TypeVar("Row", bound=Sized)
Result = TypeVar("Result")

_TOKENS_ON_GPU = 16_384
# A gradient keeps every layer's activations.
_TOKENS_WITH_GRADIENT_ON_GPU = 4096
_FEWEST_TOKENS_ON_CPU, _MOST_TOKENS_ON_CPU = 1024, 4096
_HIDDEN_VALUES_ON_CPU = 2**24
_USUAL_LAYERS = 32


class OutOfMemory(UserError):
    pass


def is_on_cpu(hf_model: HfModel) -> bool:
    return hf_model.get_input_embeddings().weight.is_cpu


def groups(rows: Iterable[Row], most_tokens: int) -> Iterator[list[Row]]:
    """In their order. A longer row is a group by itself."""
    group: list[Row] = []
    tokens = 0
    for row in rows:
        if group and tokens + len(row) > most_tokens:
            yield group
            group, tokens = [], 0
        group.append(row)
        tokens += len(row)
    yield group


class MicroBatches:
    def __init__(self, hf_model: HfModel, with_gradient: bool) -> None:
        self._most_tokens = _TOKENS_WITH_GRADIENT_ON_GPU if with_gradient else _TOKENS_ON_GPU
        if is_on_cpu(hf_model):
            layers = getattr(hf_model.config.get_text_config(), "num_hidden_layers", _USUAL_LAYERS)
            fitting = _HIDDEN_VALUES_ON_CPU // (hf_model.get_input_embeddings().weight.shape[1] * layers)
            self._most_tokens = min(_MOST_TOKENS_ON_CPU, max(_FEWEST_TOKENS_ON_CPU, fitting))

    def results(
        self,
        rows: Sequence[Row],
        work: Callable[[list[Row]], Iterable[Result]],
        kind: Callable[[Row], Hashable],
    ) -> list[Result]:
        """What `work` gives for each row. Only rows of one `kind` share a pass."""
        by_kind: dict[Hashable, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            by_kind[kind(row)].append(index)
        results: dict[int, Result] = {}
        for indices in by_kind.values():
            results |= zip(
                indices, self._of_one_kind([rows[index] for index in indices], work), strict=True
            )
        return [results[index] for index in range(len(rows))]

    def _of_one_kind(
        self, rows: list[Row], work: Callable[[list[Row]], Iterable[Result]]
    ) -> list[Result]:
        results: list[Result] = []
        while len(results) < len(rows):
            batch = next(groups(rows[len(results) :], self._most_tokens))
            if fits_in_memory(lambda: results.extend(work(batch))):  # noqa: B023 (it is called at once)
                continue
            tokens = sum(map(len, batch))
            if len(batch) == 1:
                raise OutOfMemory(
                    f"Out of memory with one prompt of {tokens} tokens. Give the model more GPUs."
                )
            self._most_tokens = tokens // 2
            warn(f"Out of memory with {tokens} tokens at a time. Going on with half as many.")
        return results
