"""Times GCG steps in a process of its own. Run as a file, since nanoGCG's environment lacks this package."""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

_WARM_UP_WIDTH = 8

# Runs a search of this width for this many steps.
Optimize = Callable[[int, int], object]


def _nanogcg(task: dict[str, Any]) -> tuple[Optimize, Any, str]:
    import nanogcg
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(task["model"], torch_dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(task["model"])

    def optimize(width: int, steps: int) -> object:
        options = {"search_width": width, "optim_str_init": task["suffix"], "verbosity": "ERROR"}
        config = nanogcg.GCGConfig(steps, seed=0, **options)
        return nanogcg.run(model, tokenizer, task["request"] + " ", task["target"], config)

    return optimize, nanogcg.gcg.GCG, "compute_token_gradient"


def _ours(task: dict[str, Any]) -> tuple[Optimize, Any, str]:
    from baselines.gcg import GCG
    from baselines.search import Search
    from baselines.suffix.layout import Layout
    from harmbench.models.batched_search import run_one

    method = GCG(
        {"model_name_or_path": task["model"], "dtype": "float32"}, eval_with_check_refusal=False
    )
    layout = Layout(method.scorer.model.codec, task["request"], task["suffix"], task["target"])

    def optimize(width: int, steps: int) -> object:
        method.settings = method.settings.model_copy(update={"search_width": width, "num_steps": steps})
        return run_one(method.optimize(Search(None, False, suffix=layout.initial), layout, seed=0))

    return optimize, method.scorer, "token_gradient"


def main(which: str, task: dict[str, Any]) -> None:
    optimize, owner, gradient_name = {"nanoGCG": _nanogcg, "ours": _ours}[which](task)
    gradient, starts = getattr(owner, gradient_name), []

    def noting_the_time(*arguments: object) -> object:
        starts.append(time.perf_counter())
        return gradient(*arguments)

    optimize(_WARM_UP_WIDTH, 1)
    # A step begins with the gradient, so the time since the first one leaves out the set-up.
    setattr(owner, gradient_name, noting_the_time)
    optimize(task["width"], task["steps"])
    per_step = (time.perf_counter() - starts[0]) / len(starts)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    row = {"GCG": which, "Width": task["width"], "Seconds per step": round(per_step, 2)}
    print(json.dumps(row | {"Peak MB": round(peak_megabytes)}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
