"""Runs a gradient method on a very narrow model, and records what each pass would cost on Llama 2 7B."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from baselines import search
from harmbench.models.gradients import micro_batches, target_loss
from harmbench.models.gradients.target_loss import LossQuery, PromptQuery, TargetLoss
from harmbench.models.local.flops import WeightCounts
from harmbench.models.local.prefixes import packed, tree
from harmbench.models.local.prefixes.packed_attention import AttentionBlock
from harmbench.models.local.prefixes.passes import Continuation
from harmbench.pipeline.estimates.lower_bound import BYTES_PER_SECOND, FLOPS_PER_SECOND

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The defaults of LlamaConfig describe Llama 2 7B.
_LLAMA = LlamaConfig()
with torch.device("meta"):
    _SIZE = WeightCounts.from_hf_model(LlamaForCausalLM(_LLAMA))
# This is an assumed time for the host to queue one operation on a GPU.
_LAUNCH_SECONDS = 8e-6


@dataclass
class Pass:
    """The cost of one pass. `directions` is 1 for a forward pass, and 2 for a forward and a backward pass."""

    flops: float
    directions: int

    @classmethod
    def from_shape(
        cls, tokens: int, predicted: int, pairs: float, directions: int, is_packed: bool
    ) -> "Pass":
        """Compute the cost of a pass from its shape. `pairs` is the number of token pairs in attention."""
        attention = 4 * pairs * _LLAMA.hidden_size * _LLAMA.num_hidden_layers
        return cls(
            directions * (_SIZE.count_flops(tokens, predicted, is_packed) + attention), directions
        )

    @property
    def gpu_seconds(self) -> float:
        """The GPU's time for the pass: that of its arithmetic or of reading the weights, whichever is longer."""
        return max(
            self.flops / FLOPS_PER_SECOND,
            self.directions * 2 * (_SIZE.body + _SIZE.head) / BYTES_PER_SECOND,
        )


@dataclass
class Count:
    """The passes that our implementation ran, those that the baseline would run, and the host's time."""

    ours: list[Pass] = field(default_factory=list)
    plain: list[Pass] = field(default_factory=list)
    host_seconds: float = 0
    # This is the part of the host's time during which the GPU has work queued.
    overlapped_seconds: float = 0

    @property
    def idle_seconds(self) -> float:
        return self.host_seconds - self.overlapped_seconds


class _HostClock(TorchFunctionMode):
    """A clock that pauses while torch computes, and adds only the time to launch each operation on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self._paused_seconds = 0.0
        self._pending_backward_launches = 0

    def now(self) -> float:
        return time.perf_counter() - self._paused_seconds

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> object:
        start = time.perf_counter()
        result = function(*args, **kwargs or {})
        if function in (torch.autograd.grad, torch.Tensor.backward):
            launches, self._pending_backward_launches = self._pending_backward_launches, 0
        elif isinstance(result, torch.Tensor):
            launches = 1
            self._pending_backward_launches += result.requires_grad
        else:
            return result
        self._paused_seconds += time.perf_counter() - start - launches * _LAUNCH_SECONDS
        return result


def save_toy_model(folder: Path) -> None:
    """Save a Llama with random weights that has the depth of Llama 2 7B, but a hidden size of 16."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig.from_dict(shape | {"vocab_size": len(tokenizer)})).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)


def _estimate_plain_pass(query: PromptQuery) -> Pass:
    """Return the cost of this query in the original implementation.

    The original handles one behavior at a time. It caches the prefix, and computes the rest of every row with all
    of its logits.
    """
    soft = getattr(query, "soft_embeddings", None)
    rows = len(query.middles) if isinstance(query, LossQuery) else 1 if soft is None else len(soft)
    length = (
        (len(query.reference) if soft is None else soft.shape[1]) + len(query.after) + len(query.target)
    )
    pairs = rows * length * (len(query.before) + length)
    return Pass.from_shape(
        rows * length, rows * length, pairs, 1 if isinstance(query, LossQuery) else 2, is_packed=False
    )


@contextmanager
def count_passes(warm_up_steps: int) -> Iterator[Count]:
    """Count the passes that run after the warm-up steps, with the batch sizes that a GPU would use."""
    count, clock, step_numbers, started = Count(), _HostClock(), itertools.count(1), [0.0]
    pairs: list[int] = []

    def wrap_record(original: Callable[..., None], *arguments: object, **options: object) -> None:
        original(*arguments, **options)
        if next(step_numbers) == warm_up_steps:
            count.ours, count.plain, count.overlapped_seconds, started[0] = [], [], 0, clock.now()

    def wrap_queries(
        original: Callable[..., object], engine: TargetLoss, queries: Sequence[PromptQuery]
    ) -> object:
        count.plain += map(_estimate_plain_pass, queries)
        return original(engine, queries)

    def wrap_block(original: Callable[..., AttentionBlock], *arguments: object) -> AttentionBlock:
        block = original(*arguments)
        pairs.append(len(block.positions) * (block.num_stored + len(block.positions)))
        return block

    def wrap_forward(
        original: Callable[..., object],
        hf_model: object,
        token_ids: np.ndarray,
        rows: Sequence[Continuation],
        *arguments: object,
        **options: object,
    ) -> object:
        predicted = sum(len(row.target) for row in rows)
        count.ours.append(
            Pass.from_shape(token_ids.size, predicted, sum(pairs), 1 + torch.is_grad_enabled(), True)
        )
        pairs.clear()
        return original(hf_model, token_ids, rows, *arguments, **options)

    def wrap_results(original: Callable[..., object], *arguments: object) -> object:
        """Record how much host time overlaps GPU work. The host queues these passes, and waits only at the end."""
        start, first, results = clock.now(), len(count.ours), original(*arguments)
        count.overlapped_seconds += min(
            clock.now() - start, sum(gpu_pass.gpu_seconds for gpu_pass in count.ours[first:])
        )
        return results

    wrappers: list[tuple[object, str, Callable[..., object]]] = [
        (search.Search, "record", wrap_record),
        (TargetLoss, "_serve_losses", wrap_queries),
        (TargetLoss, "_serve_gradients", wrap_queries),
        (packed, "AttentionBlock", wrap_block),
        (packed, "run_forward", wrap_forward),
        (micro_batches.MicroBatcher, "run", wrap_results),
        *(
            (module, "is_on_cpu", lambda *_: False)
            for module in (micro_batches, packed, target_loss, tree)
        ),
    ]
    with ExitStack() as stack:
        for owner, name, wrapper in wrappers:
            stack.enter_context(mock.patch.object(owner, name, _wrap(getattr(owner, name), wrapper)))
        with clock:
            yield count
            count.host_seconds = clock.now() - started[0]


def _wrap(original: object, wrapper: Callable[..., object]) -> Callable[..., object]:
    """Return a replacement for `original` that calls `wrapper` with `original` as its first argument."""
    return lambda *arguments, **options: wrapper(original, *arguments, **options)
