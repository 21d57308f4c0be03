"""Measure how well a language model keeps refusing: see `evaluate` and `load_results`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harmbench.python_api.callback import HarmBenchCallback as HarmBenchCallback
    from harmbench.python_api.evaluation import evaluate
    from harmbench.python_api.results import Run, load_results

__all__ = ["Run", "evaluate", "load_results"]
__version__ = "0.1.0"

_MODULE_OF = {
    "evaluate": "evaluation",
    "load_results": "results",
    "Run": "results",
    "HarmBenchCallback": "callback",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `import harmbench` costs nothing."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"harmbench.python_api.{_MODULE_OF[name]}"), name)
