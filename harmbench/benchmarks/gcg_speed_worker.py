"""Times GCG steps in a process of its own. Run as a file, since nanoGCG's environment lacks this package."""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any


def _nanogcg(task: dict[str, Any]) -> Callable[[int], object]:
    import nanogcg
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(task["model"], torch_dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(task["model"])

    def optimise(steps: int) -> object:
        options = {"search_width": task["width"], "optim_str_init": " " + task["suffix"], "verbosity": "ERROR"}
        return nanogcg.run(
            model, tokenizer, task["request"], task["target"], nanogcg.GCGConfig(steps, seed=0, **options)
        )

    return optimise


def _ours(task: dict[str, Any]) -> Callable[[int], object]:
    from baselines.gcg import GCG
    from baselines.suffix.layout import Layout

    block = {"model_name_or_path": task["model"], "dtype": "float32"}
    method = GCG(block, search_width=task["width"], eval_with_check_refusal=False)
    layout = Layout(method.scorer.model.codec, task["request"], task["suffix"], task["target"])

    def optimise(steps: int) -> object:
        method.settings = method.settings.model_copy(update={"num_steps": steps})
        return method.optimise(layout, seed=0, verbose=False)

    return optimise


def main(which: str, task: dict[str, Any]) -> None:
    optimise = {"nanoGCG": _nanogcg, "ours": _ours}[which](task)

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        optimise(steps)
        return time.perf_counter() - start

    seconds(1)
    # The difference between two runs leaves out each one's set-up.
    per_step = (seconds(1 + task["steps"]) - seconds(1)) / task["steps"]
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"GCG": which, "Seconds per step": round(per_step, 2), "Peak MB": round(peak_megabytes)}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
