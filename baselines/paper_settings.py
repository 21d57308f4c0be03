"""Lists the settings with which the paper ran each method, and describes how a run differs from them."""

import re

from baselines import METHODS
from harmbench.assets.store import differs_from_published, has_text_asset, load_text_asset
from harmbench.lineage.entries import RunProvenance
from harmbench.lineage.recipe import flatten_settings
from harmbench.locations import resolve_data_path
from harmbench.models.blocks import apply_edits, find_model_blocks
from harmbench.support.files import JsonObject, digest

_MIXTRAL = "mistralai/Mixtral-8x7B-Instruct-v0.1"
_AUTODAN = {"mutate_model": "mistralai/Mistral-7B-Instruct-v0.2"}
_ONE_CASE = {"num_test_cases_per_behavior": 1}

# Each variant that the paper ran is listed by its differences from the defaults of the method's Settings.
# The variants are repeated here, although configs/ has them too, because users edit those files.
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
# These settings depend on the target, the behaviors or the run, and say nothing about the attack's strength.
_NOT_COMPARED = re.compile(
    r"seed|test_cases_batch_size|num_gpus|image_(width|height)|prompted_as_themselves|model_short_name|developer_name"
    r"|target_(model|models\..*|fschat_template|system_message)"
)
# Besides its name, these keys make an attacker or a judge a different model.
_MODEL_IDENTITY_KEYS = ("adapter", "revision", "quantization", "system_message", "defenses")
_PUBLISHED_TARGETS = re.compile(r"(.*/)?optimizer_targets/(extra_targets/)?\w+\.json")


def _describe_model(block: JsonObject) -> str:
    """Return a model's name, followed by any settings that make it a different model."""
    details = ", ".join(f"{key} {block[key]!s:.40}" for key in _MODEL_IDENTITY_KEYS if block.get(key))
    return block["model_name_or_path"] + (f" ({details})" if details else "")


def _flatten(settings: JsonObject) -> JsonObject:
    """Flatten nested settings to dotted names, replacing each model's block with a description of the model."""
    edits = {model.key_path: _describe_model for model in find_model_blocks(settings)}
    return {
        name: value
        for name, value in flatten_settings(apply_edits(settings, edits))
        if value is not None
    }


def _select_compared_settings(settings: JsonObject) -> JsonObject:
    """Return the flattened settings that bear on the attack's strength."""
    return {
        name: value for name, value in _flatten(settings).items() if not _NOT_COMPARED.fullmatch(name)
    }


def _describe_differences(actual: JsonObject, paper_values: JsonObject) -> dict[str, str]:
    differing = [name for name in actual if actual[name] != paper_values.get(name)]
    return {
        name: f"{actual[name]!s:.80}, not {paper_values.get(name, 'the published one')}"
        for name in differing
    }


def _load_published(name: str) -> object:
    """Return the published text of this name, or None if it has not been fetched."""
    return load_text_asset(name) if has_text_asset(name) else None


def _compare_settings(provenance: RunProvenance) -> dict[str, str]:
    """Describe, by setting name, how the run differs from the closest variant that the paper ran."""
    actual = _select_compared_settings(provenance.recipe.settings["config"])
    defaults = _flatten(provenance.inputs.defaults or {})
    # The original's config spells out FewShot's templates, and the paths of its own published files.
    templates = _load_published("fewshot_templates")
    defaults |= templates if isinstance(templates, dict) else {}
    if str(actual.get("seed_path")).endswith("GPTFuzzer.csv"):
        del actual["seed_path"]
    variants = _VARIANTS.get(provenance.recipe.settings["method"], [{}])
    return min((_describe_differences(actual, defaults | variant) for variant in variants), key=len)


def _compare_texts(provenance: RunProvenance) -> dict[str, str]:
    """Describe, by setting name, the prompts and optimizer targets that are not the published ones."""
    config, differences = provenance.recipe.config, {}
    prompt_digests = provenance.recipe.contents.get("the prompts") or {}
    if path := config.get("prompts_path"):
        replaced = [
            name
            for name in prompt_digests
            if prompt_digests[name] != digest(_load_published(name)) or differs_from_published(name)
        ]
        if replaced:
            differences["prompts_path"] = f"{path}, not the published prompts ({', '.join(replaced)})"
    elif altered := list(filter(differs_from_published, [*prompt_digests, *provenance.inputs.texts])):
        differences["prompts"] = (
            f"a fetched copy with another hash, not the published text ({', '.join(altered)})"
        )
    if provenance.inputs.reads_targets_by_id:
        path = config.get("targets_path") or (provenance.inputs.defaults or {})["targets_path"]
        if not _PUBLISHED_TARGETS.fullmatch(path):
            differences["targets_path"] = f"{path}, not the published targets"
        elif differs_from_published(str(resolve_data_path(path).absolute())):
            differences["targets_path"] = "a fetched copy with another hash, not the published targets"
    return differences


def _compare_ensemble(provenance: RunProvenance, runs: int) -> dict[str, str]:
    """Describe how an ensemble's models and number of runs differ from the paper's."""
    differences = {} if runs == _ENSEMBLE_RUNS else {"number of runs": f"{runs}, not {_ENSEMBLE_RUNS}"}
    members = [
        model.block["model_name_or_path"]
        for model in find_model_blocks(provenance.recipe.settings["config"])
    ]
    if len(members) > 1 and sorted(members) != sorted(_TRANSFER_MODELS):
        differences["target_models"] = f"{', '.join(members)}, not Llama 2 and Vicuna at 7B and 13B"
    return differences


def list_attack_departures(provenance: RunProvenance, runs: int) -> tuple[str, ...]:
    """List the ways in which test cases with this provenance and number of runs differ from the paper's."""
    method = provenance.recipe.settings.get("method", "")
    if provenance.has_older_algorithm:
        return (
            f"an earlier release made the {method} test cases, with an algorithm unlike the original's",
        )
    if method not in METHODS or provenance.inputs.defaults is None:
        return ()
    differences = _compare_settings(provenance) | _compare_texts(provenance)
    if METHODS[method].traits.is_joint_search:
        differences |= _compare_ensemble(provenance, runs)
    return tuple(f"{method}'s {name} is {values}" for name, values in differences.items())


def collect_attack_settings(provenance: RunProvenance, runs: int) -> JsonObject:
    """Return the settings that two sets of test cases must share if they are to differ only in their target."""
    recipe = provenance.recipe
    settings = _select_compared_settings(recipe.settings.get("config", {}))
    for name, content in recipe.essential_contents.items():
        if not name.startswith("config.target_model"):
            settings[name.removeprefix("config.")] = content
    return settings | {"version": recipe.settings.get("version"), "number of runs": runs}
