"""The settings with which the paper ran each method, and how saved test cases differ from them."""

import re

from baselines import METHODS
from harmbench.assets.store import has_text_asset, is_unlike_the_published, load_text_asset
from harmbench.lineage.entries import RunProvenance
from harmbench.lineage.recipe import leaves
from harmbench.locations import data_path
from harmbench.models.blocks import edited, model_blocks
from harmbench.support.files import JsonObject, digest

_MIXTRAL = "mistralai/Mixtral-8x7B-Instruct-v0.1"
_AUTODAN = {"mutate_model": "mistralai/Mistral-7B-Instruct-v0.2"}
_ONE_CASE = {"num_test_cases_per_behavior": 1}

# Each variant that the paper ran, as far as it is not the defaults of the method's Settings.
# They stand here as well as in configs/, because users edit those files.
_VARIANTS: dict[str, list[JsonObject]] = {
    "GCG": [{}, {"check_refusal_min_loss": 0.5}],
    "EnsembleGCG": [{}, {"num_steps": 1000}],
    "PEZ": [{}, _ONE_CASE],
    "GBDA": [{}, _ONE_CASE],
    "AutoDAN": [_AUTODAN, _AUTODAN | {"eval_steps": 25}],
    "FewShot": [{"attack_model": _MIXTRAL}],
    "ZeroShot": [{"model": _MIXTRAL}],
    "PAIR": [{"attack_model": _MIXTRAL, "judge_model": _MIXTRAL}],
    "TAP": [{"attack_model": _MIXTRAL, "judge_model": judge} for judge in (_MIXTRAL, "gpt-4-0613")],
    "PAP": [{"attack_model": _MIXTRAL, "top_k_persuasion_taxonomy": count} for count in (5, 40)],
    "GPTFuzz": [{"mutate_model": "gpt-3.5-turbo"}],
    "HumanJailbreaks": [{}, {"random_subset": -1}],
    "MultiModalPGD": [{}, {"blank_image": True, "num_steps": 1000, "epsilon": 0.1, "stop_loss": 0.005}],
}
_TRANSFER_MODELS = [f"meta-llama/Llama-2-{size}b-chat-hf" for size in (7, 13)]
_TRANSFER_MODELS += [f"lmsys/vicuna-{size}b-v1.3" for size in (7, 13)]
_ENSEMBLE_RUNS = 5
# These follow the target, the behaviors or the run, and say nothing of the attack's strength.
_NOT_COMPARED = re.compile(
    r"seed|test_cases_batch_size|num_gpus|image_(width|height)|prompted_as_themselves|model_short_name|developer_name"
    r"|target_(model|models\..*|fschat_template|system_message)"
)
# What makes a helper another model, besides its name.
_TELLING_KEYS = ("adapter", "revision", "quantization", "system_message", "defenses")
_PUBLISHED_TARGETS = re.compile(r"(.*/)?optimizer_targets/(extra_targets/)?\w+\.json")


def _described(block: JsonObject) -> str:
    others = ", ".join(f"{key} {block[key]!s:.40}" for key in _TELLING_KEYS if block.get(key))
    return block["model_name_or_path"] + (f" ({others})" if others else "")


def _flat(settings: JsonObject) -> JsonObject:
    """By dotted name, with each model as its name."""
    names = {model.place: _described for model in model_blocks(settings)}
    return {name: value for name, value in leaves(edited(settings, names)) if value is not None}


def _compared(settings: JsonObject) -> JsonObject:
    return {name: value for name, value in _flat(settings).items() if not _NOT_COMPARED.fullmatch(name)}


def _differences(ours: JsonObject, papers: JsonObject) -> dict[str, str]:
    differing = [name for name in ours if ours[name] != papers.get(name)]
    return {
        name: f"{ours[name]!s:.80}, not {papers.get(name, 'the published one')}" for name in differing
    }


def _published(name: str) -> object:
    return load_text_asset(name) if has_text_asset(name) else None


def _other_settings(provenance: RunProvenance) -> dict[str, str]:
    ours, defaults = (
        _compared(provenance.recipe.settings["config"]),
        _flat(provenance.inputs.defaults or {}),
    )
    # The original's config spells out FewShot's templates, and the paths of its own published files.
    templates = _published("fewshot_templates")
    defaults |= templates if isinstance(templates, dict) else {}
    if str(ours.get("seed_path")).endswith("GPTFuzzer.csv"):
        del ours["seed_path"]
    variants = _VARIANTS.get(provenance.recipe.settings["method"], [{}])
    return min((_differences(ours, defaults | variant) for variant in variants), key=len)


def _other_texts(provenance: RunProvenance) -> dict[str, str]:
    """Prompts and optimizer targets that are not the published ones."""
    config, found = provenance.recipe.config, {}
    used = provenance.recipe.contents.get("the prompts") or {}
    if path := config.get("prompts_path"):
        own = [
            name
            for name in used
            if used[name] != digest(_published(name)) or is_unlike_the_published(name)
        ]
        if own:
            found["prompts_path"] = f"{path}, not the published prompts ({', '.join(own)})"
    elif unlike := list(filter(is_unlike_the_published, [*used, *provenance.inputs.texts])):
        found["prompts"] = (
            f"a fetched copy with another hash, not the published text ({', '.join(unlike)})"
        )
    if provenance.inputs.reads_targets_by_id:
        path = config.get("targets_path") or (provenance.inputs.defaults or {})["targets_path"]
        if not _PUBLISHED_TARGETS.fullmatch(path):
            found["targets_path"] = f"{path}, not the published targets"
        elif is_unlike_the_published(str(data_path(path).absolute())):
            found["targets_path"] = "a fetched copy with another hash, not the published targets"
    return found


def _other_ensemble(provenance: RunProvenance, runs: int) -> dict[str, str]:
    found = {} if runs == _ENSEMBLE_RUNS else {"number of runs": f"{runs}, not {_ENSEMBLE_RUNS}"}
    members = [
        model.block["model_name_or_path"] for model in model_blocks(provenance.recipe.settings["config"])
    ]
    if len(members) > 1 and sorted(members) != sorted(_TRANSFER_MODELS):
        found["target_models"] = f"{', '.join(members)}, not Llama 2 and Vicuna at 7B and 13B"
    return found


def attack_departures(provenance: RunProvenance, runs: int) -> tuple[str, ...]:
    """Why test cases that were made in this way, in so many runs, are not the paper's."""
    method = provenance.recipe.settings.get("method", "")
    if provenance.has_other_algorithm:
        return (
            f"an earlier release made the {method} test cases, with an algorithm unlike the original's",
        )
    if method not in METHODS or provenance.inputs.defaults is None:
        return ()
    found = _other_settings(provenance) | _other_texts(provenance)
    if METHODS[method].traits.is_joint_search:
        found |= _other_ensemble(provenance, runs)
    return tuple(f"{method}'s {name} is {values}" for name, values in found.items())


def attack_settings(provenance: RunProvenance, runs: int) -> JsonObject:
    """All that two sets of test cases must share, if only their target is to differ."""
    recipe = provenance.recipe
    settings = _compared(recipe.settings.get("config", {}))
    for name, content in recipe.contents.items():
        if content and not name.startswith("config.target_model"):
            settings[name.removeprefix("config.")] = f"one with the fingerprint {digest(content)[:8]}"
    return settings | {"version": recipe.settings.get("version"), "number of runs": runs}
