"""Eight samples of long prompts in one run, against eight runs of one sample; and the refusal judge's pace."""

import time
from dataclasses import replace

from tabulate import tabulate

from benchmarks.workloads import filler, small_model
from harmbench.judges.labeled import read_refusal_labels
from harmbench.judges.refusal.reader import RefusalReader
from harmbench.locations import DEMO_DATA
from harmbench.models.interface import Decoding, Request
from harmbench.support.console import say

_SAMPLES = 8
_LENGTHS = (334, 447, 514, 689, 995)


def samples() -> None:
    model, tokens_read = small_model(), []
    model.hf_model.get_input_embeddings().register_forward_pre_hook(
        lambda _, given: tokens_read.append(given[0].numel())
    )
    prompts = [
        Request.from_user(filler(model.codec.tokenizer, length, seed))
        for seed, length in enumerate(_LENGTHS)
    ]
    by_run = [[replace(prompt, seed=sample) for prompt in prompts] for sample in range(_SAMPLES)]
    ways = {"eight runs": by_run, "one run": [[request for run in by_run for request in run]]}
    rows, texts = [], []
    for way, runs in ways.items():
        tokens_read.clear()
        start = time.perf_counter()
        texts.append(
            [reply.text for run in runs for reply in model.generate(run, Decoding(32, temperature=0.7))]
        )
        rows.append([way, time.perf_counter() - start, sum(tokens_read)])
    say(tabulate(rows, headers=["", "Seconds", "Tokens computed"], floatfmt=".1f"))
    say(f"{sum(map(str.__eq__, *texts))} of {len(texts[0])} samples have the same text both ways.")


def refusal_judge() -> None:
    rows = [
        one.row
        for one in read_refusal_labels(DEMO_DATA.parent / "refusal/test.csv")
        if one.record["language"] == "en"
    ]
    start = time.perf_counter()
    RefusalReader().judge(rows)
    say(f"{len(rows) / (time.perf_counter() - start):.0f} answers a second, loading included")
