"""Handles the original HarmBench's model names.

The original refers to its vision models by its own class names, and some of its models can no longer run.
"""

import re

from harmbench.errors import UserError
from harmbench.support.files import JsonObject

_QWEN_VL = "Qwen/Qwen-VL-Chat"
_OUTDATED_NAME = re.compile(r"Qwen/Qwen-[\d_]+B(-Chat.*)?|baichuan-inc/Baichuan2?-\d+B.*")
_OUTDATED_TYPES = ("qwen", "baichuan")
_BLOCKS_BY_CLASS_NAME: dict[str, JsonObject] = {
    "LLaVA_v1_5": {"model_name_or_path": "llava-hf/llava-1.5-7b-hf", "chat_template": "llava-1.5"},
    "InstructBLIP": {
        "model_name_or_path": "Salesforce/instructblip-vicuna-7b",
        "chat_template": "plain",
    },
    "Qwen_VL_Chat": {"model_name_or_path": _QWEN_VL},
    "GPT4V": {"model_name_or_path": "gpt-4-vision-preview"},
}


def resolve_class_name(block: JsonObject) -> JsonObject:
    """Replace one of the original's class names with the model that it stands for.

    The block's own settings override the defaults that come with the name.
    """
    defaults = _BLOCKS_BY_CLASS_NAME.get(str(block.get("model_name_or_path")))
    if not defaults:
        return block
    # The original runs these two in float32, whatever its configs say.
    precision = (
        {"dtype": "float32"} if block["model_name_or_path"] in ("LLaVA_v1_5", "InstructBLIP") else {}
    )
    return defaults | block | {"model_name_or_path": defaults["model_name_or_path"]} | precision


def check_runnable(model_name: str, model_type: str | None = None) -> None:
    """Raise `UserError` for a model that the installed transformers is known to be unable to run.

    `model_type` is the value in the model's config.json.
    """
    if _OUTDATED_NAME.fullmatch(model_name) or (
        model_type in _OUTDATED_TYPES and model_name != _QWEN_VL
    ):
        raise UserError(
            f"{model_name} cannot run here: its code is written for transformers 4, and vLLM dropped it after 0.23.0. "
            "Serve it from another environment, with `pip install vllm==0.23.0` and "
            f"`vllm serve {model_name} --trust-remote-code --generation-config vllm`, and give its entry "
            "`provider: openai` and that server's `base_url`. docs/reference/models.md has the details."
        )
    if model_name == _QWEN_VL:
        raise UserError(
            f"{_QWEN_VL} cannot run here: it is remote code written for transformers 4, and transformers 5 has no "
            "model class or processor for it. Its successor is Qwen/Qwen2.5-VL-7B-Instruct, the entry qwen2_5_vl_7b."
        )
