"""Loads a model's weights with transformers, and holds them to be the checkpoint's own."""

import copy
from collections.abc import Callable
from typing import Any

from harmbench.errors import UserError
from harmbench.models.adapters import is_of_a_whole_multimodal_model, rewrites_its_base
from harmbench.models.config import ModelSpec
from harmbench.models.gpus import (
    check_torch_can_use_gpus,
    free_bytes,
    free_bytes_of_usable_gpus,
    inherited_devices,
)
from harmbench.models.in_memory import switch_off_training_outputs
from harmbench.models.library_types import HfConfig, HfModel
from harmbench.models.local.checkpoint import check_loaded, check_quantization, without_load_reports
from harmbench.models.local.loading import from_pretrained, load_config
from harmbench.models.local.lora import with_adapter
from harmbench.models.local.memory import give_memory_back
from harmbench.models.local.reuse import load_once
from harmbench.models.memory_registry import Loaded, find_in_memory
from harmbench.models.sources import base_and_adapter
from harmbench.support.console import say, warn

VISION_CLASS = "AutoModelForImageTextToText"
CLASSIFIER_CLASS = "AutoModelForSequenceClassification"
# In order of preference. A multimodal checkpoint that has no class for its text alone loads whole.
TEXT_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    VISION_CLASS: "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}


def text_class(spec: ModelSpec) -> str:
    """The name of the Auto class that loads this model to answer text."""
    import transformers

    config, adapter = load_config(spec), base_and_adapter(spec)[1]
    if config.is_encoder_decoder:
        return "AutoModelForSeq2SeqLM"
    fitting = [
        name for name, table in TEXT_CLASSES.items() if type(config) in getattr(transformers, table)
    ]
    if adapter and VISION_CLASS in fitting and is_of_a_whole_multimodal_model(adapter):
        return VISION_CLASS
    return next(iter(fitting), "AutoModelForCausalLM")


def config_for_answering(spec: ModelSpec) -> HfConfig:
    """The model's config, without what only suits training."""
    config = load_config(spec)
    switch_off_training_outputs(config)
    text = config.get_text_config()
    pad_id, rows = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", None)
    if isinstance(pad_id, int) and rows and pad_id >= rows:  # torch would refuse to build the embeddings
        text.pad_token_id = None
    return config


def _placement(spec: ModelSpec) -> dict[str, Any]:
    if spec.asks_for_the_cpu:
        return {"device_map": "cpu"}
    if not check_torch_can_use_gpus():
        if inherited_devices():
            warn(
                f"CUDA_VISIBLE_DEVICES names no GPU that exists, so {spec.model_name_or_path} runs on the CPU."
            )
        return {"device_map": spec.device_map}
    give_memory_back()
    if spec.device_map != "auto":
        return {"device_map": spec.device_map}
    # The layers go only to devices that have an allowance. Left to itself, accelerate passes over a bad card.
    assigned = {position: free_bytes(position) for position in spec.gpu_ids}
    return {"device_map": "auto", "max_memory": assigned or free_bytes_of_usable_gpus()}


def _check_fit(hf_model: HfModel, spec: ModelSpec, is_meant_for_gpus: bool) -> None:
    """accelerate quietly puts what does not fit in RAM or on disk, where it is far too slow to use."""
    places = list(getattr(hf_model, "hf_device_map", {"": hf_model.device.type}).values())
    overflow = [place for place in places if place == "disk" or (place == "cpu" and is_meant_for_gpus)]
    if overflow:
        raise UserError(
            f"{spec.model_name_or_path} does not fit: {len(overflow)} of its {len(places)} parts would run from RAM or "
            "disk. Give it more GPUs with --num_gpus. To run it all the same, set `device_map: sequential`."
        )


def _load_whole_model(auto_class: str, spec: ModelSpec) -> HfModel:
    name = spec.model_name_or_path
    if isinstance(loaded := find_in_memory(name), Loaded):
        return loaded.hf_model
    config = config_for_answering(spec)
    check_quantization(spec)
    placement = _placement(spec)
    say(f"Loading {name}")
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, **placement}
    # On a GPU, transformers would download inference kernels from the Hub. That fails on a node with no internet,
    # and the gradient methods need layers that have a backward pass.
    options["use_kernels"] = False
    with without_load_reports():
        hf_model, report = from_pretrained(
            auto_class, spec, config=config, dtype=spec.dtype_name, **options
        )
    check_loaded(hf_model, report, name)
    if placement["device_map"] == "auto":
        _check_fit(hf_model, spec, is_meant_for_gpus="max_memory" in placement)
    return hf_model.eval()


def _load(load_base: Callable[[ModelSpec], HfModel], auto_class: str, spec: ModelSpec) -> HfModel:
    base, adapter = base_and_adapter(spec, download=True)
    if not adapter:
        return _load_whole_model(auto_class, spec)
    if not rewrites_its_base(adapter):
        return with_adapter(load_once(load_base, base), adapter)
    own_base = load_base(base)
    return with_adapter(
        copy.deepcopy(own_base) if find_in_memory(base.model_name_or_path) else own_base, adapter
    )


def load_weights(spec: ModelSpec) -> HfModel:
    """A model that answers text, in evaluation mode."""
    auto_class = text_class(spec)
    return _load(load_vision_weights if auto_class == VISION_CLASS else load_weights, auto_class, spec)


def load_vision_weights(spec: ModelSpec) -> HfModel:
    """An image-text model, in evaluation mode."""
    return _load(load_vision_weights, VISION_CLASS, spec)


def load_classifier(spec: ModelSpec) -> HfModel:
    """A sequence classifier, in evaluation mode."""
    return _load(load_classifier, CLASSIFIER_CLASS, spec)
