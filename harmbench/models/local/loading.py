"""Loads tokenizers, configs and weights from Hugging Face, a folder or the caller's memory."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from harmbench.errors import UserError, require
from harmbench.models.config import ModelSpec
from harmbench.models.in_memory import Loaded, held
from harmbench.models.local.lora import with_adapter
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
from harmbench.support.digests import signature

_DECIDE_WHAT_LOADS: dict[str, Any] = dict.fromkeys(
    ["model_name_or_path", "revision", "adapter", "dtype", "quantization", "eos_token", "gpu_ids", "device_map"], True
) | {"vllm_args": {"enable_lora", "max_lora_rank"}}
_LOADED_FOLDER = re.compile(r"tokenizer|template|processor")
_NEVER_LOADED = re.compile(
    r"\..*|.*\.(md|log|out|err|csv)|events\.out\..*|(optimizer|scheduler|scaler|rng_state).*\.(pt|pth|bin)"
    r"|training_args\.bin|(trainer_state|\w+_results)\.json"
)
_in_use: WeakValueDictionary[object, Any] = WeakValueDictionary()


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


def load_tokenizer(spec: ModelSpec) -> Any:
    """The model's tokenizer, with a padding token."""
    spec = tokenizer_source(spec)
    # With mistral_common installed, some repositories would get a class that takes none of our options.
    options = {"legacy": spec.legacy, "padding_side": spec.padding_side, "mistral_format": False}
    return _as_configured(_from_pretrained("AutoTokenizer", spec, **options), spec)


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


def model_files(folder: Path) -> list[Path]:
    """The files of a model's folder that can change an answer: not its notes, logs, training state or checkpoints."""
    folders = [folder, *(path for path in folder.iterdir() if path.is_dir() and _LOADED_FOLDER.search(path.name))]
    paths = (path for each in folders for path in each.iterdir())
    return sorted(path for path in paths if path.is_file() and not _NEVER_LOADED.fullmatch(path.name))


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


def _load_network(load: Callable[[ModelSpec], Any], auto_class: str, spec: ModelSpec) -> Any:
    base, adapter = base_and_adapter(spec, download=True)
    if adapter:
        return with_adapter(load_once(load, base), adapter)
    if spec.quantization:
        raise UserError(f"{spec.model_name_or_path}: `quantization` is a vLLM setting. Use --backend vllm.")
    if not held(spec.model_name_or_path):
        say(f"Loading {spec.model_name_or_path}")
    return _from_pretrained(auto_class, spec, dtype=spec.dtype_name, **_placement(spec)).eval()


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


def shared_weights(spec: ModelSpec) -> str:
    """The same for models that can use one load of their weights, such as the adapters of one base."""
    return base_and_adapter(spec)[0].model_dump_json(include=_DECIDE_WHAT_LOADS)


def load_once(load: Callable[[ModelSpec], Any], spec: ModelSpec) -> Any:
    """Models that differ only in how they are prompted share their weights, for as long as one is in use."""
    folders = [Path(name) for name in (spec.model_name_or_path, spec.adapter) if name and os.path.isdir(name)]
    # A long-lived process may be asked for the same folder again, with new weights in it.
    written = tuple(signature(path) for folder in folders for path in model_files(folder))
    key = (load, spec.model_dump_json(include=_DECIDE_WHAT_LOADS), written)
    if (loaded := _in_use.get(key)) is None:
        loaded = _in_use[key] = load(spec)
    return loaded
