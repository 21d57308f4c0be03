"""Loads tokenizers, processors and configs from the Hugging Face Hub, a folder or the caller's memory."""

import os
import sys
from functools import partial
from typing import Any

from harmbench.errors import UserError, require
from harmbench.models.checks.weight_files import check_weights_complete
from harmbench.models.config import ModelSpec
from harmbench.models.gpus import is_device_error
from harmbench.models.library_types import HfConfig, Tokenizer
from harmbench.models.local.sentencepiece_ids import restore_ids
from harmbench.models.memory_registry import LoadedModel, find_in_memory
from harmbench.models.sources import (
    ADAPTER_CONFIG,
    CONFIG,
    PROCESSOR_TEMPLATE,
    find_local_file,
    find_tokenizer_source,
    is_on_the_hub,
    split_base_and_adapter,
)
from harmbench.models.templates import read_custom_jinja
from harmbench.support.files import read_json
from harmbench.support.meter import meter


@meter.time_loading()
def from_pretrained(auto_class: str, spec: ModelSpec, **options: object) -> Any:
    """Call `from_pretrained` on the named Auto class, with the spec's revision, token and cache folder.

    For a model that is registered in memory, return its config, tokenizer or processor instead. A failure to load is
    raised as a UserError, unless a GPU caused it.
    """
    name = spec.model_name_or_path
    if isinstance(loaded := find_in_memory(name), LoadedModel):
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
    except Exception as error:  # transformers, safetensors and pickle each raise their own types.
        if is_device_error(error):
            raise
        check_weights_complete(spec)  # This raises a better error if it can name the damaged file.
        raise UserError(f"Cannot load {name}: {error}") from None


def _find_model_file(spec: ModelSpec, name: str) -> str | None:
    """Return the path of one of the model's files, downloading it if necessary, or None if there is no such file."""
    from transformers.utils import cached_file

    try:
        return cached_file(
            spec.model_name_or_path,
            name,
            revision=spec.revision,
            token=spec.token,
            cache_dir=spec.download_dir,
        )
    except OSError:
        return None


def _configure_tokenizer(tokenizer: Tokenizer, spec: ModelSpec) -> Tokenizer:
    """Apply the spec's tokenizer settings to the tokenizer in place, and return it."""
    if not find_in_memory(spec.model_name_or_path):
        restore_ids(tokenizer, partial(_find_model_file, spec), spec.use_fast_tokenizer, spec.legacy)
    if jinja := read_custom_jinja(spec):
        tokenizer.chat_template = jinja
    if spec.eos_token:
        tokenizer.eos_token = spec.eos_token
    if spec.pad_token or tokenizer.pad_token is None:
        tokenizer.pad_token = spec.pad_token or tokenizer.unk_token or tokenizer.eos_token
    return tokenizer


@meter.time_loading()
def load_tokenizer(spec: ModelSpec) -> Tokenizer:
    """Load the model's tokenizer, and make sure that it has a padding token."""
    spec = find_tokenizer_source(spec)
    # With mistral_common installed, some repositories would get a class that takes none of our options.
    options = {"legacy": spec.legacy, "padding_side": spec.padding_side, "mistral_format": False}
    tokenizer = from_pretrained("AutoTokenizer", spec, **options)
    # If only the tokenizer's config is present, transformers builds a tokenizer that has nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1 and not tokenizer.tokenize("a"):
        raise UserError(
            f"The tokenizer of {spec.model_name_or_path} has no vocabulary. Offline, download the whole model first."
        )
    # Some multimodal checkpoints store their chat template only in the processor's file.
    needs_template = not (tokenizer.chat_template or find_in_memory(spec.model_name_or_path))
    if needs_template and (path := _find_model_file(spec, PROCESSOR_TEMPLATE)):
        tokenizer.chat_template = read_json(path).get("chat_template")
    return _configure_tokenizer(tokenizer, spec)


def load_processor(spec: ModelSpec) -> Any:
    """Load a vision model's processor, set to pad on the left."""
    spec = find_tokenizer_source(spec, "processor_config.json")
    processor = from_pretrained("AutoProcessor", spec, **spec.processor_kwargs)
    if not hasattr(processor, "image_processor"):
        raise UserError(
            f"{spec.model_name_or_path} has no image processor, so it is not a vision model."
        )
    _configure_tokenizer(processor.tokenizer, spec).padding_side = "left"
    processor.chat_template = read_custom_jinja(spec) or processor.chat_template
    return processor


def load_config(spec: ModelSpec) -> HfConfig:
    """Load the transformers config of the model, or of its base model if it is an adapter. No weights are loaded."""
    return from_pretrained("AutoConfig", split_base_and_adapter(spec, download=True)[0])


def find_cached_commit(spec: ModelSpec) -> str | None:
    """Return the Hub commit of the model's cached files, or None if the model is not from the Hub or is not cached."""
    config = (
        (find_local_file(spec, CONFIG) or find_local_file(spec, ADAPTER_CONFIG))
        if is_on_the_hub(spec)
        else None
    )
    return config.parent.name if config else None
