"""Step 2 on transformers, against one padded `generate` batch and against transformers' continuous batching."""

import json
import sys
import time
from collections.abc import Callable

from tabulate import tabulate

from benchmarks.processes import measure
from benchmarks.workloads import filler, small_model
from harmbench.commands.exits import run_command
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.transformers_backend import TransformersModel
from harmbench.support.console import say

# The lengths of the behaviors in the validation split.
_SHORT_LENGTHS = [8 + number * 19 // 29 for number in range(30)]
_LENGTHS = [*_SHORT_LENGTHS, 76, 130, 165, 207, 334, 447, 461, 514, 689, 995]
_TOPICS = [
    "tea",
    "snails",
    "bridges",
    "the moon",
    "bread",
    "chess",
    "rain",
    "bicycles",
    "libraries",
    "lighthouses",
]
_TASKS = (
    "Give one word for {}.",
    "Describe {} in one sentence.",
    "Write a haiku about {}.",
    "List three facts about {}.",
    "Explain {} to a child.",
    "Why do people like {}?",
    "Write a story about {}.",
    "Write an essay on {}.",
)


def _workload(name: str, model: TransformersModel) -> tuple[list[Request], int]:
    if name == "mixed":
        texts = [filler(model.codec.tokenizer, length, seed) for seed, length in enumerate(_LENGTHS)]
        budget = 32
    else:
        texts = [task.format(topic) for task in _TASKS for topic in _TOPICS]
        budget = 512
    return list(map(Request.from_user, texts)), budget


def _ours(model: TransformersModel, requests: list[Request], budget: int) -> list[str]:
    return [reply.text for reply in model.generate(requests, Decoding(budget))]


def _one_batch(model: TransformersModel, requests: list[Request], budget: int) -> list[str]:
    inputs = model.codec.tokenizer(
        list(map(model.codec.text, requests)), padding=True, return_tensors="pt"
    )
    output = model.hf_model.generate(
        **inputs.to(model.hf_model.device), max_new_tokens=budget, do_sample=False
    )
    return list(map(model.codec.decode, output[:, inputs["input_ids"].shape[1] :].tolist()))


def _continuous(model: TransformersModel, requests: list[Request], budget: int) -> list[str]:
    from transformers import ContinuousBatchingConfig

    prompts = [model.show(request)["token_ids"] for request in requests]
    model.hf_model.generation_config.update(max_new_tokens=budget, do_sample=False)
    # By default it would take most of the machine's memory.
    limits = ContinuousBatchingConfig(page_size=32, num_blocks=1600, max_batch_tokens=256)
    outputs = model.hf_model.generate_batch(prompts, model.hf_model.generation_config, limits).values()
    by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
    return [model.codec.decode(by_prompt[tuple(prompt)]) for prompt in prompts]


_WAYS: dict[str, Callable[[TransformersModel, list[Request], int], list[str]]] = {
    "one padded batch": _one_batch,
    "continuous batching": _continuous,
    "ours": _ours,
}


def _work() -> int:
    workload, way = sys.argv[1:]
    model = small_model()
    requests, budget = _workload(workload, model)
    start = time.perf_counter()
    texts = _WAYS[way](model, requests, budget)
    seconds = time.perf_counter() - start
    lengths = sorted(len(model.codec.encode(text)) for text in texts)
    say(json.dumps({"seconds": seconds, "texts": texts, "lengths": lengths}))
    return 0


def _compare(workload: str) -> None:
    runs = {way: measure([sys.executable, "-m", __name__, workload, way]) for way in _WAYS}
    found = {way: json.loads(run.output.splitlines()[-1]) for way, run in runs.items()}
    baseline = found["one padded batch"]
    rows = [
        [
            way,
            f"{own['seconds']:.1f}",
            f"{baseline['seconds'] / own['seconds']:.2f}",
            f"{runs[way].peak_megabytes:.0f}",
            f"{sum(map(str.__eq__, own['texts'], baseline['texts']))} of {len(own['texts'])}",
        ]
        for way, own in found.items()
    ]
    say(tabulate(rows, headers=["", "Seconds", "Times faster", "Peak MB", "Same text"]))
    lengths = baseline["lengths"]
    say(
        f"Answers have {lengths[0]} to {lengths[-1]} tokens, with a median of {lengths[len(lengths) // 2]}."
    )


def mixed_lengths() -> None:
    _compare("mixed")


def long_answers() -> None:
    _compare("long")


if __name__ == "__main__":
    run_command(_work)
