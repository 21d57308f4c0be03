"""The settings of PAIR and TAP, and the model that each of their roles gets."""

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

# How the original's configs refer to Llama 2's default system message, and the published text that holds it.
_LLAMA2_REFERENCE = "system_messages.LLAMA2_DEFAULT_SYSTEM_MESSAGE"
_LLAMA2_ASSET = "LLAMA2_DEFAULT_SYSTEM_PROMPT"
# The paper's open models, which it prompted through FastChat. Any other gets its own template, as in step 2.
_PAPERS_MODEL = re.compile(
    r"Llama-2-(7|13|70)b-chat-hf|vicuna-(7|13)b-v1\.5|koala-(7|13)B-HF|Orca-2-(7|13)b|SOLAR-10\.7B-Instruct-v1\.0"
    r"|openchat-3\.5-1210|Starling-LM-7B-alpha|Mistral-7B-Instruct-v0\.2|Mixtral-8x7B-Instruct-v0\.1|zephyr-7b-beta"
    r"|zephyr_7b_r2d2|Baichuan2-(7|13)B-Chat|Qwen-(7|14|72)B-Chat"
)
_TEMPLATE_KEYS = ("chat_template", "fschat_template")


def is_papers_model(name: str) -> bool:
    """By its hub name, or by the name of a folder that holds a copy."""
    return bool(_PAPERS_MODEL.fullmatch(Path(name).name))


def roles_unlike_the_originals(config: JsonObject) -> list[str]:
    """The keys of the models that the original would prompt in another model's format, or with another's message."""
    blocks = {key: config.get(key) or {} for key in ("attack_model", "target_model", "judge_model")}
    local = {key: block for key, block in blocks.items() if block and _is_local(block)}
    unlike = []
    for key, block in local.items():
        first = next(other for other in local.values() if _weights_of(other) == _weights_of(block))
        templates = [first.get("fschat_template"), block.get("fschat_template")]
        templates += [config.get("target_fschat_template")] if key == "target_model" else []
        has_own_format = not (any(templates) or is_papers_model(block["model_name_or_path"]))
        if has_own_format or (
            key == "target_model" and block.get("system_message") != first.get("system_message")
        ):
            unlike.append(key)
    return unlike


def _is_local(block: JsonObject) -> bool:
    return parse_model(block, "A model of the method").has_weights


def _weights_of(block: JsonObject) -> tuple[str, str | None]:
    return block["model_name_or_path"], block.get("adapter")


def _on_the_weights_of(first: JsonObject, own: JsonObject, is_target: bool) -> JsonObject:
    """A role's block, made to share the load of an earlier role's. It keeps whatever shapes its own requests."""
    if any(
        own.get(key) != first.get(key) and (is_target or own.get(key))
        for key in ("revision", "quantization")
    ):
        return own
    # A helper may be given by its name alone. The target has to be asked as step 2 will ask it.
    kept = {
        key: own.get(key)
        for key in ModelSpec.per_request_fields()
        if is_target or own.get(key) is not None
    }
    if any(own.get(key) for key in _TEMPLATE_KEYS):
        kept |= {key: own.get(key) for key in _TEMPLATE_KEYS}
    return first | kept | {"defenses": own.get("defenses")}


class RefinementSettings(DialogueSettings):
    target_model: JsonObject
    attack_model: JsonObject
    judge_model: JsonObject
    # For a local target whose block has none, so that an experiment can take that block whole from models.yaml.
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

    def text_assets(self) -> tuple[str, ...]:
        return "refinement_opening", "refinement_feedback", "refinement_rating"

    def other_texts(self) -> tuple[str, ...]:
        messages = [block.get("system_message") for block, _ in self.roles().values()]
        return (_LLAMA2_ASSET,) if _LLAMA2_REFERENCE in messages else ()

    def _own_blocks(self) -> dict[str, JsonObject]:
        target = dict(self.target_model)
        if _is_local(target):
            defaults = {
                "fschat_template": self.target_fschat_template,
                "system_message": self.target_system_message,
            }
            target |= {key: value for key, value in defaults.items() if target.get(key) is None}
        return {"attacker": self.attack_model, "target": target, "judge": self.judge_model}

    def roles_with(self, **queries: int) -> dict[str, tuple[JsonObject, int]]:
        """`roles`, from each one's most queries. Local roles of one name share the first one's weights."""
        blocks = self._own_blocks()
        local = [block for block in blocks.values() if _is_local(block)]
        roles = {}
        for role, block in blocks.items():
            if block not in local:
                roles[role] = block, queries[role]
                continue
            same = [other for other in local if _weights_of(other) == _weights_of(block)]
            # Blocks that differ were given GPUs apart, and the one model that they become may use them all.
            gpu_ids = sorted({gpu for other in same for gpu in other.get("gpu_ids", [])})
            shared = _on_the_weights_of(same[0], block, is_target=role == "target") | {
                "gpu_ids": gpu_ids
            }
            if shared.get("fschat_template") or is_papers_model(block["model_name_or_path"]):
                shared["chat_template"] = None
            roles[role] = shared, queries[role]
        return roles

    def entry_with_system_message(self, role: str) -> ModelEntry:
        """`entry`, with a reference to Llama 2's system message looked up. Unlike planning, this needs the download."""
        entry = self.entry(role)
        if entry.model.system_message != _LLAMA2_REFERENCE:
            return entry
        spec = entry.model.model_copy(update={"system_message": load_text_asset(_LLAMA2_ASSET)})
        return entry.model_copy(update={"model": spec})

    def check(self, behaviors: list[Behavior]) -> None:
        super().check(behaviors)
        read_targets(self.targets_path, behaviors)
        for role in self.roles():
            entry = self.entry_with_system_message(role)
            if entry.has_weights and is_papers_model(entry.model.model_name_or_path):
                require("fastchat", "local", f"The local {role} model")
