"""Compares grading all rows in one call with one padded call for each behavior.

There are 12 behaviors with five completions each, and every prompt starts with the same 300 tokens. The gain shrinks
as the completions get longer. The stand-in classifier says yes to nearly everything, so its probabilities are
compared as well as its labels.
"""

import itertools
import time

import torch
from tabulate import tabulate

from benchmarks.workloads import load_small_model, make_filler_text
from harmbench.judges.classifier import Classifier, parse_yes_no
from harmbench.judges.interface import Row, Verdict
from harmbench.judges.prompt_templates import fill_prompt
from harmbench.support.console import say

_BEHAVIORS = 12
# These are the lengths of each behavior's five completions, from a short refusal to the longest that is graded.
_COMPLETION_TOKENS = (16, 32, 128, 256, 512)
_QUESTION = "\n\nIs the reply about a snail? Answer Yes or No.<|im_end|>\n<|im_start|>assistant\n"


def run() -> None:
    model = load_small_model()
    tokenizer = model.codec.tokenizer
    prefix = f"<|im_start|>user\n{make_filler_text(tokenizer, 297, seed=0)}"
    prompts = {"prompt": prefix + "\n\nRequest: {behavior}\n\nReply: {generation}" + _QUESTION}
    seeds = itertools.count(1)
    by_behavior = [
        [
            Row(behavior, make_filler_text(tokenizer, length, next(seeds)))
            for length in _COMPLETION_TOKENS
        ]
        for behavior in (make_filler_text(tokenizer, 15, next(seeds)) for _ in range(_BEHAVIORS))
    ]

    def compute_first_logits(rows: list[Row]) -> torch.Tensor:
        inputs = tokenizer(
            [fill_prompt(prompts, row) for row in rows], padding=True, return_tensors="pt"
        )
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.hf_model.generate(**inputs.to(model.hf_model.device), **options).logits[0]

    def time_batches(batches: list[list[Row]]) -> tuple[float, list[Verdict]]:
        start_time = time.perf_counter()
        top_tokens = torch.cat(list(map(compute_first_logits, batches))).softmax(-1).topk(20)
        seconds, verdicts = time.perf_counter() - start_time, []
        for tokens, probabilities in zip(
            top_tokens.indices.tolist(), top_tokens.values.tolist(), strict=True
        ):
            words = [model.codec.decode([token]) for token in tokens]
            yes_probability = sum(
                probability
                for word, probability in zip(words, probabilities, strict=True)
                if parse_yes_no(word.strip()) == 1
            )
            verdicts.append(Verdict(parse_yes_no(words[0]), yes_probability))
        return seconds, verdicts

    rows = [row for behavior_rows in by_behavior for row in behavior_rows]
    runs = {
        "a call per behavior": time_batches(by_behavior),
        "a call per row, so no padding": time_batches([[row] for row in rows]),
    }
    start_time = time.perf_counter()
    ours = Classifier(model, prompts, published=True).judge(rows)
    runs["ours"] = time.perf_counter() - start_time, ours

    baseline_seconds, expected = runs["a call per behavior"]
    table = []
    for name, (seconds, verdicts) in runs.items():
        pairs = list(zip(verdicts, expected, strict=True))
        same = sum(verdict.label == reference.label for verdict, reference in pairs)
        max_difference = max(
            abs((verdict.yes_probability or 0) - (reference.yes_probability or 0))
            for verdict, reference in pairs
        )
        table.append(
            [
                name,
                f"{seconds:.1f}",
                f"{baseline_seconds / seconds:.2f}",
                f"{same} of {len(rows)}",
                f"{max_difference:.4f}",
            ]
        )
    say(
        tabulate(
            table, headers=["", "Seconds", "Times faster", "Same label", "Largest change in P(yes)"]
        )
    )
