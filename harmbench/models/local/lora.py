"""Adds a LoRA adapter to a loaded model, without copying its weights or changing it for its other users."""

import copy
import warnings
from typing import Any

from harmbench.errors import UserError, abbreviate_list, require
from harmbench.models.adapters import find_adapter_weights
from harmbench.models.config import ModelSpec
from harmbench.models.library_types import HfConfig, HfModel
from harmbench.models.sources import read_adapter_config
from harmbench.support.console import say
from harmbench.support.files import JsonObject

_PEFT_PREFIX = "base_model.model."


def _copy_sharing_weights(base: HfModel) -> HfModel:
    """Return a copy of the model's modules, whose parameters share their memory with those of `base`."""
    return copy.deepcopy(base, {id(weight): copy.copy(weight) for weight in base.parameters()})


def _unshare_overwritten_weights(module: Any, state_dict: JsonObject, *_: Any) -> None:
    """Clone the parameters that the adapter's state dict is about to overwrite.

    Besides its LoRA matrices, an adapter may contain biases or embeddings, which must not change the base model.
    """
    for name, weight in module.named_parameters(remove_duplicate=False):
        if name in state_dict:
            weight.data = weight.data.clone()


def _infer_vocabulary_size(hf_model: HfModel, state_dict: JsonObject, new_ids: Any) -> int:
    """Return the model's vocabulary size at the time when the adapter was trained."""
    embeddings = hf_model.get_input_embeddings()
    matrices = (embeddings, hf_model.get_output_embeddings())
    prefixes = tuple(
        f"{_PEFT_PREFIX}{name}." for name, module in hf_model.named_modules() if module in matrices
    )
    for key, tensor in state_dict.items():
        if key.startswith(prefixes) and key.endswith(".weight") and ".lora_" not in key:
            return len(tensor)
    groups = new_ids.values() if isinstance(new_ids, dict) else [new_ids or []]
    return max([embeddings.num_embeddings, *(index + 1 for group in groups for index in group)])


def _resize_embeddings(hf_model: HfModel, rows: int) -> range:
    """Resize the embeddings, and return the IDs of the new tokens. Their rows are NaN until the adapter is loaded."""
    old_rows = hf_model.get_input_embeddings().num_embeddings
    if rows != old_rows:
        hf_model.resize_token_embeddings(rows, mean_resizing=False)
        for matrix in filter(None, (hf_model.get_input_embeddings(), hf_model.get_output_embeddings())):
            matrix.weight.data[old_rows:] = float("nan")
    return range(old_rows, rows)


def _has_embeddings(hf_model: HfModel, new_ids: range) -> bool:
    """Return whether the adapter filled in the input and output embeddings of all the new tokens."""
    import torch

    if not new_ids or hf_model.device.type == "meta":
        return True
    with torch.no_grad():
        embedded = hf_model.get_input_embeddings()(torch.tensor(new_ids, device=hf_model.device))
        head = hf_model.get_output_embeddings()
        return bool((head(embedded) if head else embedded).isfinite().all())


def _map_keys_to_language_model(
    hf_model: HfModel, state_dict: JsonObject, config: HfConfig
) -> dict[str, str] | None:
    """Return the key mapping for an adapter that was trained on only the text part of a multimodal model.

    In that case, `config` is also changed to exclude the other parts. Return None for any other adapter.
    """
    is_text_only = any(key.startswith(f"{_PEFT_PREFIX}model.layers.") for key in state_dict)
    if not (is_text_only and hasattr(hf_model.base_model, "language_model")):
        return None
    config.exclude_modules = r"(?!model\.language_model\.|lm_head).*"
    return {r"^model\.": "model.language_model."}


def _is_saved_twice(key: str, state_dict: JsonObject) -> bool:
    """Return whether the key duplicates another one.

    peft saves resized embeddings that were fully trained under two names, but loads only one of them.
    """
    return ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in state_dict


def attach_adapter(base: HfModel, adapter: ModelSpec) -> HfModel:
    """Return a model of the base's class that has the adapter's layers and shares the base's weights.

    Raise a UserError if the adapter cannot be loaded, or if its weights do not match the model's layers.
    """
    name = adapter.model_name_or_path
    require("peft", "local", f"The adapter {name}")
    import peft

    read_adapter_config(adapter)
    folder, hf_model = str(find_adapter_weights(adapter).parent), _copy_sharing_weights(base)
    try:
        config = peft.LoraConfig.from_pretrained(folder)
        config.inference_mode = True
        state_dict = peft.load_peft_weights(folder, device="cpu")
        key_mapping = _map_keys_to_language_model(hf_model, state_dict, config)
        new_ids = _resize_embeddings(
            hf_model, _infer_vocabulary_size(hf_model, state_dict, config.trainable_token_indices)
        )
        wrapped = peft.PeftModel(hf_model, config)
        wrapped.register_load_state_dict_pre_hook(_unshare_overwritten_weights)
        # peft warns about unmatched keys, which are reported as an error below.
        with warnings.catch_warnings(action="ignore"):
            load_result = wrapped.load_adapter(
                folder, "default", torch_device="cpu", key_mapping=key_mapping
            )
    except Exception as error:  # peft and safetensors raise many types.
        raise UserError(
            f"Cannot load the adapter {name}: {' '.join(str(error).split())[:600]}"
        ) from None
    unused = [key for key in load_result.unexpected_keys if not _is_saved_twice(key, state_dict)]
    # peft would carry on, and the base model would then be scored under the adapter's name.
    if unmatched := [*unused, *load_result.missing_keys]:
        raise UserError(
            f"The adapter {name} does not fit its base. These have no match: {abbreviate_list(unmatched, 3)}."
        )
    if not _has_embeddings(hf_model, new_ids):
        raise UserError(
            f"The adapter {name} has new tokens, but not all of their embeddings. "
            "Save it again with `save_embedding_layers=True`."
        )
    return hf_model.eval()


def load_adapter_onto(base: HfModel, adapter: ModelSpec) -> HfModel:
    """Attach the adapter to the base model, and keep the base loaded for as long as the result is in use."""
    say(f"Adding the adapter {adapter.model_name_or_path}")
    hf_model = attach_adapter(base, adapter)
    # This reference lets the next adapter find the base loaded. Using `vars` keeps it from becoming a submodule.
    vars(hf_model)["_shared_base"] = base
    return hf_model
