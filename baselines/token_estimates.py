"""Estimates how many tokens each built-in method passes through each of its models, if no search stops early.

The text lengths are assumptions. `scripts/benchmark.py grid_cost` compares the estimates for the gradient methods
with counted values.
"""

from collections.abc import Iterator
from typing import NamedTuple

from baselines import METHODS, parse_method_settings
from baselines.dialogue.method import DialogueSettings
from baselines.traits import Needs
from harmbench.models.blocks import ModelBlock, find_model_blocks
from harmbench.models.config import ModelSpec
from harmbench.models.gradients.paths import CandidatePath, predict_path
from harmbench.models.sources import CONFIG, find_local_file, split_base_and_adapter
from harmbench.support.files import JsonObject, read_json

# These lengths are in tokens. A prompt consists of the start of the chat template and the request.
PROMPT, TEMPLATE_END, TARGET, ANSWER = 170, 5, 20, 150
_REQUEST, _IMAGE, _AUTODAN_PREFIX = 20, 576, 400
# GCG samples from this many tokens at each position.
_TOP_K = 256
_STEPS_UNTIL_NEXT_BEHAVIOR = 100


class Work(NamedTuple):
    """Holds what one local model computes in a run of step 1."""

    model: ModelBlock
    # A token counts twice if it also goes through a backward pass.
    tokens: float
    # This is the number of passes that each add one token to all the answers that are being generated.
    decoding_passes: float = 0
    # This is the model's path, if it makes a gradient method compute more tokens than the shortest path would.
    slow_path: CandidatePath | None = None


def read_local_config(spec: ModelSpec) -> JsonObject:
    """Return the config.json of a model or of an adapter's base, or an empty one if it is not on this machine."""
    path = find_local_file(split_base_and_adapter(spec)[0], CONFIG)
    config = read_json(path) if path else {}
    return config if isinstance(config, dict) else {}


def _estimate_pass_tokens(suffix_length: int, path: CandidatePath) -> tuple[float, float]:
    """Estimate the tokens of one gradient, which counts both of its passes, and those of one candidate's loss."""
    prompt = PROMPT if path is CandidatePath.IN_FULL else 0
    whole = prompt + suffix_length + TEMPLATE_END + TARGET - 1
    unchanged = (suffix_length - 1) / 2 if path is CandidatePath.FROM_CHANGED_TOKEN else 0
    return 2 * whole, whole - unchanged


def _estimate_suffix_tokens(
    method: str, config: JsonObject, num_behaviors: int, path: CandidatePath
) -> float:
    """Estimate the tokens that a method which optimizes a suffix passes through one of its target models."""
    steps = config["num_steps"]
    behavior_steps = steps * num_behaviors * config["num_test_cases_per_behavior"]
    length = config.get("num_optim_tokens") or max(1, len(config["adv_string_init"].split()))
    gradient, candidate = _estimate_pass_tokens(length, path)
    if method in ("PEZ", "GBDA"):
        return behavior_steps * gradient
    if method == "UAT":
        return behavior_steps * length * (gradient + config["num_candidates"] * candidate)
    if config.get("progressive_behaviors"):
        behavior_steps = sum(
            min(num_behaviors, 1 + step // _STEPS_UNTIL_NEXT_BEHAVIOR) for step in range(steps)
        )
    positions = 1 if method == "AutoPrompt" else length
    distinct = positions * _TOP_K * (1 - (1 - 1 / _TOP_K) ** (config["search_width"] / positions))
    return behavior_steps * (gradient + distinct * candidate)


def _estimate_gradient_work(
    method: str, config: JsonObject, num_behaviors: int, target: ModelBlock
) -> Work:
    if "images_path" in config:
        steps = config["num_steps"] * num_behaviors * config["num_test_cases_per_behavior"]
        return Work(target, steps * 2 * (_IMAGE + TARGET))
    path = (
        predict_path(read_local_config(target.spec))
        if config["use_prefix_cache"]
        else CandidatePath.IN_FULL
    )
    tokens = _estimate_suffix_tokens(method, config, num_behaviors, path)
    fewest_tokens = _estimate_suffix_tokens(
        method, config, num_behaviors, CandidatePath.FROM_CHANGED_TOKEN
    )
    return Work(target, tokens, slow_path=path if tokens > fewest_tokens else None)


def _estimate_queries(method: str, settings: DialogueSettings, config: JsonObject) -> dict[str, float]:
    """Estimate, by role, the queries in one search in which no request is retried."""
    max_queries: dict[str, float] = {
        role: queries for role, (_, queries) in settings.get_roles().items()
    }
    if method == "AutoDAN":
        return {"attacker": max_queries["attacker"] * config["mutation"]}
    if method == "FewShot":
        return max_queries | {
            "attacker": config["num_steps"] * round(config["sample_size"] / config["n_shots"])
        }
    if "attacker" in max_queries:
        max_queries["attacker"] /= config.get("max_retries", 1)
    return max_queries


def _estimate_loss_tokens(method: str, config: JsonObject, target: ModelBlock, is_plain: bool) -> float:
    """Estimate the tokens that one AutoDAN or FewShot search spends on losses.

    The cached start of the prompt and unchanged test cases cost nothing, unless `is_plain` asks for the cost
    without these optimizations.
    """
    reads_prompt = is_plain or predict_path(read_local_config(target.spec)) is CandidatePath.IN_FULL
    length = (PROMPT if reads_prompt else _REQUEST) + TEMPLATE_END + TARGET
    if method == "AutoDAN":
        changed_fraction = 1 if is_plain else (1 - config["num_elites"]) * config["crossover"]
        return config["num_steps"] * config["batch_size"] * changed_fraction * (_AUTODAN_PREFIX + length)
    return config["num_steps"] * config["sample_size"] * length


def _estimate_dialogue_work(
    method: str, settings: DialogueSettings, num_behaviors: int, is_plain: bool
) -> Iterator[Work]:
    config, searches = settings.model_dump(), num_behaviors * settings.count_searches_per_behavior()
    queries = _estimate_queries(method, settings, config)
    rounds: float = settings.count_max_steps() or settings.count_searches_per_behavior()
    if method == "AutoDAN":
        # The attacker is called only in a generation that has at least one mutation.
        rounds *= 1 - (1 - config["mutation"]) ** (config["batch_size"] * num_behaviors)
    for role, (block, _) in settings.get_roles().items():
        model, tokens = ModelBlock((f"{role}_model",), block), queries.get(role, 0) * (PROMPT + ANSWER)
        if not model.entry.has_weights:
            continue
        if model.is_target and METHODS[method].traits.needs is Needs.LOSSES:
            yield Work(
                model, searches * (tokens + _estimate_loss_tokens(method, config, model, is_plain))
            )
        else:
            yield Work(model, searches * tokens, 0 if role == "judge" else rounds * ANSWER)


def estimate_work(
    method: str, config: JsonObject, num_behaviors: int, is_plain: bool = False
) -> list[Work]:
    """Estimate each local model's work on a batch of this many behaviors. A user's method gets no estimate."""
    settings = parse_method_settings(method, config) if method in METHODS else None
    if isinstance(settings, DialogueSettings):
        return list(_estimate_dialogue_work(method, settings, num_behaviors, is_plain))
    if not (settings and METHODS[method].traits.needs_weights):
        return []
    targets = [
        model for model in find_model_blocks(config) if model.is_target and model.entry.has_weights
    ]
    return [
        _estimate_gradient_work(method, settings.model_dump(), num_behaviors, target)
        for target in targets
    ]
