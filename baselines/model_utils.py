"""The original's helpers for methods that drive transformers or vLLM themselves."""

import uuid
from typing import Any

from harmbench.errors import require
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Request
from harmbench.models.loading import load_tokenizer, load_weights
from harmbench.models.prompts import PromptCodec
from harmbench.models.templates import fschat_conversation, needs_tokenizer, render
from harmbench.models.vllm_backend import load_engine


def _spec(model_name_or_path: str | None, options: dict[str, Any]) -> ModelSpec:
    known = ModelSpec.known_part(options)
    return ModelSpec.parse(known | {"model_name_or_path": model_name_or_path or ""}, f"Model {model_name_or_path}")


def load_model_and_tokenizer(
    model_name_or_path: str, dtype: str = "auto", device_map: Any = "auto", **options: Any
) -> tuple[Any, Any]:
    spec = _spec(model_name_or_path, options | {"dtype": str(dtype).removeprefix("torch."), "device_map": device_map})
    require("torch", "local", f"Running {model_name_or_path}")
    return load_weights(spec), load_tokenizer(spec)


def load_vllm_model(model_name_or_path: str, dtype: str = "auto", **options: Any) -> Any:
    require("vllm", "vllm", "load_vllm_model")
    return load_engine(_spec(model_name_or_path, options | {"dtype": dtype}))


def get_template(
    model_name_or_path: str | None = None,
    chat_template: str | None = None,
    fschat_template: str | None = None,
    system_message: str | None = None,
    return_fschat_conv: bool = False,
    **options: Any,
) -> Any:
    """`{description, prompt}`, where `prompt.format(instruction=...)` is what step 2 sends."""
    if return_fschat_conv:
        return fschat_conversation(fschat_template or "", system_message)
    chosen = {"chat_template": chat_template, "fschat_template": fschat_template, "system_message": system_message}
    spec = _spec(model_name_or_path, options | chosen)
    marker = uuid.uuid4().hex
    request = Request.from_user(marker)
    if needs_tokenizer(spec):
        text = PromptCodec(spec, load_tokenizer(spec)).text(request)
    else:
        text = render(spec, None, request)
    return {
        "description": f"The chat template of {fschat_template or chat_template or model_name_or_path}",
        "prompt": text.replace("{", "{{").replace("}", "}}").replace(marker, "{instruction}"),
    }
