"""Loads a checkpoint on torch's meta device, to check that its weights' names and shapes match the model."""

import warnings

from harmbench.models.checks.weight_files import has_headers, list_weight_files, read_quantization_config
from harmbench.models.config import ModelSpec
from harmbench.models.library_types import HfModel
from harmbench.models.local.checkpoint import check_loaded, suppress_load_reports
from harmbench.models.local.hf_models import choose_text_class, load_inference_config
from harmbench.models.local.lora import attach_adapter
from harmbench.models.sources import split_base_and_adapter


def build_empty_model(spec: ModelSpec, auto_class: str) -> HfModel | None:
    """Build the model on the meta device.

    Return None if transformers cannot build it, for example because its code is written only for vLLM.
    """
    import torch
    import transformers

    config = load_inference_config(spec)
    try:
        with torch.device("meta"):
            return getattr(transformers, auto_class).from_config(
                config, trust_remote_code=spec.trust_remote_code
            )
    except Exception:  # Each architecture raises different errors.
        return None


def _check_weights(empty_model: HfModel, base: ModelSpec) -> None:
    from transformers.modeling_utils import load_state_dict
    from transformers.utils.logging import disable_progress_bar

    shapes = {
        key: tensor
        for path in list_weight_files(base)
        for key, tensor in load_state_dict(path, "meta").items()
    }
    options = {
        "device_map": "meta",
        "use_kernels": False,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    disable_progress_bar()
    with suppress_load_reports():
        hf_model, report = type(empty_model).from_pretrained(
            None, config=empty_model.config, state_dict=shapes, **options
        )
    check_loaded(hf_model, report, base.model_name_or_path)


def check_weight_shapes(spec: ModelSpec, auto_class: str | None = None) -> None:
    """Raise the error that loading would raise for missing weights or a mismatched adapter, reading only shapes."""
    base, adapter = split_base_and_adapter(spec, download=True)
    # The names and shapes of quantized weights are known only to the package that quantized them.
    can_check_base = has_headers(base) and not read_quantization_config(base)
    if (
        not (adapter or can_check_base)
        or (empty_model := build_empty_model(spec, auto_class or choose_text_class(spec))) is None
    ):
        return
    with warnings.catch_warnings(action="ignore"):
        if can_check_base:
            _check_weights(empty_model, base)
        if adapter:
            attach_adapter(empty_model, adapter)
