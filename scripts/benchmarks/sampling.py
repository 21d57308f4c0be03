"""Measures sampling several answers to a prompt, and the speed of the refusal judge."""

import time
from dataclasses import replace

from tabulate import tabulate

from benchmarks.workloads import load_small_model, make_filler_text
from harmbench.judges.labeled import read_refusal_labels
from harmbench.judges.refusal.reader import RefusalReader
from harmbench.locations import DEMO_DATA
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.transformers_backend import TransformersModel
from harmbench.support.console import say

_SAMPLES = 8
_LENGTHS = (334, 447, 514, 689, 995)


def run_samples() -> None:
    """Compare eight samples of long prompts in one run with eight runs of one sample each."""
    model, tokens_read = load_small_model(), []
    model.hf_model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: tokens_read.append(inputs[0].numel())
    )
    prompts = [
        Request.from_user(make_filler_text(model.codec.tokenizer, length, seed))
        for seed, length in enumerate(_LENGTHS)
    ]
    by_run = [[replace(prompt, seed=sample) for prompt in prompts] for sample in range(_SAMPLES)]
    schedules = {"eight runs": by_run, "one run": [[request for run in by_run for request in run]]}
    rows, texts = [], []
    for name, runs in schedules.items():
        tokens_read.clear()
        start = time.perf_counter()
        # Each run gets a model object of its own. It shares the weights, but not the prompts that have been read.
        replies = (
            TransformersModel(model.spec).generate(run, Decoding(32, temperature=0.7)) for run in runs
        )
        texts.append([reply.text for run_replies in replies for reply in run_replies])
        rows.append([name, time.perf_counter() - start, sum(tokens_read)])
    say(tabulate(rows, headers=["", "Seconds", "Tokens computed"], floatfmt=".1f"))
    say(f"{sum(map(str.__eq__, *texts))} of {len(texts[0])} samples have the same text both ways.")


def run_refusal_judge() -> None:
    """Measure how many English answers the default refusal judge labels in a second."""
    rows = [
        example.row
        for example in read_refusal_labels(DEMO_DATA.parent / "refusal/test.csv")
        if example.record["language"] == "en"
    ]
    start = time.perf_counter()
    RefusalReader().judge(rows)
    say(f"{len(rows) / (time.perf_counter() - start):.0f} answers a second, loading included")
