"""Checks that transformers loaded exactly the weights in a checkpoint.

By default, transformers initializes any missing weight with random numbers, and carries on.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harmbench.errors import NotInstalled, UserError, abbreviate_list
from harmbench.models.checks.weight_files import read_quantization_config
from harmbench.models.config import ModelSpec
from harmbench.models.library_types import HfModel
from harmbench.support.files import JsonObject

_KEY_REPORT_PATTERN = re.compile("LOAD REPORT|both are present in the checkpoints")
_REMEDY = "Save the model again with `save_pretrained`, from the unwrapped model, and with its own config.json."


@contextmanager
def suppress_load_reports() -> Iterator[None]:
    """Hide the warnings that transformers logs about a checkpoint's keys.

    They either repeat the error of `check_loaded`, or need no action from the user.
    """
    from transformers.utils import logging

    logger = logging.get_logger("transformers.modeling_utils")

    def should_log(record: Any) -> bool:
        return not _KEY_REPORT_PATTERN.search(record.getMessage()) or "CONVERSION" in record.getMessage()

    logger.addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)


def _is_layer_weight(hf_model: HfModel, key: str) -> bool:
    """Return whether an unused tensor belongs to the layers that run, and not to a separate head or tower."""
    from transformers import PreTrainedModel

    *path, name = key.split(".")
    owner = hf_model if path and hasattr(hf_model, path[0]) else hf_model.base_model
    while path and path[0] in dict(owner.named_children()):
        owner = owner.get_submodule(path.pop(0))
    if isinstance(owner, PreTrainedModel):
        return False
    # Multi-token prediction layers are saved after the last layer. They only speed up decoding.
    has_multi_token_layers = getattr(hf_model.config.get_text_config(), "num_nextn_predict_layers", 0)
    if has_multi_token_layers and path and path[0].isdecimal():
        return False
    # Older checkpoints also hold an attention mask under the name `bias`.
    return "weight" in name or (name == "bias" and hasattr(owner, "weight"))


def check_loaded(hf_model: HfModel, report: JsonObject, name: str) -> None:
    """Raise a UserError if weights are missing, have the wrong shape, or are left unused in the layers that run.

    `report` is the loading info that `from_pretrained` returns.
    """
    unexpected = sorted(report["unexpected_keys"])
    if missing := sorted(report["missing_keys"]):
        hint = (
            f" It has {abbreviate_list(unexpected, 2)}, which the model does not expect."
            if unexpected
            else ""
        )
        raise UserError(f"{name} lacks the weights {abbreviate_list(missing, 3)}.{hint} {_REMEDY}")
    if mismatched := sorted(report["mismatched_keys"]):
        key, saved_shape, expected_shape = mismatched[0]
        raise UserError(
            f"The config.json of {name} does not fit its weights: {key} has the shape {list(saved_shape)}, "
            f"and the config asks for {list(expected_shape)}. {_REMEDY}"
        )
    if unused := [key for key in unexpected if _is_layer_weight(hf_model, key)]:
        raise UserError(
            f"The config.json of {name} has no place for its weights {abbreviate_list(unused, 3)}. {_REMEDY}"
        )


def check_quantization(spec: ModelSpec) -> None:
    """Raise a UserError unless transformers can run the checkpoint's quantization.

    By itself, transformers would ignore a quantization method that it does not know.
    """
    name = spec.model_name_or_path
    if spec.quantization:
        raise UserError(f"{name}: `quantization` is a vLLM setting. Use --backend vllm.")
    if not (quantization_config := read_quantization_config(spec)):
        return
    from transformers.quantizers import AutoHfQuantizer

    method = quantization_config.get("quant_method", "bitsandbytes")
    try:
        AutoHfQuantizer.from_config(dict(quantization_config), pre_quantized=True).validate_environment(
            device_map=None, weights_only=True
        )
    except ImportError as error:
        raise NotInstalled(f"{name} is quantized with {method}. {error}") from None
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{name} is quantized with {method!r}, which transformers cannot read. If vLLM can, use --backend vllm. "
            f"Otherwise use the unquantized model. transformers says: {str(error)[:200]}"
        ) from None
    except RuntimeError:
        # The method needs a GPU, and a login node has none. Loading the model checks this again.
        pass
