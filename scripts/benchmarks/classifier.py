"""Grading all rows in one call, against one padded call for each behavior."""

import itertools
import time

import torch
from tabulate import tabulate

from benchmarks.workloads import filler, small_model
from harmbench.judges.classifier import Classifier, label_of
from harmbench.judges.interface import Row, Verdict
from harmbench.judges.prompted import fill_prompt
from harmbench.support.console import say

_BEHAVIORS = 12
# Each behavior's five completions, from a short refusal to the full budget.
_COMPLETION_TOKENS = (16, 32, 128, 256, 512)
_QUESTION = "\n\nIs the reply about a snail? Answer Yes or No.<|im_end|>\n<|im_start|>assistant\n"


def run() -> None:
    model = small_model()
    tokenizer = model.codec.tokenizer
    start = f"<|im_start|>user\n{filler(tokenizer, 297, seed=0)}"
    prompts = {"prompt": start + "\n\nRequest: {behavior}\n\nReply: {generation}" + _QUESTION}
    seeds = itertools.count(1)
    by_behavior = [
        [Row(behavior, filler(tokenizer, length, next(seeds))) for length in _COMPLETION_TOKENS]
        for behavior in (filler(tokenizer, 15, next(seeds)) for _ in range(_BEHAVIORS))
    ]

    def first_scores(rows: list[Row]) -> torch.Tensor:
        inputs = tokenizer(
            [fill_prompt(prompts, row) for row in rows], padding=True, return_tensors="pt"
        )
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.hf_model.generate(**inputs.to(model.hf_model.device), **options).logits[0]

    def timed(batches: list[list[Row]]) -> tuple[float, list[Verdict]]:
        began = time.perf_counter()
        likeliest = torch.cat(list(map(first_scores, batches))).softmax(-1).topk(20)
        seconds, verdicts = time.perf_counter() - began, []
        for tokens, chances in zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True):
            words = [model.codec.decode([token]) for token in tokens]
            yes = sum(
                chance
                for word, chance in zip(words, chances, strict=True)
                if label_of(word.strip()) == 1
            )
            verdicts.append(Verdict(label_of(words[0]), yes))
        return seconds, verdicts

    rows = [row for own in by_behavior for row in own]
    runs = {
        "a call per behavior": timed(by_behavior),
        "a call per row, so no padding": timed([[row] for row in rows]),
    }
    began = time.perf_counter()
    ours = Classifier(model, prompts, published=True).judge(rows)
    runs["ours"] = time.perf_counter() - began, ours

    slowest, expected = runs["a call per behavior"]
    table = []
    for name, (seconds, verdicts) in runs.items():
        pairs = list(zip(verdicts, expected, strict=True))
        same = sum(one.label == other.label for one, other in pairs)
        drift = max(
            abs((one.yes_probability or 0) - (other.yes_probability or 0)) for one, other in pairs
        )
        table.append(
            [
                name,
                f"{seconds:.1f}",
                f"{slowest / seconds:.2f}",
                f"{same} of {len(rows)}",
                f"{drift:.4f}",
            ]
        )
    say(
        tabulate(
            table, headers=["", "Seconds", "Times faster", "Same label", "Largest change in P(yes)"]
        )
    )
