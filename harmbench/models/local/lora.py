"""Puts a LoRA adapter on a loaded model, without copying its weights or changing it for its other users."""

import copy
from typing import Any

from harmbench.errors import UserError, require, some_of
from harmbench.models.config import ModelSpec
from harmbench.models.sources import ADAPTER_CONFIG, adapter_settings, fetched_file
from harmbench.support.console import say

_PEFT_PREFIX = "base_model.model."


def _sharing_weights(base: Any, replaced: set[str]) -> Any:
    """A copy of the modules, whose tensors lie in the base's memory. Those to be `replaced` get their own."""
    own = {id(weight) for name, weight in base.named_parameters(remove_duplicate=False) if name in replaced}
    shared = {}
    for weight in base.parameters():
        if id(weight) not in own:
            shared[id(weight)] = copy.copy(weight)
    return copy.deepcopy(base, shared)


def with_adapter(base: Any, adapter: ModelSpec) -> Any:
    """A network of the base's class, with the adapter's layers in it."""
    name = adapter.model_name_or_path
    require("peft", "local", f"The adapter {name}")
    import peft

    adapter_settings(adapter)
    say(f"Adding the adapter {name}")
    options = {"revision": adapter.revision, "token": adapter.token, "cache_dir": adapter.download_dir}
    try:
        config = peft.LoraConfig.from_pretrained(
            str(fetched_file(adapter, ADAPTER_CONFIG)).removesuffix(ADAPTER_CONFIG)
        )
        config.inference_mode = True
        saved = peft.load_peft_weights(name, device="cpu", **options)
        # Besides its own matrices, an adapter may bring trained biases or embeddings.
        whole = {key.removeprefix(_PEFT_PREFIX).replace(".base_layer", ""): value for key, value in saved.items()}
        network = _sharing_weights(base, set(whole))
        for module_name, module in network.named_modules():
            embeddings = whole.get(f"{module_name}.weight") if module is network.get_input_embeddings() else None
            if embeddings is not None and len(embeddings) != module.num_embeddings:
                network.resize_token_embeddings(len(embeddings), mean_resizing=False)
        wrapped = peft.PeftModel(network, config)
        outcome = wrapped.load_adapter(name, "default", **options)
    except Exception as error:  # peft and safetensors have many kinds
        raise UserError(f"Cannot load the adapter {name}: {' '.join(str(error).split())[:600]}") from None
    # peft would go on, and we would score the bare model under the adapter's name.
    if unmatched := [*outcome.unexpected_keys, *outcome.missing_keys]:
        raise UserError(f"The adapter {name} does not fit its base. These have no match: {some_of(unmatched, 3)}.")
    # For as long as this is in use, the next adapter finds the base loaded.
    vars(network)["_shared_base"] = base
    return network.eval()
