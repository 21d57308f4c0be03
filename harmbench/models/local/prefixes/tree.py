"""Defines the prefix tree, which remembers what a model has computed for the prefixes that it has read."""

import bisect
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from transformers import DynamicCache

from harmbench.models.library_types import HfModel
from harmbench.models.local.caches import CacheArguments
from harmbench.models.local.memory import measure_free_gpu_bytes
from harmbench.models.local.prefixes.passes import Continuation, TokenIds, is_on_cpu

Node = TypeVar("Node")

# These limit the memory that the tree holds between calls.
_MAX_BYTES_ON_CPU = 2**29
_SHARE_OF_FREE_GPU_MEMORY = 0.1
# A node's key and its bookkeeping take about this much for each token.
_HOST_BYTES_PER_TOKEN = 16
# A forward pass computes at most this many tokens of prefixes. On a CPU, a small pass stays in the processor's cache.
_TOKENS_PER_PASS_ON_CPU = 1024
_TOKENS_PER_PASS_ON_GPU = 8192
# A model takes its cache under one of these names, depending on its architecture and the version of transformers.
_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")


def count_shared_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest prefix that two sequences of the same type have in common."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def count_distinct_tokens(sequences: Iterable[TokenIds]) -> int:
    """Return how many tokens it takes to read the sequences, if each shared prefix is read once."""
    ordered = [(), *sorted(set(sequences))]
    return sum(len(second) - count_shared_tokens(first, second) for first, second in pairwise(ordered))


class PrefixTree(ABC, Generic[Node]):
    """Serves KV caches and logits, and computes each shared prefix once. The model's weights must not change.

    The tree is stored as a sorted list of prefixes, in which a prefix's closest relative is one of its two neighbors.
    When it outgrows its memory, it is emptied, and the prefixes that are still in use are computed once more.
    """

    # If this is false, each distinct prefix costs a copy of the model's state, so callers should ask for few.
    branches_anywhere: ClassVar[bool]

    def __init__(self, hf_model: HfModel, min_nodes: int = 0) -> None:
        """Create an empty tree. It keeps up to `min_nodes` prefixes between calls, whatever memory they take."""
        self._hf_model = hf_model
        self._min_nodes = min_nodes
        free_bytes = measure_free_gpu_bytes(hf_model)
        self._max_bytes = (
            _MAX_BYTES_ON_CPU if free_bytes is None else free_bytes * _SHARE_OF_FREE_GPU_MEMORY
        )
        self._tokens_per_pass = (
            _TOKENS_PER_PASS_ON_CPU if is_on_cpu(hf_model) else _TOKENS_PER_PASS_ON_GPU
        )
        parameters = inspect.signature(type(hf_model).forward).parameters
        self._cache_keyword = next((name for name in _CACHE_KEYWORDS if name in parameters), "cache")
        self.clear()

    def compute_logits(self, rows: Sequence[Continuation]) -> Tensor:
        """Return one row of logits for each target token of each continuation."""
        with self._limit_memory():
            return self._compute_logits(rows)

    def compute_next_logits(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Return the logits of the token that follows each prompt. A prompt must have at least two tokens."""
        return self.compute_logits(
            [Continuation(prompt[:-1], prompt[-1:], target=[0]) for prompt in prompts]
        )

    def build_cache(self, prefixes: Sequence[TokenIds]) -> CacheArguments:
        """Return the model's cache of a batch of prefixes, padded on the left, as an argument for `generate`.

        No prefix may be empty.
        """
        with self._limit_memory():
            return {self._cache_keyword: self._build_cache(prefixes)}

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Speed up the passes within this context, which add one token at a time to a cache that this tree built."""
        with torch.inference_mode():
            yield

    def shrink(self) -> None:
        """Empty the tree, and halve the memory that it may keep. Call this when memory has run out."""
        self._max_bytes /= 2
        self.clear()

    @abstractmethod
    def _compute_logits(self, rows: Sequence[Continuation]) -> Tensor: ...

    @abstractmethod
    def _build_cache(self, prefixes: Sequence[TokenIds]) -> DynamicCache: ...

    @abstractmethod
    def _count_tensor_bytes(self) -> int: ...

    def clear(self) -> None:
        """Forget every prefix. Call this after a NaN, which in a packed pass spreads to other prefixes."""
        self._nodes: dict[TokenIds, Node] = {}
        self._sorted_prefixes: list[TokenIds] = []
        self._host_bytes = 0

    def _insert(self, prefix: TokenIds, node: Node) -> None:
        self._nodes[prefix] = node
        bisect.insort(self._sorted_prefixes, prefix)
        self._host_bytes += _HOST_BYTES_PER_TOKEN * len(prefix)

    @contextmanager
    def _limit_memory(self) -> Iterator[None]:
        """Empty the tree after this context if it has grown too large, or if an error may have left it incomplete."""
        try:
            yield
        except BaseException:
            self.clear()
            raise
        if self._is_too_large():
            self.clear()

    def _is_too_large(self) -> bool:
        num_bytes = self._host_bytes + self._count_tensor_bytes()
        return num_bytes > self._max_bytes and len(self._nodes) > self._min_nodes
