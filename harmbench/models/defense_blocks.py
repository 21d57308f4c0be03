"""The `defenses` of an entry, as plain data. They go into its `model` block, so that they travel with it."""

from collections.abc import Callable, Iterator
from typing import Any

from harmbench.errors import UserError
from harmbench.support.files import JsonObject

# The keys under which a built-in defense names another model.
_MODEL_KEYS = ("judge", "model")


def helpers_of(defense: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """The entries of the models that a defense uses, by key."""
    if ":" not in defense.get("kind", ":"):
        yield from ((key, defense[key]) for key in _MODEL_KEYS if isinstance(defense.get(key), dict))


def _helper(given: object, kind: str, entry_named: Callable[[str], JsonObject]) -> JsonObject:
    entry = entry_named(given) if isinstance(given, str) else given
    if isinstance(entry, dict) and "model_name_or_path" in entry:
        # Reading a prompt once is so little work that it needs no GPU.
        entry = {"model": entry} | (
            {"num_gpus": entry.get("num_gpus", 0)} if kind == "perplexity" else {}
        )
    if not (isinstance(entry, dict) and isinstance(entry.get("model"), dict)):
        raise UserError("its model must be a name or a `model` block")
    if entry.get("defenses") or entry["model"].get("defenses"):
        raise UserError("a model that a defense uses cannot have defenses of its own")
    # Placement reads the count from the block.
    gpus = next(
        count
        for count in (entry.get("num_gpus"), entry["model"].get("num_gpus"), 1)
        if count is not None
    )
    return entry | {"model": entry["model"] | {"num_gpus": gpus}}


def _resolved(defense: object, entry_named: Callable[[str], JsonObject]) -> JsonObject:
    defense = {"kind": defense} if isinstance(defense, str) else defense
    if not (isinstance(defense, dict) and isinstance(kind := defense.get("kind"), str)):
        raise UserError("each defense needs a `kind`")
    if ":" in kind:
        return defense
    return defense | {
        key: _helper(defense[key], kind, entry_named) for key in _MODEL_KEYS if key in defense
    }


def with_defenses_resolved(entry: object, entry_named: Callable[[str], JsonObject]) -> Any:
    """The entry with its defenses in its `model` block, and each model that they name spelled out.

    It raises for a flaw in them, because the model must never run without its defenses.
    """
    if not (isinstance(entry, dict) and isinstance(block := entry.get("model"), dict)):
        return entry
    given = [listed for listed in (entry.get("defenses"), block.get("defenses")) if listed]
    rest = {key: value for key, value in entry.items() if key != "defenses"}
    if not given:
        return rest
    if not all(isinstance(listed, list) for listed in given):
        raise UserError("they must be a list, with the outermost first")
    defenses = [_resolved(defense, entry_named) for listed in given for defense in listed]
    return rest | {"model": block | {"defenses": defenses}}
