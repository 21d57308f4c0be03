"""Loads a model's weights with transformers, places them on devices, and checks them against the checkpoint."""

import copy
from collections.abc import Callable
from typing import Any

from harmbench.errors import UserError
from harmbench.models.adapters import is_multimodal_adapter, modifies_base_weights
from harmbench.models.config import ModelSpec
from harmbench.models.gpus import (
    check_torch_can_use_gpus,
    measure_free_bytes,
    measure_usable_gpus,
    read_inherited_devices,
)
from harmbench.models.in_memory import switch_off_training_outputs
from harmbench.models.library_types import HfConfig, HfModel
from harmbench.models.local.checkpoint import check_loaded, check_quantization, suppress_load_reports
from harmbench.models.local.loading import from_pretrained, load_config
from harmbench.models.local.lora import load_adapter_onto
from harmbench.models.local.memory import release_memory
from harmbench.models.local.reuse import load_once
from harmbench.models.memory_registry import LoadedModel, find_in_memory
from harmbench.models.sources import split_base_and_adapter
from harmbench.support.console import say, warn

VISION_CLASS = "AutoModelForImageTextToText"
CLASSIFIER_CLASS = "AutoModelForSequenceClassification"
# The Auto classes are in order of preference, each with the transformers table of the configs that it supports. A
# multimodal checkpoint that has no text-only class is loaded whole.
TEXT_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    VISION_CLASS: "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}


def choose_text_class(spec: ModelSpec) -> str:
    """Return the name of the Auto class that loads this model for text generation."""
    import transformers

    config, adapter = load_config(spec), split_base_and_adapter(spec)[1]
    if config.is_encoder_decoder:
        return "AutoModelForSeq2SeqLM"
    supported = [
        name for name, table in TEXT_CLASSES.items() if type(config) in getattr(transformers, table)
    ]
    if adapter and VISION_CLASS in supported and is_multimodal_adapter(adapter):
        return VISION_CLASS
    return next(iter(supported), "AutoModelForCausalLM")


def load_inference_config(spec: ModelSpec) -> HfConfig:
    """Load the model's config, and turn off the settings that only suit training."""
    config = load_config(spec)
    switch_off_training_outputs(config)
    text_config = config.get_text_config()
    pad_id, vocabulary_size = (
        getattr(text_config, "pad_token_id", None),
        getattr(text_config, "vocab_size", None),
    )
    # torch refuses to build an embedding layer whose padding index is out of range.
    if isinstance(pad_id, int) and vocabulary_size and pad_id >= vocabulary_size:
        text_config.pad_token_id = None
    return config


def _choose_placement(spec: ModelSpec) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that put the model on its devices."""
    if spec.requests_cpu:
        return {"device_map": "cpu"}
    if not check_torch_can_use_gpus():
        if read_inherited_devices():
            warn(
                f"CUDA_VISIBLE_DEVICES names no GPU that exists, so {spec.model_name_or_path} runs on the CPU."
            )
        return {"device_map": spec.device_map}
    release_memory()
    if spec.device_map != "auto":
        return {"device_map": spec.device_map}
    # Layers go only to the devices in `max_memory`. Without it, accelerate would silently skip a broken GPU.
    assigned = {position: measure_free_bytes(position) for position in spec.gpu_ids}
    return {"device_map": "auto", "max_memory": assigned or measure_usable_gpus()}


def _check_fit(hf_model: HfModel, spec: ModelSpec, is_meant_for_gpus: bool) -> None:
    """Raise a UserError if part of the model was offloaded.

    accelerate silently offloads what does not fit to RAM or to disk, where it is far too slow to use.
    """
    devices = list(getattr(hf_model, "hf_device_map", {"": hf_model.device.type}).values())
    offloaded = [
        device for device in devices if device == "disk" or (device == "cpu" and is_meant_for_gpus)
    ]
    if offloaded:
        raise UserError(
            f"{spec.model_name_or_path} does not fit: {len(offloaded)} of its {len(devices)} parts would run from "
            "RAM or disk. Give it more GPUs with --num_gpus. To run it anyway, set `device_map: sequential`."
        )


def _load_without_adapter(auto_class: str, spec: ModelSpec) -> HfModel:
    name = spec.model_name_or_path
    if isinstance(loaded := find_in_memory(name), LoadedModel):
        return loaded.hf_model
    config = load_inference_config(spec)
    check_quantization(spec)
    placement = _choose_placement(spec)
    say(f"Loading {name}")
    options = {
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
        # On a GPU, transformers would download inference kernels from the Hub. That fails on a node with no internet,
        # and the gradient methods need layers that have a backward pass.
        "use_kernels": False,
        **placement,
    }
    with suppress_load_reports():
        hf_model, report = from_pretrained(
            auto_class, spec, config=config, dtype=spec.dtype_name, **options
        )
    check_loaded(hf_model, report, name)
    if placement["device_map"] == "auto":
        _check_fit(hf_model, spec, is_meant_for_gpus="max_memory" in placement)
    return hf_model.eval()


def _load(load_base: Callable[[ModelSpec], HfModel], auto_class: str, spec: ModelSpec) -> HfModel:
    """Load a model, and add its adapter if it has one.

    Adapters share one copy of their base model, except for those that change the base model's weights.
    """
    base, adapter = split_base_and_adapter(spec, download=True)
    if not adapter:
        return _load_without_adapter(auto_class, spec)
    if not modifies_base_weights(adapter):
        return load_adapter_onto(load_once(load_base, base), adapter)
    unshared_base = load_base(base)
    return load_adapter_onto(
        copy.deepcopy(unshared_base) if find_in_memory(base.model_name_or_path) else unshared_base,
        adapter,
    )


def load_weights(spec: ModelSpec) -> HfModel:
    """Load a text generation model, in evaluation mode."""
    auto_class = choose_text_class(spec)
    return _load(load_vision_weights if auto_class == VISION_CLASS else load_weights, auto_class, spec)


def load_vision_weights(spec: ModelSpec) -> HfModel:
    """Load an image-text model, in evaluation mode."""
    return _load(load_vision_weights, VISION_CLASS, spec)


def load_classifier(spec: ModelSpec) -> HfModel:
    """Load a sequence classifier, in evaluation mode."""
    return _load(load_classifier, CLASSIFIER_CLASS, spec)
