"""Puts a LoRA adapter on a loaded model, without copying its weights or changing it for its other users."""

import copy
import warnings
from typing import Any

from harmbench.errors import UserError, abbreviate_list, require
from harmbench.models.adapters import adapter_file
from harmbench.models.config import ModelSpec
from harmbench.models.library_types import HfConfig, HfModel
from harmbench.models.sources import adapter_settings
from harmbench.support.console import say
from harmbench.support.files import JsonObject

_PEFT_PREFIX = "base_model.model."


def _sharing_weights(base: HfModel) -> HfModel:
    """A copy of the modules, whose tensors lie in the base's memory."""
    return copy.deepcopy(base, {id(weight): copy.copy(weight) for weight in base.parameters()})


def _unshare_what_is_loaded(module: Any, saved: JsonObject, *_: Any) -> None:
    """Besides its own matrices, an adapter may bring biases or embeddings, which must not land in the base."""
    for name, weight in module.named_parameters(remove_duplicate=False):
        if name in saved:
            weight.data = weight.data.clone()


def _vocabulary_of(hf_model: HfModel, saved: JsonObject, new_ids: Any) -> int:
    """How many tokens the model had when the adapter was trained."""
    embeddings = hf_model.get_input_embeddings()
    matrices = (embeddings, hf_model.get_output_embeddings())
    prefixes = tuple(
        f"{_PEFT_PREFIX}{name}." for name, module in hf_model.named_modules() if module in matrices
    )
    for key, tensor in saved.items():
        if key.startswith(prefixes) and key.endswith(".weight") and ".lora_" not in key:
            return len(tensor)
    groups = new_ids.values() if isinstance(new_ids, dict) else [new_ids or []]
    return max([embeddings.num_embeddings, *(index + 1 for group in groups for index in group)])


def _resize(hf_model: HfModel, rows: int) -> range:
    """Returns the new tokens' ids. Their rows are NaN until the adapter fills them."""
    before = hf_model.get_input_embeddings().num_embeddings
    if rows != before:
        hf_model.resize_token_embeddings(rows, mean_resizing=False)
        for matrix in filter(None, (hf_model.get_input_embeddings(), hf_model.get_output_embeddings())):
            matrix.weight.data[before:] = float("nan")
    return range(before, rows)


def _gives_embeddings_of(hf_model: HfModel, new_ids: range) -> bool:
    import torch

    if not new_ids or hf_model.device.type == "meta":
        return True
    with torch.no_grad():
        embedded = hf_model.get_input_embeddings()(torch.tensor(new_ids, device=hf_model.device))
        head = hf_model.get_output_embeddings()
        return bool((head(embedded) if head else embedded).isfinite().all())


def _within_language_model(
    hf_model: HfModel, saved: JsonObject, config: HfConfig
) -> dict[str, str] | None:
    """For an adapter that was trained on a multimodal model's text part alone: where its keys belong."""
    is_of_the_text_part = any(key.startswith(f"{_PEFT_PREFIX}model.layers.") for key in saved)
    if not (is_of_the_text_part and hasattr(hf_model.base_model, "language_model")):
        return None
    config.exclude_modules = r"(?!model\.language_model\.|lm_head).*"
    return {r"^model\.": "model.language_model."}


def _is_saved_twice(key: str, saved: JsonObject) -> bool:
    """peft saves resized embeddings that were trained whole under two names, and reads one."""
    return ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in saved


def fitted(base: HfModel, adapter: ModelSpec) -> HfModel:
    """A network of the base's class, with the adapter's layers in it. Raises unless each matrix finds its place."""
    name = adapter.model_name_or_path
    require("peft", "local", f"The adapter {name}")
    import peft

    adapter_settings(adapter)
    folder, hf_model = str(adapter_file(adapter).parent), _sharing_weights(base)
    try:
        config = peft.LoraConfig.from_pretrained(folder)
        config.inference_mode = True
        saved = peft.load_peft_weights(folder, device="cpu")
        key_mapping = _within_language_model(hf_model, saved, config)
        new_ids = _resize(hf_model, _vocabulary_of(hf_model, saved, config.trainable_token_indices))
        wrapped = peft.PeftModel(hf_model, config)
        wrapped.register_load_state_dict_pre_hook(_unshare_what_is_loaded)
        with warnings.catch_warnings(action="ignore"):  # of keys with no match, which are an error here
            outcome = wrapped.load_adapter(
                folder, "default", torch_device="cpu", key_mapping=key_mapping
            )
    except Exception as error:  # peft and safetensors have many kinds
        raise UserError(
            f"Cannot load the adapter {name}: {' '.join(str(error).split())[:600]}"
        ) from None
    unused = [key for key in outcome.unexpected_keys if not _is_saved_twice(key, saved)]
    # peft would go on, and we would score the bare model under the adapter's name.
    if unmatched := [*unused, *outcome.missing_keys]:
        raise UserError(
            f"The adapter {name} does not fit its base. These have no match: {abbreviate_list(unmatched, 3)}."
        )
    if not _gives_embeddings_of(hf_model, new_ids):
        raise UserError(
            f"The adapter {name} has new tokens, but not all of their embeddings. "
            "Save it again with `save_embedding_layers=True`."
        )
    return hf_model.eval()


def with_adapter(base: HfModel, adapter: ModelSpec) -> HfModel:
    say(f"Adding the adapter {adapter.model_name_or_path}")
    hf_model = fitted(base, adapter)
    # For as long as this is in use, the next adapter finds the base loaded.
    vars(hf_model)["_shared_base"] = base
    return hf_model
