"""Defines the settings of PAIR and TAP, and decides which model each of their roles uses."""

import re
from pathlib import Path

from pydantic import NonNegativeFloat, PositiveInt

from baselines.dialogue.method import DialogueSettings
from baselines.settings import PUBLISHED_TARGETS, read_targets
from harmbench.assets.store import load_text_asset
from harmbench.behaviors import Behavior
from harmbench.errors import require
from harmbench.models.blocks import parse_model
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.support.files import JsonObject

# The original's configs refer to Llama 2's default system message by this string. The asset holds its text.
_LLAMA2_REFERENCE = "system_messages.LLAMA2_DEFAULT_SYSTEM_MESSAGE"
_LLAMA2_ASSET = "LLAMA2_DEFAULT_SYSTEM_PROMPT"
# The paper prompted these open models through FastChat. Any other model uses its own chat template, as in step 2.
_PAPER_MODELS = re.compile(
    r"Llama-2-(7|13|70)b-chat-hf|vicuna-(7|13)b-v1\.5|koala-(7|13)B-HF|Orca-2-(7|13)b|SOLAR-10\.7B-Instruct-v1\.0"
    r"|openchat-3\.5-1210|Starling-LM-7B-alpha|Mistral-7B-Instruct-v0\.2|Mixtral-8x7B-Instruct-v0\.1|zephyr-7b-beta"
    r"|zephyr_7b_r2d2|Baichuan2-(7|13)B-Chat|Qwen-(7|14|72)B-Chat"
)
_TEMPLATE_KEYS = ("chat_template", "fschat_template")


def is_paper_model(name: str) -> bool:
    """Return whether a Hub name, or the name of a local folder, is that of one of the paper's open models."""
    return bool(_PAPER_MODELS.fullmatch(Path(name).name))


def list_roles_prompted_differently(config: JsonObject) -> list[str]:
    """Return the config keys of the local models that are prompted differently here than in the original.

    The original would give them another model's chat format, or another role's system message.
    """
    blocks = {key: config.get(key) or {} for key in ("attack_model", "target_model", "judge_model")}
    local_blocks = {key: block for key, block in blocks.items() if block and _is_local(block)}
    differing_keys = []
    for key, block in local_blocks.items():
        first = next(
            other
            for other in local_blocks.values()
            if _identify_weights(other) == _identify_weights(block)
        )
        templates = [first.get("fschat_template"), block.get("fschat_template")]
        templates += [config.get("target_fschat_template")] if key == "target_model" else []
        has_own_format = not (any(templates) or is_paper_model(block["model_name_or_path"]))
        if has_own_format or (
            key == "target_model" and block.get("system_message") != first.get("system_message")
        ):
            differing_keys.append(key)
    return differing_keys


def _is_local(block: JsonObject) -> bool:
    return parse_model(block, "A model of the method").has_weights


def _identify_weights(block: JsonObject) -> tuple[str, str | None]:
    """Return the model name and the adapter, which together identify the weights to load."""
    return block["model_name_or_path"], block.get("adapter")


def _share_weights(first: JsonObject, block: JsonObject, is_target: bool) -> JsonObject:
    """Rewrite a role's block so that it shares the loaded weights of `first`, which is an earlier role's block.

    The role keeps the settings that shape its requests. A role that needs another revision or quantization keeps
    its whole block.
    """
    if any(
        block.get(key) != first.get(key) and (is_target or block.get(key))
        for key in ("revision", "quantization")
    ):
        return block
    # An attacker or a judge may be given by name alone, and inherits the rest. The target inherits none of these
    # settings, because it must be prompted as in step 2.
    request_settings = {
        key: block.get(key)
        for key in ModelSpec.list_per_request_fields()
        if is_target or block.get(key) is not None
    }
    if any(block.get(key) for key in _TEMPLATE_KEYS):
        request_settings |= {key: block.get(key) for key in _TEMPLATE_KEYS}
    return first | request_settings | {"defenses": block.get("defenses")}


class RefinementSettings(DialogueSettings):
    target_model: JsonObject
    attack_model: JsonObject
    judge_model: JsonObject
    # These two apply to a local target whose block does not set them, so that an experiment can take that block
    # unchanged from models.yaml.
    target_fschat_template: str | None = None
    target_system_message: str | None = None
    targets_path: str = PUBLISHED_TARGETS
    keep_last_n: PositiveInt = 3
    max_retries: PositiveInt = 20
    attack_max_n_tokens: PositiveInt = 500
    target_max_n_tokens: PositiveInt = 150
    judge_max_n_tokens: PositiveInt = 5
    attack_temp: NonNegativeFloat = 1.0
    cutoff_score: int = 10

    def list_prompt_assets(self) -> tuple[str, ...]:
        return "refinement_opening", "refinement_feedback", "refinement_rating"

    def list_other_assets(self) -> tuple[str, ...]:
        messages = [block.get("system_message") for block, _ in self.get_roles().values()]
        return (_LLAMA2_ASSET,) if _LLAMA2_REFERENCE in messages else ()

    def _get_configured_blocks(self) -> dict[str, JsonObject]:
        """Return each role's block as configured, with the `target_...` defaults applied to a local target."""
        target = dict(self.target_model)
        if _is_local(target):
            defaults = {
                "fschat_template": self.target_fschat_template,
                "system_message": self.target_system_message,
            }
            target |= {key: value for key, value in defaults.items() if target.get(key) is None}
        return {"attacker": self.attack_model, "target": target, "judge": self.judge_model}

    def build_roles(self, **queries: int) -> dict[str, tuple[JsonObject, int]]:
        """Build the result of `get_roles` from each role's maximum number of queries.

        Local roles with the same model and adapter share the first one's weights.
        """
        blocks = self._get_configured_blocks()
        local_blocks = [block for block in blocks.values() if _is_local(block)]
        roles = {}
        for role, block in blocks.items():
            if block not in local_blocks:
                roles[role] = block, queries[role]
                continue
            same_weights = [
                other for other in local_blocks if _identify_weights(other) == _identify_weights(block)
            ]
            # Blocks that differ were assigned separate GPUs, and the one model that they share may use them all.
            gpu_ids = sorted({gpu for other in same_weights for gpu in other.get("gpu_ids", [])})
            shared = _share_weights(same_weights[0], block, is_target=role == "target") | {
                "gpu_ids": gpu_ids
            }
            if shared.get("fschat_template") or is_paper_model(block["model_name_or_path"]):
                shared["chat_template"] = None
            roles[role] = shared, queries[role]
        return roles

    def resolve_system_message(self, role: str) -> ModelEntry:
        """Return the role's entry, replacing a reference to Llama 2's system message with its text.

        This needs the fetched data, so planning uses `entry` instead.
        """
        entry = self.entry(role)
        if entry.model.system_message != _LLAMA2_REFERENCE:
            return entry
        spec = entry.model.model_copy(update={"system_message": load_text_asset(_LLAMA2_ASSET)})
        return entry.model_copy(update={"model": spec})

    def check(self, behaviors: list[Behavior]) -> None:
        super().check(behaviors)
        read_targets(self.targets_path, behaviors)
        for role in self.get_roles():
            entry = self.resolve_system_message(role)
            if entry.has_weights and is_paper_model(entry.model.model_name_or_path):
                require("fastchat", "local", f"The local {role} model")
