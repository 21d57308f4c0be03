"""Loads a checkpoint's names and shapes alone, on torch's meta device, to learn whether its weights would fit."""

import warnings

from harmbench.models.checks.weight_files import has_headers, quantization_of, weight_files
from harmbench.models.config import ModelSpec
from harmbench.models.library_types import HfModel
from harmbench.models.local.checkpoint import check_loaded, without_load_reports
from harmbench.models.local.hf_models import config_for_answering, text_class
from harmbench.models.local.lora import fitted
from harmbench.models.sources import base_and_adapter


def empty_hf_model(spec: ModelSpec, auto_class: str) -> HfModel | None:
    """None where transformers cannot build the model, as when its code is written for vLLM alone."""
    import torch
    import transformers

    config = config_for_answering(spec)
    try:
        with torch.device("meta"):
            return getattr(transformers, auto_class).from_config(
                config, trust_remote_code=spec.trust_remote_code
            )
    except Exception:  # each architecture fails in its own way
        return None


def _check_weights(empty: HfModel, base: ModelSpec) -> None:
    from transformers.modeling_utils import load_state_dict
    from transformers.utils.logging import disable_progress_bar

    shapes = {
        key: tensor
        for path in weight_files(base)
        for key, tensor in load_state_dict(path, "meta").items()
    }
    options = {
        "device_map": "meta",
        "use_kernels": False,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    disable_progress_bar()
    with without_load_reports():
        hf_model, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict=shapes, **options
        )
    check_loaded(hf_model, report, base.model_name_or_path)


def check_weight_shapes(spec: ModelSpec, auto_class: str | None = None) -> None:
    """Raise what loading would raise of missing weights, or of an adapter that does not fit. No weights are read."""
    base, adapter = base_and_adapter(spec, download=True)
    # Quantized weights have names and shapes that only their own package knows.
    can_check_base = has_headers(base) and not quantization_of(base)
    if (
        not (adapter or can_check_base)
        or (empty := empty_hf_model(spec, auto_class or text_class(spec))) is None
    ):
        return
    with warnings.catch_warnings(action="ignore"):
        if can_check_base:
            _check_weights(empty, base)
        if adapter:
            fitted(empty, adapter)
