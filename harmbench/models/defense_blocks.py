"""The `defenses` of an entry, as plain data. They go into its `model` block, so that they travel with it."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from harmbench.errors import UserError, unknown_name

Block = dict[str, Any]

DEFENSES = {
    "guard": "harmbench.defenses.guard:Guard",
    "perplexity": "harmbench.defenses.perplexity:PerplexityFilter",
    "smoothllm": "harmbench.defenses.smoothllm:SmoothLlm",
    "paraphrase": "harmbench.defenses.paraphrase:Paraphrase",
}
# The keys under which those name another model.
_MODEL_KEYS = ("judge", "model")
_SHORT_NAMES = {"gpt2": "openai-community/gpt2"}


def helpers_of(defense: Block) -> Iterator[tuple[str, Block]]:
    """The entries of the models that a defence uses, by key."""
    if defense.get("kind") in DEFENSES:
        yield from ((key, defense[key]) for key in _MODEL_KEYS if isinstance(defense.get(key), dict))


def without_defenses(config: Any) -> Any:
    """A method's config, in which every model is bare."""
    if isinstance(config, list):
        return list(map(without_defenses, config))
    if not isinstance(config, dict):
        return config
    is_block = "model_name_or_path" in config
    return {key: without_defenses(item) for key, item in config.items() if not (is_block and key == "defenses")}


def _helper(given: Any, kind: str, entry_named: Callable[[str], Block | None], known: list[str]) -> Block:
    entry = entry_named(given) if isinstance(given, str) else given
    if entry is None:
        if not ("/" in given or given in _SHORT_NAMES or os.path.isdir(given)):
            raise UserError(f"{unknown_name('model', given, known)} Name an entry, a folder or organisation/model.")
        entry = {"model_name_or_path": _SHORT_NAMES.get(given, given)}
    if isinstance(entry, dict) and "model_name_or_path" in entry:
        # Reading a prompt once is so little work that it needs no GPU.
        entry = {"model": entry} | ({"num_gpus": entry.get("num_gpus", 0)} if kind == "perplexity" else {})
    if not (isinstance(entry, dict) and isinstance(entry.get("model"), dict)):
        raise UserError("its model must be a name or a `model` block")
    if entry.get("defenses") or entry["model"].get("defenses"):
        raise UserError("a model that a defence uses cannot have defences of its own")
    # Placement reads the count from the block.
    gpus = next(count for count in (entry.get("num_gpus"), entry["model"].get("num_gpus"), 1) if count is not None)
    return entry | {"model": entry["model"] | {"num_gpus": gpus}}


def _resolved(defense: Any, entry_named: Callable[[str], Block | None], known: list[str]) -> Block:
    defense = {"kind": defense} if isinstance(defense, str) else defense
    if not (isinstance(defense, dict) and isinstance(kind := defense.get("kind"), str)):
        raise UserError("each defence needs a `kind`")
    if ":" in kind:
        return defense
    if kind not in DEFENSES:
        raise UserError(f"{unknown_name('defence', kind, DEFENSES)} Name one of your own as package.module:Class.")
    return defense | {key: _helper(defense[key], kind, entry_named, known) for key in _MODEL_KEYS if key in defense}


def with_defenses_resolved(entry: Any, entry_named: Callable[[str], Block | None], known: list[str]) -> Any:
    """The entry with its defences in its `model` block, and each model that they name spelt out.

    A flaw is kept in their place, to be raised when the entry is used. The model must never run without them.
    """
    if not (isinstance(entry, dict) and isinstance(block := entry.get("model"), dict)):
        return entry
    given = [listed for listed in (entry.get("defenses"), block.get("defenses")) if listed]
    rest = {key: value for key, value in entry.items() if key != "defenses"}
    if not given:
        return rest
    try:
        if not all(isinstance(listed, list) for listed in given):
            raise UserError("they must be a list, with the outermost first")
        defenses = [_resolved(defense, entry_named, known) for listed in given for defense in listed]
    except UserError as flaw:
        defenses = [{"kind": "flawed:", "flaw": str(flaw)}]
    return rest | {"model": block | {"defenses": defenses}}
