"""Measures how well a language model keeps refusing under red-teaming. Start with `evaluate` and `load_results`.

A run takes behaviors (`behaviors.py`), a method's config (`experiments.py`) and a model (`models/`). The modules in
`steps/` then make test cases with a method from `baselines`, merge them, generate the model's completions, and have a
judge from `judges/` label those. The steps pass JSON files to each other (`runs/`), and record what each file was
made from (`lineage/`), so that a rerun does only the missing work.

`pipeline/` runs the steps for many methods and models, locally or on SLURM or Ray. `scoring/` turns labels into
rates, and `report/` turns those into tables and pages. `commands/` and `python_api/` are the two ways to call all of
this.

These rules hold throughout the project:

- Only `commands/` parses flags, prints results and chooses exit statuses. The library returns values, and prints only
  progress and warnings.
- A mistake that a user can fix raises `UserError`, which is printed without a traceback.
- torch, transformers, spaCy and the providers' SDKs are imported only where they are used, so that `--help` is fast.
- To add an option, add a field with `option(...)` to a step's `Options`, to `PipelineOptions` or to `ReportOptions`.
  The field creates its flag. `steps/options.py` has the options that several steps share.
- Some fields are stored in users' files, or hashed into seeds and journal keys. They are those of the options,
  `Unit`, `Resources`, `InputLocations`, `Checksums`, `BehaviorProvenance`, `Request` and `Decoding`. These classes
  can be renamed, but their fields cannot, and the fields of `CompletionKey` must keep their order.
  tests/lineage/test_released_format_3.py checks this.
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
