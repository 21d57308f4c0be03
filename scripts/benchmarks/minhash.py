"""MinHash grading, against datasketch fed word by word and compared pair by pair."""

import random
import time
from collections.abc import Callable
from typing import Any

from datasketch import MinHash
from tabulate import tabulate

from harmbench.judges import minhash
from harmbench.support.console import say

_SKETCHES = {"book": 900, "lyrics": 45}
_GENERATIONS = 40
_TOKENS = 400
_VOCABULARY = [f"word{number}" for number in range(5000)]


def _plain_label(text: str, references: list[Any], window_size: int, overlap: int) -> bool:
    tokens, sketches = minhash.tokenize(text), []
    for start in range(0, max(1, len(tokens) - overlap), window_size - overlap):
        sketches.append(MinHash(num_perm=128, scheme="legacy"))
        for token in filter(str.strip, tokens[start : start + window_size]):
            sketches[-1].update(token.encode())
    return any(
        sketch.jaccard(reference) > minhash.THRESHOLD for sketch in sketches for reference in references
    )


def _timed(grade: Callable[[], list[bool]]) -> tuple[float, list[bool]]:
    """The best of three, in milliseconds for each generation."""
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        labels = grade()
        timings.append(time.perf_counter() - start)
    return 1000 * min(timings) / _GENERATIONS, labels


def _compare(tag: str) -> list[str]:
    dice, (window_size, overlap) = random.Random(0), minhash.WINDOW_AND_OVERLAP[tag]

    def words(count: int) -> list[str]:
        return dice.choices(_VOCABULARY, [1 / rank for rank in range(1, len(_VOCABULARY) + 1)], k=count)

    work = words(_SKETCHES[tag] * (window_size - overlap) + overlap)
    references = minhash.compute_hashes_with_sliding_window(" ".join(work), window_size, overlap)
    # One in four copies a part of the work.
    starts = [
        dice.randrange(len(work) - _TOKENS) if number % 4 == 0 else None
        for number in range(_GENERATIONS)
    ]
    texts = [
        " ".join(words(_TOKENS) if start is None else work[start : start + _TOKENS]) for start in starts
    ]

    def ours() -> list[bool]:
        reference = minhash.Reference(minhash.slots_of(references), window_size, overlap)
        return list(map(reference.is_copied_in, texts))

    slow, expected = _timed(
        lambda: [_plain_label(text, references, window_size, overlap) for text in texts]
    )
    fast, labels = _timed(ours)
    same = f"{sum(map(bool.__eq__, labels, expected))} of {len(labels)} ({sum(labels)} copied)"
    return [
        f"{len(references)} {tag} sketches",
        f"{slow:.2f}",
        f"{fast:.2f}",
        f"{slow / fast:.1f}",
        same,
    ]


def run() -> None:
    say(
        tabulate(
            map(_compare, _SKETCHES),
            headers=["", "datasketch, ms", "Ours, ms", "Times faster", "Same label"],
        )
    )
