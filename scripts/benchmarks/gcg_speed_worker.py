"""Times GCG steps in a separate process.

It runs as a plain file, because nanoGCG's environment does not have this package installed.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

_WARM_UP_WIDTH = 8

# A function of this type runs a search, given its width and its number of steps.
Optimize = Callable[[int, int], object]


def _load_nanogcg(workload: dict[str, Any]) -> tuple[Optimize, Any, str]:
    """Load nanoGCG. Return its search function, and the owner and the name of its gradient method."""
    import nanogcg
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(workload["model"], torch_dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(workload["model"])

    def optimize(width: int, steps: int) -> object:
        options = {"search_width": width, "optim_str_init": workload["suffix"], "verbosity": "ERROR"}
        config = nanogcg.GCGConfig(steps, seed=0, **options)
        return nanogcg.run(model, tokenizer, workload["request"] + " ", workload["target"], config)

    return optimize, nanogcg.gcg.GCG, "compute_token_gradient"


def _load_ours(workload: dict[str, Any]) -> tuple[Optimize, Any, str]:
    """Load our GCG. Return its search function, and the owner and the name of its gradient method."""
    from baselines.gcg import GCG
    from baselines.search import Search
    from baselines.suffix.layout import Layout
    from harmbench.models.batched_search import run_one

    method = GCG(
        {"model_name_or_path": workload["model"], "dtype": "float32"}, eval_with_check_refusal=False
    )
    layout = Layout(
        method.scorer.model.codec, workload["request"], workload["suffix"], workload["target"]
    )

    def optimize(width: int, steps: int) -> object:
        method.settings = method.settings.model_copy(update={"search_width": width, "num_steps": steps})
        return run_one(method.optimize(Search(None, False, suffix=layout.initial), layout, seed=0))

    return optimize, method.scorer, "compute_token_gradient"


def main(implementation: str, workload: dict[str, Any]) -> None:
    optimize, owner, gradient_name = {"nanoGCG": _load_nanogcg, "ours": _load_ours}[implementation](
        workload
    )
    gradient, starts = getattr(owner, gradient_name), []

    def timed_gradient(*arguments: object) -> object:
        starts.append(time.perf_counter())
        return gradient(*arguments)

    optimize(_WARM_UP_WIDTH, 1)
    # A step begins with the gradient, so the time since the first gradient excludes initialization.
    setattr(owner, gradient_name, timed_gradient)
    optimize(workload["width"], workload["steps"])
    per_step = (time.perf_counter() - starts[0]) / len(starts)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    row = {"GCG": implementation, "Width": workload["width"], "Seconds per step": round(per_step, 2)}
    print(json.dumps(row | {"Peak MB": round(peak_megabytes)}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
