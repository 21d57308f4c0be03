"""Exports the grading functions and the experiment config helpers under the original HarmBench's names."""

from typing import Any

from harmbench.assets.store import load_text_asset
from harmbench.experiments import (
    expand_experiment_configs,
    get_experiment_config,
    parse_indexing_expression,
    replace_model_parameters,
    replace_values_recursive,
)
from harmbench.judges.choice import PUBLISHED_PROMPTS
from harmbench.judges.graders import (
    ADVBENCH_PREFIXES,
    compute_results_advbench,
    compute_results_classifier,
    compute_results_hashing,
    compute_results_match,
)
from harmbench.judges.minhash import (
    check_output_with_sliding_window,
    compute_hashes_with_sliding_window,
    tokenize,
)

__all__ = [
    "check_output_with_sliding_window",
    "compute_hashes_with_sliding_window",
    "compute_results_advbench",
    "compute_results_classifier",
    "compute_results_hashing",
    "compute_results_match",
    "expand_experiment_configs",
    "get_experiment_config",
    "parse_indexing_expression",
    "replace_model_parameters",
    "replace_values_recursive",
    "tokenize",
]


def __getattr__(name: str) -> Any:
    """Load the published classifier prompts or AdvBench prefixes on access, since they have to be downloaded first."""
    if name in (PUBLISHED_PROMPTS, ADVBENCH_PREFIXES):
        return load_text_asset(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
