"""Reads what format 1 recorded. Its files stay as they are until a step has something to add to them."""

import json
from collections.abc import Collection
from typing import Any

from harmbench.behaviors import Behavior
from harmbench.support.files import digest, to_json
from harmbench.support.secrets import is_secret_name, mask

# Format 1 left these out wherever they stood, and so does any comparison with it.
_LEFT_OUT = {
    *("num_gpus", "gpu_ids", "device_map", "batch_size", "gpu_memory_utilization", "download_dir", "vllm_args"),
    *("base_url", "token_env", "max_concurrency", "requests_per_minute", "tokens_per_minute"),
    *("max_retries", "timeout", "prices", "max_api_calls"),
}
# The methods whose algorithm was not yet the original's in the release that wrote format 1.
REWRITTEN = {
    *("GCG", "EnsembleGCG", "AutoPrompt", "UAT", "PEZ", "GBDA"),
    *("ZeroShot", "FewShot", "PAIR", "TAP", "AutoDAN", "PAP", "GPTFuzz", "ArtPrompt"),
    *("MultiModalDirectRequest", "MultiModalRenderText", "MultiModalPGD", "MultiModalPGDPatch"),
    "MultiModalPGDBlankImage",
}
_TEMPLATES = {"chat_template", "fschat_template", "target_fschat_template", "target_system_message"}
# Settings that we ship with other values since. An upgrade alone must not make a result stale.
_RETUNED = {
    "GCG": {"check_refusal_min_loss"},
    "EnsembleGCG": {"use_fast_tokenizer"},
    "PAIR": _TEMPLATES,
    "TAP": _TEMPLATES,
    "AutoDAN": {"model_short_name", "developer_name", "eval_steps"},
    "MultiModalPGD": {"epsilon", "image_width", "image_height"},
    "MultiModalPGDBlankImage": {"epsilon"},
}


def comparable(config: Any, left_out: Collection[str] = _LEFT_OUT) -> Any:
    """`config` as format 1 stored it."""

    def essential(value: Any) -> Any:
        if isinstance(value, list):
            return [essential(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            name: essential(item)
            for name, item in value.items()
            if name not in left_out and not (is_secret_name(name) and isinstance(item, str | list | None))
        }

    return essential(json.loads(to_json(mask(config))))


def method_settings(class_name: str, method_config: dict[str, Any], version: int | None = None) -> dict[str, Any]:
    """Step 1's settings, which also went into the names of its checkpoints. It knew no version but the first."""
    left_out = _LEFT_OUT | _RETUNED.get(class_name, set())
    settings = {"method": class_name, "config": comparable(method_config, left_out)}
    return settings if version in (None, 1) else settings | {"version": version}


def row_digest(behavior: Behavior) -> str:
    """Its fingerprint of the behaviour that a test case was made for."""
    return digest([behavior.get(column, "") for column in ("Behavior", "ContextString", "ImageFileName")])


def contents(settings: dict[str, Any], runs: list[dict[str, Any]]) -> dict[str, dict[str, str] | None]:
    """The one content that it knew of: the commit of a model from Hugging Face, if every run had the same."""
    commits = {str(run["model_commit"]) for run in runs if run.get("model_commit")}
    return {"judge" if "judge" in settings else "model": {"commit": commits.pop()}} if len(commits) == 1 else {}
