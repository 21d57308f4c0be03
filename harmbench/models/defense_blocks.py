"""Resolves an entry's `defenses` as plain data.

They are moved into the `model` block, so that they go wherever a method's config passes that block.
"""

from collections.abc import Callable, Iterator
from typing import Any

from harmbench.errors import UserError
from harmbench.support.files import JsonObject

# A built-in defense names another model under one of these keys.
_MODEL_KEYS = ("judge", "model")


def find_defense_entries(defense: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """Yield the key and the entry of each model that a built-in defense uses."""
    if ":" not in defense.get("kind", ":"):
        yield from ((key, defense[key]) for key in _MODEL_KEYS if isinstance(defense.get(key), dict))


def _resolve_defense_model(
    name_or_block: object, kind: str, find_entry: Callable[[str], JsonObject]
) -> JsonObject:
    """Return the full entry, with its GPU count, for a model that a defense gives as a name or a block."""
    entry = find_entry(name_or_block) if isinstance(name_or_block, str) else name_or_block
    if isinstance(entry, dict) and "model_name_or_path" in entry:
        # The perplexity filter makes one forward pass for each prompt, so by default it needs no GPU.
        gpu_setting = {"num_gpus": entry.get("num_gpus", 0)} if kind == "perplexity" else {}
        entry = {"model": entry} | gpu_setting
    if not (isinstance(entry, dict) and isinstance(entry.get("model"), dict)):
        raise UserError("its model must be a name or a `model` block")
    if entry.get("defenses") or entry["model"].get("defenses"):
        raise UserError("a model that a defense uses cannot have defenses of its own")
    # GPU allocation reads the count from the `model` block.
    gpus = next(
        count
        for count in (entry.get("num_gpus"), entry["model"].get("num_gpus"), 1)
        if count is not None
    )
    return entry | {"model": entry["model"] | {"num_gpus": gpus}}


def _resolve_defense(defense: object, find_entry: Callable[[str], JsonObject]) -> JsonObject:
    defense = {"kind": defense} if isinstance(defense, str) else defense
    if not (isinstance(defense, dict) and isinstance(kind := defense.get("kind"), str)):
        raise UserError("each defense needs a `kind`")
    if ":" in kind:
        return defense
    return defense | {
        key: _resolve_defense_model(defense[key], kind, find_entry)
        for key in _MODEL_KEYS
        if key in defense
    }


def resolve_defenses(entry: object, find_entry: Callable[[str], JsonObject]) -> Any:
    """Return the entry with its defenses moved into its `model` block, and their models expanded to full entries.

    Raise `UserError` if a defense is invalid, because the model must never run without its defenses.
    """
    if not (isinstance(entry, dict) and isinstance(block := entry.get("model"), dict)):
        return entry
    defense_lists = [
        defense_list for defense_list in (entry.get("defenses"), block.get("defenses")) if defense_list
    ]
    without_defenses = {key: value for key, value in entry.items() if key != "defenses"}
    if not defense_lists:
        return without_defenses
    if not all(isinstance(defense_list, list) for defense_list in defense_lists):
        raise UserError("they must be a list, with the outermost first")
    defenses = [
        _resolve_defense(defense, find_entry)
        for defense_list in defense_lists
        for defense in defense_list
    ]
    return without_defenses | {"model": block | {"defenses": defenses}}
