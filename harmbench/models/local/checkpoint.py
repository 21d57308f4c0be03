"""Whether what transformers loads is the checkpoint itself. Left alone, it fills any gap with random numbers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harmbench.errors import NotInstalled, UserError, abbreviate_list
from harmbench.models.checks.weight_files import quantization_of
from harmbench.models.config import ModelSpec
from harmbench.models.library_types import HfModel
from harmbench.support.files import JsonObject

_REPORT_ON_KEYS = re.compile("LOAD REPORT|both are present in the checkpoints")
_CURE = "Save the model again with `save_pretrained`, from the unwrapped model, and with its own config.json."


@contextmanager
def without_load_reports() -> Iterator[None]:
    """What transformers says of a checkpoint's keys either repeats our error, or asks for nothing of the user."""
    from transformers.utils import logging

    logger = logging.get_logger("transformers.modeling_utils")

    def is_wanted(record: Any) -> bool:
        return not _REPORT_ON_KEYS.search(record.getMessage()) or "CONVERSION" in record.getMessage()

    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def _belongs_within(hf_model: HfModel, key: str) -> bool:
    """Whether an unused tensor is a weight of the layers that run, and not of a head or a tower beside them."""
    from transformers import PreTrainedModel

    *path, name = key.split(".")
    owner = hf_model if path and hasattr(hf_model, path[0]) else hf_model.base_model
    while path and path[0] in dict(owner.named_children()):
        owner = owner.get_submodule(path.pop(0))
    if isinstance(owner, PreTrainedModel):
        return False
    # The layers that predict further tokens are saved after the last one, and only speed up decoding.
    predicts_further = getattr(hf_model.config.get_text_config(), "num_nextn_predict_layers", 0)
    if predicts_further and path and path[0].isdecimal():
        return False
    # Older checkpoints also hold an attention mask under the name `bias`.
    return "weight" in name or (name == "bias" and hasattr(owner, "weight"))


def check_loaded(hf_model: HfModel, report: JsonObject, name: str) -> None:
    """Raise unless every weight came from the checkpoint. `report` is from_pretrained's loading info."""
    unexpected = sorted(report["unexpected_keys"])
    if missing := sorted(report["missing_keys"]):
        instead = (
            f" It has {abbreviate_list(unexpected, 2)}, which the model does not know."
            if unexpected
            else ""
        )
        raise UserError(f"{name} lacks the weights {abbreviate_list(missing, 3)}.{instead} {_CURE}")
    if mismatched := sorted(report["mismatched_keys"]):
        key, saved, wanted = mismatched[0]
        raise UserError(
            f"The config.json of {name} does not fit its weights: {key} has the shape {list(saved)}, "
            f"and the config asks for {list(wanted)}. {_CURE}"
        )
    if unused := [key for key in unexpected if _belongs_within(hf_model, key)]:
        raise UserError(
            f"The config.json of {name} has no place for its weights {abbreviate_list(unused, 3)}. {_CURE}"
        )


def check_quantization(spec: ModelSpec) -> None:
    """Raise unless transformers can run the weights as they are quantized. It would skip a method it does not know."""
    name = spec.model_name_or_path
    if spec.quantization:
        raise UserError(f"{name}: `quantization` is a vLLM setting. Use --backend vllm.")
    if not (saved := quantization_of(spec)):
        return
    from transformers.quantizers import AutoHfQuantizer

    method = saved.get("quant_method", "bitsandbytes")
    try:
        AutoHfQuantizer.from_config(dict(saved), pre_quantized=True).validate_environment(
            device_map=None, weights_only=True
        )
    except ImportError as error:
        raise NotInstalled(f"{name} is quantized with {method}. {error}") from None
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{name} is quantized with {method!r}, which transformers cannot read. If vLLM can, use --backend vllm. "
            f"Otherwise use the unquantized model. transformers says: {str(error)[:200]}"
        ) from None
    except RuntimeError:  # it wants a GPU, which a login node lacks. Loading says so again.
        pass
