"""Loads tokenizers, processors and configs from Hugging Face, a folder or the caller's memory."""

import os
import sys
from functools import partial
from typing import Any

from harmbench.errors import UserError, require
from harmbench.models.checks.weight_files import check_whole
from harmbench.models.config import ModelSpec
from harmbench.models.gpus import is_device_fault
from harmbench.models.library_types import HfConfig, Tokenizer
from harmbench.models.local.sentencepiece_ids import restore_ids
from harmbench.models.memory_registry import Loaded, find_in_memory
from harmbench.models.sources import (
    ADAPTER_CONFIG,
    CONFIG,
    PROCESSOR_TEMPLATE,
    base_and_adapter,
    is_on_the_hub,
    local_file,
    tokenizer_source,
)
from harmbench.models.templates import own_jinja
from harmbench.support.files import read_json
from harmbench.support.meter import meter


@meter.loading()
def from_pretrained(auto_class: str, spec: ModelSpec, **options: object) -> Any:
    name = spec.model_name_or_path
    if isinstance(loaded := find_in_memory(name), Loaded):
        tokenizer = getattr(loaded.tokenizer, "tokenizer", loaded.tokenizer)
        tokenizer.padding_side = spec.padding_side
        parts = {
            "AutoConfig": loaded.hf_model.config,
            "AutoTokenizer": tokenizer,
            "AutoProcessor": loaded.tokenizer,
        }
        return parts[auto_class]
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
    except Exception as error:  # transformers, safetensors and pickle each have their own kinds
        if is_device_fault(error):
            raise
        check_whole(spec)  # which can name the file
        raise UserError(f"Cannot load {name}: {error}") from None


def _file_of(spec: ModelSpec, name: str) -> str | None:
    from transformers.utils import cached_file

    options = {"revision": spec.revision, "token": spec.token, "cache_dir": spec.download_dir}
    try:
        return cached_file(spec.model_name_or_path, name, **options)
    except OSError:  # the model has no such file
        return None


def _as_configured(tokenizer: Tokenizer, spec: ModelSpec) -> Tokenizer:
    if not find_in_memory(spec.model_name_or_path):
        restore_ids(tokenizer, partial(_file_of, spec), spec.use_fast_tokenizer, spec.legacy)
    if jinja := own_jinja(spec):
        tokenizer.chat_template = jinja
    if spec.eos_token:
        tokenizer.eos_token = spec.eos_token
    if spec.pad_token or tokenizer.pad_token is None:
        tokenizer.pad_token = spec.pad_token or tokenizer.unk_token or tokenizer.eos_token
    return tokenizer


@meter.loading()
def load_tokenizer(spec: ModelSpec) -> Tokenizer:
    """The model's tokenizer, with a padding token."""
    spec = tokenizer_source(spec)
    # With mistral_common installed, some repositories would get a class that takes none of our options.
    options = {"legacy": spec.legacy, "padding_side": spec.padding_side, "mistral_format": False}
    tokenizer = from_pretrained("AutoTokenizer", spec, **options)
    # Given its settings alone, transformers makes a tokenizer that has nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1 and not tokenizer.tokenize("a"):
        raise UserError(
            f"The tokenizer of {spec.model_name_or_path} has no vocabulary. Offline, download the whole model first."
        )
    # Some multimodal checkpoints keep their template for the processor alone.
    if not (tokenizer.chat_template or find_in_memory(spec.model_name_or_path)) and (
        path := _file_of(spec, PROCESSOR_TEMPLATE)
    ):
        tokenizer.chat_template = read_json(path).get("chat_template")
    return _as_configured(tokenizer, spec)


def load_processor(spec: ModelSpec) -> Any:
    """A vision model's processor, set to pad on the left."""
    spec = tokenizer_source(spec, "processor_config.json")
    processor = from_pretrained("AutoProcessor", spec, **spec.processor_kwargs)
    if not hasattr(processor, "image_processor"):
        raise UserError(
            f"{spec.model_name_or_path} has no image processor, so it is not a vision model."
        )
    _as_configured(processor.tokenizer, spec).padding_side = "left"
    processor.chat_template = own_jinja(spec) or processor.chat_template
    return processor


def load_config(spec: ModelSpec) -> HfConfig:
    """The model's transformers config. No weights load."""
    return from_pretrained("AutoConfig", base_and_adapter(spec, download=True)[0])


def cached_commit(spec: ModelSpec) -> str | None:
    """The Hugging Face commit that the model was loaded from. None for a folder."""
    config = (
        (local_file(spec, CONFIG) or local_file(spec, ADAPTER_CONFIG)) if is_on_the_hub(spec) else None
    )
    return config.parent.name if config else None
