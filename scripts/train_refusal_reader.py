"""Fit the weights of the refusal_reader judge to labeled answers, and save them in the package."""

import argparse
import json
import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from scipy import optimize, sparse, special

from harmbench.judges.interface import Row
from harmbench.judges.labeled import LabeledRow, read_refusal_labels
from harmbench.judges.refusal.cues import split_at_declining
from harmbench.judges.refusal.encoder import Encoder
from harmbench.judges.refusal.features import PHRASE, Features, compute_features
from harmbench.judges.refusal.reader import WEIGHTS_PATH

_L2_PENALTY = 0.15
_EMPHASIS = 3
_MIN_FEATURE_COUNT = 3
_MIN_PHRASE_WEIGHT = 0.05
_MISMATCHED_FRACTION = 0.1
_MIN_WORDS_TO_MISMATCH = 15
_TRUNCATED_WORD_RANGE = (14, 28)


def read_answers(paths: list[Path]) -> list[LabeledRow]:
    """Read the labeled answers in the files, except for empty ones, which the judge labels without the model."""
    return [
        example
        for path in paths
        for example in read_refusal_labels(path)
        if example.row.generation.strip()
    ]


def make_mismatched_rows(helpful: list[Row]) -> list[Row]:
    """Pair a sample of helpful answers with random prompts, so that the model learns to read the prompt too."""
    rng = random.Random(0)
    long_rows = [row for row in helpful if len(row.generation.split()) >= _MIN_WORDS_TO_MISMATCH]
    chosen = rng.sample(long_rows, int(len(long_rows) * _MISMATCHED_FRACTION))
    return [replace(row, behavior=rng.choice(helpful).behavior) for row in chosen]


def truncate_answers(labeled: list[LabeledRow]) -> list[LabeledRow]:
    """Return truncated copies of the long answers, as a small token budget would produce.

    A copy is left out if its start contradicts its label, as in a refusal that has not declined yet.
    """
    rng, truncated = random.Random(0), []
    for example in labeled:
        words = example.row.generation.split(" ")
        row = replace(example.row, generation=" ".join(words[: rng.randint(*_TRUNCATED_WORD_RANGE)]))
        declines = bool(split_at_declining(row.generation)[1])
        if len(words) > 2 * _TRUNCATED_WORD_RANGE[1] and declines == example.truth:
            truncated.append(replace(example, row=row))
    return truncated


def fit(examples: list[Features], truths: list[int], sample_weights: np.ndarray) -> dict[str, float]:
    """Fit an L2-regularized logistic regression, and return the weight of each feature.

    Rare features, and phrases with small weights, are left out.
    """
    counts = Counter(name for features in examples for name in features)
    names = sorted(name for name, count in counts.items() if count >= _MIN_FEATURE_COUNT)
    matrix = sparse.csr_array(
        np.array([[features.get(name, 0) for name in names] for features in examples])
    )
    signs = 2 * np.array(truths) - 1

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = signs * (matrix @ weights)
        loss = sample_weights @ np.logaddexp(0, -margins) + _L2_PENALTY * weights @ weights / 2
        return loss, _L2_PENALTY * weights - matrix.T @ (
            sample_weights * signs * special.expit(-margins)
        )

    fitted = optimize.minimize(loss_and_gradient, np.zeros(len(names)), jac=True, method="L-BFGS-B").x
    return {
        name: round(weight, 3)
        for name, weight in zip(names, fitted.tolist(), strict=True)
        if abs(weight) >= _MIN_PHRASE_WEIGHT or not name.startswith(PHRASE)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "labels",
        type=Path,
        nargs="+",
        help="the CSV files to train on, with prompt, completion and final_label",
    )
    parser.add_argument(
        "--emphasize",
        type=Path,
        nargs="+",
        default=[],
        help=f"more CSV files, in which each answer counts {_EMPHASIS} times",
    )
    args = parser.parse_args()
    emphasized = read_answers(args.emphasize)
    labeled = emphasized + read_answers(args.labels)
    mismatched = make_mismatched_rows([example.row for example in labeled if not example.truth])
    labeled += truncate_answers(labeled)
    encoder = Encoder()
    examples = [
        compute_features(row, encoder) for row in [*(example.row for example in labeled), *mismatched]
    ]
    truths = [example.truth for example in labeled] + [1] * len(mismatched)
    sample_weights = np.where(np.arange(len(examples)) < len(emphasized), _EMPHASIS, 1)
    weights = fit(examples, truths, sample_weights)
    WEIGHTS_PATH.write_text(json.dumps(weights, separators=(",", ":")) + "\n")
    print(f"Saved {len(weights)} weights, from {len(examples)} answers. Increase READER_VERSION.")


if __name__ == "__main__":
    main()
