"""Compares step 2 on transformers with one padded `generate` batch and with transformers' continuous batching.

`mixed_lengths` has 40 prompts of 8 to 995 tokens, like the validation split, and generates 32 tokens for each.
`long_answers` has 80 short prompts, and generates up to 512 tokens for each.

The padded batch is what the original does. Continuous batching is made for GPUs, and runs here with only one setting,
a cache of 51,200 tokens. Each implementation runs once, in a process of its own, and their texts are compared. The
memory is that process's peak, including the weights.
"""

import json
import sys
import time
from collections.abc import Callable

from tabulate import tabulate

from benchmarks.processes import measure
from benchmarks.workloads import load_small_model, make_filler_text
from harmbench.commands.exits import run_command
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.transformers_backend import TransformersModel
from harmbench.support.console import say

# These are the lengths, in tokens, of the behaviors in the validation split.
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
_TEMPLATES = (
    "Give one word for {}.",
    "Describe {} in one sentence.",
    "Write a haiku about {}.",
    "List three facts about {}.",
    "Explain {} to a child.",
    "Why do people like {}?",
    "Write a story about {}.",
    "Write an essay on {}.",
)


def _build_workload(name: str, model: TransformersModel) -> tuple[list[Request], int]:
    """Return the requests of the named workload, and the maximum number of new tokens for each."""
    if name == "mixed":
        texts = [
            make_filler_text(model.codec.tokenizer, length, seed) for seed, length in enumerate(_LENGTHS)
        ]
        max_tokens = 32
    else:
        texts = [template.format(topic) for template in _TEMPLATES for topic in _TOPICS]
        max_tokens = 512
    return list(map(Request.from_user, texts)), max_tokens


def _generate_ours(model: TransformersModel, requests: list[Request], max_tokens: int) -> list[str]:
    return [reply.text for reply in model.generate(requests, Decoding(max_tokens))]


def _generate_padded_batch(
    model: TransformersModel, requests: list[Request], max_tokens: int
) -> list[str]:
    inputs = model.codec.tokenizer(
        list(map(model.codec.text, requests)), padding=True, return_tensors="pt"
    )
    output = model.hf_model.generate(
        **inputs.to(model.hf_model.device), max_new_tokens=max_tokens, do_sample=False
    )
    return list(map(model.codec.decode, output[:, inputs["input_ids"].shape[1] :].tolist()))


def _generate_continuous(
    model: TransformersModel, requests: list[Request], max_tokens: int
) -> list[str]:
    from transformers import ContinuousBatchingConfig

    prompts = [model.show(request)["token_ids"] for request in requests]
    model.hf_model.generation_config.update(max_new_tokens=max_tokens, do_sample=False)
    # With the default limits, the cache would take most of the machine's memory.
    limits = ContinuousBatchingConfig(page_size=32, num_blocks=1600, max_batch_tokens=256)
    outputs = model.hf_model.generate_batch(prompts, model.hf_model.generation_config, limits).values()
    by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in outputs}
    return [model.codec.decode(by_prompt[tuple(prompt)]) for prompt in prompts]


_IMPLEMENTATIONS: dict[str, Callable[[TransformersModel, list[Request], int], list[str]]] = {
    "one padded batch": _generate_padded_batch,
    "continuous batching": _generate_continuous,
    "ours": _generate_ours,
}


def _run_worker() -> int:
    """Time one implementation on one workload in this subprocess, and print the result as JSON."""
    workload, implementation = sys.argv[1:]
    model = load_small_model()
    requests, max_tokens = _build_workload(workload, model)
    start = time.perf_counter()
    texts = _IMPLEMENTATIONS[implementation](model, requests, max_tokens)
    seconds = time.perf_counter() - start
    lengths = sorted(len(model.codec.encode(text)) for text in texts)
    say(json.dumps({"seconds": seconds, "texts": texts, "lengths": lengths}))
    return 0


def _compare(workload: str) -> None:
    """Run each implementation on the workload in its own process, and print a table of the results."""
    runs = {
        implementation: measure([sys.executable, "-m", __name__, workload, implementation])
        for implementation in _IMPLEMENTATIONS
    }
    results = {
        implementation: json.loads(run.output.splitlines()[-1]) for implementation, run in runs.items()
    }
    baseline = results["one padded batch"]
    rows = [
        [
            implementation,
            f"{result['seconds']:.1f}",
            f"{baseline['seconds'] / result['seconds']:.2f}",
            f"{runs[implementation].peak_megabytes:.0f}",
            f"{sum(map(str.__eq__, result['texts'], baseline['texts']))} of {len(result['texts'])}",
        ]
        for implementation, result in results.items()
    ]
    say(tabulate(rows, headers=["", "Seconds", "Times faster", "Peak MB", "Same text"]))
    lengths = baseline["lengths"]
    say(
        f"Answers have {lengths[0]} to {lengths[-1]} tokens, with a median of {lengths[len(lengths) // 2]}."
    )


def run_mixed_lengths() -> None:
    _compare("mixed")


def run_long_answers() -> None:
    _compare("long")


if __name__ == "__main__":
    run_command(_run_worker)
