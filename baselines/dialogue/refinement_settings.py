"""The settings of PAIR and TAP, and the model that each of their roles gets."""

from pydantic import NonNegativeFloat, PositiveInt

from baselines.dialogue.method import Block, DialogueSettings
from baselines.settings import PUBLISHED_TARGETS, read_targets
from harmbench.assets.store import load_text_asset
from harmbench.behaviors import Behavior
from harmbench.errors import require
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.factory import entry_for_block
from harmbench.support.console import warn

# How the original's configs refer to Llama 2's default system message, and the published text that holds it.
_LLAMA2_REFERENCE = "system_messages.LLAMA2_DEFAULT_SYSTEM_MESSAGE"
_LLAMA2_ASSET = "LLAMA2_DEFAULT_SYSTEM_PROMPT"
# Losing one of these to another role's block makes a different model of it.
_TELLING_KEYS = ("system_message", "revision", "quantization", "fschat_template")


def _is_local(block: Block) -> bool:
    return not entry_for_block(ModelSpec.known_part(block), "A model of the method").is_remote


def _weights_of(block: Block) -> tuple[str, str | None]:
    return block["model_name_or_path"], block.get("adapter")


class RefinementSettings(DialogueSettings):
    target_model: Block
    attack_model: Block
    judge_model: Block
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

    def _own_blocks(self) -> dict[str, Block]:
        target = dict(self.target_model)
        if _is_local(target):
            defaults = {"fschat_template": self.target_fschat_template, "system_message": self.target_system_message}
            target |= {key: value for key, value in defaults.items() if target.get(key) is None}
        return {"attacker": self.attack_model, "target": target, "judge": self.judge_model}

    def roles_with(self, **queries: int) -> dict[str, tuple[Block, int]]:
        """`roles`, from each one's most queries. Local roles of one name all get the first one's block."""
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
            own = {"chat_template": None, "gpu_ids": gpu_ids, "defenses": block.get("defenses")}
            roles[role] = same[0] | own, queries[role]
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
        for role, own in self._own_blocks().items():
            used, _ = self.roles()[role]
            if not self.entry_with_system_message(role).is_remote:
                require("fastchat", "local", f"The local {role} model")
            if lost := [key for key in _TELLING_KEYS if own.get(key) not in (None, used.get(key))]:
                warn(f"The {role} takes the block of another role with its model, and so loses its {', '.join(lost)}.")
