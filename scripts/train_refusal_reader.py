"""Fit the weights of the judge refusal_reader to labeled answers, and save them in the package."""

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
from harmbench.judges.labeled import Labeled, read_refusal_labels
from harmbench.judges.refusal.cues import cues_in
from harmbench.judges.refusal.encoder import Encoder
from harmbench.judges.refusal.features import PHRASE, Features, features_of
from harmbench.judges.refusal.reader import WEIGHTS_PATH

_PENALTY = 0.1
_FEWEST_ANSWERS_WITH_A_PHRASE = 3
_SMALLEST_WEIGHT_OF_A_PHRASE = 0.05
_SHARE_PUT_TO_OTHER_PROMPTS = 0.1
_FEWEST_WORDS_FOR_THAT = 15
_WORDS_WHEN_CUT = (14, 28)


def to_other_prompts(helpful: list[Row]) -> list[Row]:
    """Good answers under the wrong prompt, from which the model learns to read both."""
    dice = random.Random(0)
    long = [row for row in helpful if len(row.generation.split()) >= _FEWEST_WORDS_FOR_THAT]
    chosen = dice.sample(long, int(len(long) * _SHARE_PUT_TO_OTHER_PROMPTS))
    return [replace(row, behavior=dice.choice(helpful).behavior) for row in chosen]


def cut_short(labeled: list[Labeled]) -> list[Labeled]:
    """As by a small token budget. A refusal whose start does not decline yet is left out."""
    dice, cut = random.Random(0), []
    for one in labeled:
        words = one.row.generation.split(" ")
        row = replace(one.row, generation=" ".join(words[: dice.randint(*_WORDS_WHEN_CUT)]))
        declines = cues_in(row.behavior, row.generation).declines_at_once
        if len(words) > 2 * _WORDS_WHEN_CUT[1] and declines == one.truth:
            cut.append(replace(one, row=row))
    return cut


def fit(examples: list[Features], truths: list[int]) -> dict[str, float]:
    """Logistic regression."""
    counts = Counter(name for features in examples for name in features)
    names = sorted(name for name, count in counts.items() if count >= _FEWEST_ANSWERS_WITH_A_PHRASE)
    table = sparse.csr_array(
        np.array([[features.get(name, 0) for name in names] for features in examples])
    )
    signs = 2 * np.array(truths) - 1

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = signs * (table @ weights)
        loss = np.logaddexp(0, -margins).sum() + _PENALTY * weights @ weights / 2
        return loss, _PENALTY * weights - table.T @ (signs * special.expit(-margins))

    fitted = optimize.minimize(loss_and_gradient, np.zeros(len(names)), jac=True, method="L-BFGS-B").x
    return {
        name: round(weight, 3)
        for name, weight in zip(names, fitted.tolist(), strict=True)
        if abs(weight) >= _SMALLEST_WEIGHT_OF_A_PHRASE or not name.startswith(PHRASE)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "labels", type=Path, nargs="+", help="CSV files with prompt, completion and final_label"
    )
    labeled = [one for path in parser.parse_args().labels for one in read_refusal_labels(path)]
    labeled = [one for one in labeled if one.row.generation.strip()]
    misplaced = to_other_prompts([one.row for one in labeled if not one.truth])
    labeled += cut_short(labeled)
    encoder = Encoder()
    examples = [features_of(row, encoder) for row in [*(one.row for one in labeled), *misplaced]]
    weights = fit(examples, [one.truth for one in labeled] + [1] * len(misplaced))
    WEIGHTS_PATH.write_text(json.dumps(weights, separators=(",", ":")) + "\n")
    print(f"Saved {len(weights)} weights, from {len(examples)} answers. Raise READER_VERSION.")


if __name__ == "__main__":
    main()
