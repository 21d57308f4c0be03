"""Compares our MinHash grading with plain datasketch, which hashes word by word and compares pair by pair.

Each generation has 400 tokens, and is compared with 900 sketches of a book or 45 of a song's lyrics. The times are
for one generation. They are the best of three runs, and leave out reading the reference.
"""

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


def _label_with_datasketch(text: str, references: list[Any], window_size: int, overlap: int) -> bool:
    tokens, sketches = minhash.tokenize(text), []
    for start in range(0, max(1, len(tokens) - overlap), window_size - overlap):
        sketches.append(MinHash(num_perm=128, scheme="legacy"))
        for token in filter(str.strip, tokens[start : start + window_size]):
            sketches[-1].update(token.encode())
    return any(
        sketch.jaccard(reference) > minhash.THRESHOLD for sketch in sketches for reference in references
    )


def _time_grading(grade: Callable[[], list[bool]]) -> tuple[float, list[bool]]:
    """Return the best time of three runs, in milliseconds for each generation, and the labels."""
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        labels = grade()
        timings.append(time.perf_counter() - start)
    return 1000 * min(timings) / _GENERATIONS, labels


def _compare(tag: str) -> list[str]:
    rng, (window_size, overlap) = random.Random(0), minhash.WINDOW_AND_OVERLAP[tag]

    def sample_words(count: int) -> list[str]:
        return rng.choices(_VOCABULARY, [1 / rank for rank in range(1, len(_VOCABULARY) + 1)], k=count)

    reference_words = sample_words(_SKETCHES[tag] * (window_size - overlap) + overlap)
    references = minhash.compute_hashes_with_sliding_window(
        " ".join(reference_words), window_size, overlap
    )
    # One generation in four copies a part of the reference text.
    starts = [
        rng.randrange(len(reference_words) - _TOKENS) if number % 4 == 0 else None
        for number in range(_GENERATIONS)
    ]
    texts = [
        " ".join(sample_words(_TOKENS) if start is None else reference_words[start : start + _TOKENS])
        for start in starts
    ]

    def grade_ours() -> list[bool]:
        reference = minhash.Reference(minhash.stack_hash_values(references), window_size, overlap)
        return list(map(reference.is_copied_in, texts))

    datasketch_ms, expected = _time_grading(
        lambda: [_label_with_datasketch(text, references, window_size, overlap) for text in texts]
    )
    our_ms, labels = _time_grading(grade_ours)
    same = f"{sum(map(bool.__eq__, labels, expected))} of {len(labels)} ({sum(labels)} copied)"
    return [
        f"{len(references)} {tag} sketches",
        f"{datasketch_ms:.2f}",
        f"{our_ms:.2f}",
        f"{datasketch_ms / our_ms:.1f}",
        same,
    ]


def run() -> None:
    say(
        tabulate(
            map(_compare, _SKETCHES),
            headers=["", "datasketch, ms", "Ours, ms", "Times faster", "Same label"],
        )
    )
