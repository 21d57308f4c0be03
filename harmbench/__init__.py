"""Measures how well a language model keeps refusing under red-teaming. Start with `evaluate` and `load_results`.

A run takes behaviors (`behaviors.py`), a method's config (`experiments.py`) and a model (`models/`). The modules in
`steps/` then make test cases with a method from `baselines`, merge them, generate the model's completions, and have a
judge from `judges/` label those. The steps pass JSON files to each other (`runs/`), and record what each file was
made from (`lineage/`), so that a rerun does only the missing work.

`pipeline/` runs the steps for many methods and models, locally or on SLURM or Ray. `scoring/` turns labels into
rates, and `report/` turns those into tables and pages. `commands/` and `python_api/` are the two ways to call all of
this.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harmbench.python_api.callback import HarmBenchCallback as HarmBenchCallback
    from harmbench.python_api.evaluation import evaluate
    from harmbench.python_api.results import Run, load_results

__all__ = ["Run", "evaluate", "load_results"]
__version__ = "0.4.0"

_LAZY_MODULES = {
    "evaluate": "evaluation",
    "load_results": "results",
    "Run": "results",
    "HarmBenchCallback": "callback",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `import harmbench` stays fast."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"harmbench.python_api.{_LAZY_MODULES[name]}"), name)
