"""Checks that a local model exists and is supported, without downloading or loading its weights."""

import importlib.util
import os
from pathlib import Path
from typing import Literal

from harmbench.errors import UserError, is_installed
from harmbench.models.checks.weight_files import check_weights_complete
from harmbench.models.config import ModelSpec
from harmbench.models.local.hf_models import TEXT_CLASSES
from harmbench.models.local.loading import load_tokenizer
from harmbench.models.original_names import check_runnable
from harmbench.models.sources import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    PROCESSOR_TEMPLATE,
    WEIGHTS,
    CannotCheck,
    download_file,
    fetch_model_file,
    find_local_file,
    find_tokenizer_source,
    is_on_the_hub,
    read_adapter_config,
    split_base_and_adapter,
)
from harmbench.models.templates import (
    check_template_keeps_user_text,
    make_no_template_error,
    needs_tokenizer,
    read_custom_jinja,
)
from harmbench.support.files import JsonObject, read_json

# A model is used to answer text prompts, to answer prompts with images, or to classify.
ModelUse = Literal["text", "images", "classes"]


def _check_files(spec: ModelSpec, config: str, weights: tuple[str, ...]) -> None:
    """Raise `UserError` if the config or the weights of a model or an adapter are missing or incomplete."""
    name = spec.model_name_or_path
    has_weights = any(find_local_file(spec, file) for file in weights)
    if is_on_the_hub(spec):
        if not (find_local_file(spec, config) or download_file(spec, config)):
            raise UserError(f"{name} has no {config}, so transformers cannot load it.")
    elif not os.path.isdir(name):
        if is_installed("huggingface_hub") or name.startswith(("/", ".")):
            raise UserError(f"The model folder {name} does not exist.")
        raise CannotCheck(f"{name} cannot be looked up without transformers")
    elif not find_local_file(spec, config):
        raise UserError(
            f"The folder {name} has no {config}. It should be one that `save_pretrained` wrote."
        )
    elif not (has_weights or (config == CONFIG and any(Path(name).glob("*.safetensors")))):
        raise UserError(f"The folder {name} has no weights, such as {weights[0]}.")
    check_weights_complete(spec)


def _is_obviously_supported(config: JsonObject, use: ModelUse) -> bool:
    """Return whether the architecture is a common supported one, without spending seconds to import transformers."""
    package = importlib.util.find_spec("transformers")
    folder = Path(str(package and package.origin)).parent / "models" / str(config.get("model_type"))
    architectures = str(config.get("architectures"))
    if use == "images":
        return (
            "ForConditionalGeneration" in architectures and "vision_config" in config and folder.is_dir()
        )
    return "ForCausalLM" in architectures and folder.is_dir()


def _check_architecture(spec: ModelSpec, use: ModelUse) -> None:
    name, config = spec.model_name_or_path, read_json(str(find_local_file(spec, CONFIG)))
    model_type = str(config.get("model_type")) if isinstance(config, dict) else "None"
    check_runnable(name, model_type)
    if not is_installed("transformers") or not isinstance(config, dict):
        return
    if (spec.trust_remote_code and config.get("auto_map")) or _is_obviously_supported(config, use):
        return
    import transformers
    from transformers.models.auto import modeling_auto as auto

    runnable = {
        "text": {kind for table in TEXT_CLASSES.values() for kind in getattr(auto, f"{table}_NAMES")},
        "images": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        "classes": auto.CONFIG_MAPPING_NAMES,
    }
    if model_type in runnable[use]:
        return
    if config.get("auto_map"):
        raise UserError(
            f"{name} comes with custom code. If you trust it, give its entry `trust_remote_code: true`."
        )
    problem = (
        f"is not a model that answers {use}"
        if model_type in runnable["classes"]
        else f"transformers {transformers.__version__} does not know"
    )
    raise UserError(
        f"{name} has the architecture {model_type!r}, which {problem}. "
        "If a server can run it, give its entry `provider: openai` and that server's `base_url`."
    )


def check_available(spec: ModelSpec, use: ModelUse = "text") -> None:
    """Raise `UserError` if the model or its adapter is missing, gated or unsupported. No weights are loaded."""
    check_runnable(spec.model_name_or_path)
    base, adapter = split_base_and_adapter(spec, download=True)
    if adapter:
        _check_files(adapter, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
        read_adapter_config(adapter)
    try:
        _check_files(base, CONFIG, WEIGHTS)
    except UserError as error:
        if not adapter:
            raise
        raise type(error)(f"The base of the adapter {adapter.model_name_or_path}: {error}") from None
    _check_architecture(base, use)


def check_has_chat_template(spec: ModelSpec) -> None:
    """Raise `UserError` if the model needs its tokenizer's chat template and the tokenizer has none.

    Also raise it if the user's own Jinja template drops the user's text.
    """
    if not needs_tokenizer(spec):
        return
    if read_custom_jinja(spec):
        check_template_keeps_user_text(spec, load_tokenizer(spec))
        return
    source = find_tokenizer_source(spec)
    files = ("chat_template.jinja", PROCESSOR_TEMPLATE)
    config = fetch_model_file(source, "tokenizer_config.json")
    if (
        not config
        or "chat_template" in read_json(config)
        or any(find_local_file(source, file) for file in files)
    ):
        return
    if not (is_on_the_hub(source) and any(download_file(source, file) for file in files)):
        raise make_no_template_error(source.model_name_or_path)


def check_has_tokenizer(spec: ModelSpec) -> None:
    """Raise `UserError` if the model's tokenizer is missing or gated."""
    source = find_tokenizer_source(spec)
    names = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
    if any(find_local_file(source, name) for name in (*names, "tokenizer.model", "spiece.model")):
        return
    if is_on_the_hub(source):
        download_file(source, names[0])
    elif is_installed("huggingface_hub"):
        raise UserError(
            f"{source.model_name_or_path} has no tokenizer. Save one there with `save_pretrained`."
        )
