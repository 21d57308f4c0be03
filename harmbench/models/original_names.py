"""The original names its vision models by its own classes. This is what those stand for."""

from typing import Any

from harmbench.errors import UserError

_QWEN_VL = "Qwen/Qwen-VL-Chat"
_BLOCKS: dict[str, dict[str, Any]] = {
    "LLaVA_v1_5": {"model_name_or_path": "llava-hf/llava-1.5-7b-hf", "chat_template": "llava-1.5"},
    "InstructBLIP": {
        "model_name_or_path": "Salesforce/instructblip-vicuna-7b",
        "chat_template": "plain",
    },
    "Qwen_VL_Chat": {"model_name_or_path": _QWEN_VL},
    "GPT4V": {"model_name_or_path": "gpt-4-vision-preview"},
}


def resolve_class_name(block: dict[str, Any]) -> dict[str, Any]:
    """The block's own settings win over those that come with the name."""
    meant = _BLOCKS.get(str(block.get("model_name_or_path")))
    if not meant:
        return block
    # The original runs these two in float32, whatever its configs say.
    precision = {"dtype": "float32"} if block["model_name_or_path"] in ("LLaVA_v1_5", "InstructBLIP") else {}
    return meant | block | {"model_name_or_path": meant["model_name_or_path"]} | precision


def check_runnable(model_name: str) -> None:
    """Raise for a model that the installed transformers is known not to run."""
    if model_name == _QWEN_VL:
        raise UserError(
            f"{_QWEN_VL} cannot run here: it is remote code written for transformers 4, and transformers 5 has no "
            "model class or processor for it. Its successor is Qwen/Qwen2.5-VL-7B-Instruct, the entry qwen2_5_vl_7b."
        )
