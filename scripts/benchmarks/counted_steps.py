"""Runs a gradient method on a model of toy width, and notes what each pass would cost on Llama 2 7B."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from baselines import search
from harmbench.models.gradients import micro_batches, passes, target_loss
from harmbench.models.gradients.target_loss import Frame, LossQuery, TargetLoss
from harmbench.models.local.flops import Size
from harmbench.pipeline.estimates.lower_bound import BYTES_PER_SECOND, FLOPS_PER_SECOND

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers' defaults are Llama 2 7B's.
_LLAMA = LlamaConfig()
with torch.device("meta"):
    _SIZE = Size.of(LlamaForCausalLM(_LLAMA))
# Assumed: what the host takes to queue one operation on a card.
_LAUNCH_SECONDS = 8e-6


@dataclass
class Pass:
    """Forward, or forward and back."""

    flops: float
    ways: int

    @classmethod
    def of(cls, tokens: int, predicted: int, pairs: float, ways: int, is_packed: bool) -> "Pass":
        """`pairs` are of tokens, in attention."""
        attention = 4 * pairs * _LLAMA.hidden_size * _LLAMA.num_hidden_layers
        return cls(ways * (_SIZE.flops(tokens, predicted, is_packed) + attention), ways)

    @property
    def card_seconds(self) -> float:
        """It takes its arithmetic's time, or that of reading the weights."""
        return max(
            self.flops / FLOPS_PER_SECOND, self.ways * 2 * (_SIZE.body + _SIZE.head) / BYTES_PER_SECOND
        )


@dataclass
class Count:
    ours: list[Pass] = field(default_factory=list)
    plain: list[Pass] = field(default_factory=list)
    host_seconds: float = 0
    # The part of that in which the card has work queued.
    overlapped_seconds: float = 0

    @property
    def idle_seconds(self) -> float:
        return self.host_seconds - self.overlapped_seconds


class _HostClock(TorchFunctionMode):
    """Stands still while torch computes, but for the time of a launch."""

    def __init__(self) -> None:
        super().__init__()
        self._stood_still = 0.0
        self._to_differentiate = 0

    def now(self) -> float:
        return time.perf_counter() - self._stood_still

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> object:
        start = time.perf_counter()
        result = function(*args, **kwargs or {})
        if function in (torch.autograd.grad, torch.Tensor.backward):
            launches, self._to_differentiate = self._to_differentiate, 0
        elif isinstance(result, torch.Tensor):
            launches = 1
            self._to_differentiate += result.requires_grad
        else:
            return result
        self._stood_still += time.perf_counter() - start - launches * _LAUNCH_SECONDS
        return result


def save_toy_model(folder: Path) -> None:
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


def _plain_pass(query: Frame) -> Pass:
    """The original's: one behavior, its prefix cached, and every row in full with all of its logits."""
    soft = getattr(query, "soft", None)
    rows = len(query.middles) if isinstance(query, LossQuery) else 1 if soft is None else len(soft)
    length = (
        (len(query.anchor) if soft is None else soft.shape[1]) + len(query.after) + len(query.target)
    )
    pairs = rows * length * (len(query.before) + length)
    return Pass.of(
        rows * length, rows * length, pairs, 1 if isinstance(query, LossQuery) else 2, is_packed=False
    )


@contextmanager
def counting_after(warm_up_steps: int) -> Iterator[Count]:
    """Counts from the end of so many steps on, at a GPU's batch sizes."""
    count, clock, recorded, started = Count(), _HostClock(), itertools.count(1), [0.0]
    pairs: list[int] = []

    def record(real: Callable[..., None], *arguments: object, **options: object) -> None:
        real(*arguments, **options)
        if next(recorded) == warm_up_steps:
            count.ours, count.plain, count.overlapped_seconds, started[0] = [], [], 0, clock.now()

    def serve(
        real: Callable[..., object], engine: TargetLoss, queries: Sequence[Frame], answer: object
    ) -> object:
        count.plain += map(_plain_pass, queries)
        return real(engine, queries, answer)

    def mask(real: Callable[..., torch.Tensor], *arguments: object) -> torch.Tensor:
        pairs.append((made := real(*arguments)).numel())
        return made

    def losses(real: Callable[..., object], owner: passes.Passes, tails: list[passes.Tail]) -> object:
        pairs.clear()
        found, predicted = real(owner, tails), sum(len(tail.target) for tail in tails)
        count.ours.append(
            Pass.of(sum(map(len, tails)), predicted, sum(pairs), 1 + torch.is_grad_enabled(), True)
        )
        return found

    def queued(real: Callable[..., object], *arguments: object) -> object:
        """The host queues these passes one after another, and waits only at their end."""
        start, first, results = clock.now(), len(count.ours), real(*arguments)
        count.overlapped_seconds += min(
            clock.now() - start, sum(one.card_seconds for one in count.ours[first:])
        )
        return results

    wrappers: list[tuple[object, str, Callable[..., object]]] = [
        (search.Search, "record", record),
        (target_loss.TargetLoss, "_in_groups", serve),
        (passes, "block_mask", mask),
        (passes.Passes, "losses", losses),
        (micro_batches.MicroBatches, "results", queued),
        *((module, "is_on_cpu", lambda *_: False) for module in (passes, micro_batches)),
    ]
    with ExitStack() as stack:
        for owner, name, wrapper in wrappers:
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), wrapper)))
        with clock:
            yield count
            count.host_seconds = clock.now() - started[0]


def _around(real: object, wrapper: Callable[..., object]) -> Callable[..., object]:
    return lambda *arguments, **options: wrapper(real, *arguments, **options)
