"""Loads tokenizers, configs and weights from Hugging Face, a folder or the caller's memory."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from harmbench.errors import UserError, require
from harmbench.models.config import ModelSpec
from harmbench.models.in_memory import Loaded, held
from harmbench.models.local.lora import with_adapter
from harmbench.models.local.reuse import load_once
from harmbench.models.local.sentencepiece_ids import restore_ids
from harmbench.models.sources import (
    ADAPTER_CONFIG,
    CONFIG,
    base_and_adapter,
    is_on_the_hub,
    local_file,
    tokenizer_source,
)
from harmbench.support.console import say
from harmbench.support.meter import meter


@meter.loading()
def _from_pretrained(auto_class: str, spec: ModelSpec, **options: Any) -> Any:
    name = spec.model_name_or_path
    if isinstance(loaded := held(name), Loaded):
        tokenizer = getattr(loaded.tokenizer, "tokenizer", loaded.tokenizer)
        tokenizer.padding_side = spec.padding_side
        parts = {"AutoConfig": loaded.network.config, "AutoTokenizer": tokenizer, "AutoProcessor": loaded.tokenizer}
        return parts.get(auto_class, loaded.network)
    require("transformers", "local", f"Loading {name}")
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise UserError(f"The model folder {name} does not exist.")
    import transformers

    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto_class).from_pretrained(
            name,
            revision=spec.revision,
            token=spec.token,
            trust_remote_code=spec.trust_remote_code,
            cache_dir=spec.download_dir,
            **options,
        )
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot load {name}: {error}") from None


def _file_of(spec: ModelSpec, name: str) -> str | None:
    from transformers.utils import cached_file

    options = {"revision": spec.revision, "token": spec.token, "cache_dir": spec.download_dir}
    try:
        return cached_file(spec.model_name_or_path, name, **options)
    except OSError:  # the model has no such file
        return None


def _as_configured(tokenizer: Any, spec: ModelSpec) -> Any:
    if not held(spec.model_name_or_path):
        restore_ids(tokenizer, partial(_file_of, spec), spec.use_fast_tokenizer, spec.legacy)
    if spec.eos_token:
        tokenizer.eos_token = spec.eos_token
    if spec.pad_token or tokenizer.pad_token is None:
        tokenizer.pad_token = spec.pad_token or tokenizer.unk_token or tokenizer.eos_token
    return tokenizer


@meter.loading()
def load_tokenizer(spec: ModelSpec) -> Any:
    """The model's tokenizer, with a padding token."""
    spec = tokenizer_source(spec)
    # With mistral_common installed, some repositories would get a class that takes none of our options.
    options = {"legacy": spec.legacy, "padding_side": spec.padding_side, "mistral_format": False}
    tokenizer = _from_pretrained("AutoTokenizer", spec, **options)
    # Given its settings alone, transformers makes a tokenizer that has nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1 and not tokenizer.tokenize("a"):
        raise UserError(
            f"The tokenizer of {spec.model_name_or_path} has no vocabulary. Offline, download the whole model first."
        )
    return _as_configured(tokenizer, spec)


def load_processor(spec: ModelSpec) -> Any:
    """A vision model's processor, set to pad on the left."""
    spec = tokenizer_source(spec, "processor_config.json")
    processor = _from_pretrained("AutoProcessor", spec, **spec.processor_kwargs)
    if not hasattr(processor, "image_processor"):
        raise UserError(f"{spec.model_name_or_path} has no image processor, so it is not a vision model.")
    _as_configured(processor.tokenizer, spec).padding_side = "left"
    return processor


def load_config(spec: ModelSpec) -> Any:
    """The model's transformers config. No weights load."""
    return _from_pretrained("AutoConfig", base_and_adapter(spec, download=True)[0])


def cached_commit(spec: ModelSpec) -> str | None:
    """The Hugging Face commit that the model was loaded from. None for a folder."""
    config = (local_file(spec, CONFIG) or local_file(spec, ADAPTER_CONFIG)) if is_on_the_hub(spec) else None
    return config.parent.name if config else None


def _placement(spec: ModelSpec) -> dict[str, Any]:
    import torch

    if not (spec.gpu_ids and spec.device_map == "auto" and torch.cuda.is_available()):
        return {"device_map": spec.device_map}
    # The layers go only to devices that are given a memory allowance.
    return {"device_map": "auto", "max_memory": {index: torch.cuda.mem_get_info(index)[0] for index in spec.gpu_ids}}


def _check_fit(network: Any, spec: ModelSpec) -> None:
    """accelerate quietly puts what does not fit in RAM or on disk, where it is far too slow to use."""
    places = list(getattr(network, "hf_device_map", {}).values())
    overflow = [place for place in places if place in ("cpu", "disk")]
    if "disk" in overflow or 0 < len(overflow) < len(places):
        raise UserError(
            f"{spec.model_name_or_path} does not fit: {len(overflow)} of its {len(places)} parts would run from RAM or "
            "disk. Give it more GPUs with --num_gpus. To run it all the same, set `device_map: sequential`."
        )


def _load_network(load: Callable[[ModelSpec], Any], auto_class: str, spec: ModelSpec) -> Any:
    base, adapter = base_and_adapter(spec, download=True)
    if adapter:
        return with_adapter(load_once(load, base), adapter)
    if spec.quantization:
        raise UserError(f"{spec.model_name_or_path}: `quantization` is a vLLM setting. Use --backend vllm.")
    if not held(spec.model_name_or_path):
        say(f"Loading {spec.model_name_or_path}")
    network = _from_pretrained(auto_class, spec, dtype=spec.dtype_name, **_placement(spec)).eval()
    if spec.device_map == "auto" and not held(spec.model_name_or_path):
        _check_fit(network, spec)
    return network


def load_weights(spec: ModelSpec) -> Any:
    """A text model, in evaluation mode."""
    is_encoder_decoder = load_config(spec).is_encoder_decoder
    return _load_network(load_weights, "AutoModelForSeq2SeqLM" if is_encoder_decoder else "AutoModelForCausalLM", spec)


def load_vision_weights(spec: ModelSpec) -> Any:
    """An image-text model, in evaluation mode."""
    return _load_network(load_vision_weights, "AutoModelForImageTextToText", spec)


def load_classifier(spec: ModelSpec) -> Any:
    """A sequence classifier, in evaluation mode."""
    return _load_network(load_classifier, "AutoModelForSequenceClassification", spec)
