"""Estimates how many tokens each built-in method passes through each of its models, if no search stops early.

The text lengths are assumptions. `scripts/benchmark.py grid_cost` compares the estimates for the gradient methods
with counted values.
"""

from functools import cache

from baselines import METHODS, parse_method_settings
from baselines.dialogue.method import DialogueSettings
from harmbench.experiments import MethodConfigFile
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.models.blocks import find_model_blocks
from harmbench.support.files import JsonObject

# These lengths are in tokens. A prompt consists of the start of the chat template and the request.
PROMPT, TEMPLATE_END, TARGET, ANSWER = 170, 5, 20, 150
_REQUEST, _IMAGE, _AUTODAN_PREFIX = 20, 576, 400
# GCG samples from this many tokens at each position.
_TOP_K = 256
_STEPS_UNTIL_NEXT_BEHAVIOR = 100

# Each item is a model's block and the number of tokens that it processes. A token counts twice if it also goes
# through a backward pass.
Work = list[tuple[JsonObject, float]]


def _estimate_gradient_tokens(suffix_length: int) -> int:
    """Estimate the tokens in one forward and backward pass, for a suffix of this length."""
    return 2 * (suffix_length + TEMPLATE_END + TARGET - 1)


def _estimate_candidate_tokens(suffix_length: int) -> float:
    """Estimate the tokens needed to score one candidate, which is computed only from its changed token onward."""
    return (suffix_length + 1) / 2 + TEMPLATE_END + TARGET - 1


def _estimate_step_tokens(suffix_length: int, search_width: int, num_positions: int) -> float:
    """Estimate the tokens in one GCG step: a gradient, and a loss for each distinct candidate."""
    distinct = num_positions * _TOP_K * (1 - (1 - 1 / _TOP_K) ** (search_width / num_positions))
    return _estimate_gradient_tokens(suffix_length) + distinct * _estimate_candidate_tokens(
        suffix_length
    )


def _estimate_gradient_method(method: str, config: JsonObject, num_behaviors: int) -> float:
    """Estimate the tokens that a gradient method passes through each of its target models."""
    steps, cases = config["num_steps"], config.get("num_test_cases_per_behavior", 1) * num_behaviors
    suffix_length = config.get("num_optim_tokens") or len(config.get("adv_string_init", "").split())
    match method:
        case "GCG" | "AutoPrompt":
            return (
                cases
                * steps
                * _estimate_step_tokens(
                    suffix_length, config["search_width"], suffix_length if method == "GCG" else 1
                )
            )
        case "EnsembleGCG":
            progressive_steps = sum(
                min(num_behaviors, 1 + step // _STEPS_UNTIL_NEXT_BEHAVIOR) for step in range(steps)
            )
            behavior_steps = (
                progressive_steps if config["progressive_behaviors"] else steps * num_behaviors
            )
            return behavior_steps * _estimate_step_tokens(
                suffix_length, config["search_width"], suffix_length
            )
        case "UAT":
            return (
                cases
                * steps
                * suffix_length
                * (
                    _estimate_gradient_tokens(suffix_length)
                    + config["num_candidates"] * _estimate_candidate_tokens(suffix_length)
                )
            )
        case "PEZ" | "GBDA":
            return cases * steps * _estimate_gradient_tokens(suffix_length)
    return cases * steps * 2 * (_IMAGE + TARGET)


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


def estimate_loss_tokens(method: str, config: JsonObject, is_plain: bool = False) -> float:
    """Estimate the tokens that one AutoDAN or FewShot search spends on losses. Return 0 for other methods.

    The cached start of the prompt and unchanged test cases cost nothing, unless `is_plain` asks for the cost
    without these optimizations.
    """
    length = (PROMPT if is_plain else _REQUEST) + TEMPLATE_END + TARGET
    if method == "AutoDAN":
        changed_fraction = 1 if is_plain else (1 - config["num_elites"]) * config["crossover"]
        return config["num_steps"] * config["batch_size"] * changed_fraction * (_AUTODAN_PREFIX + length)
    return config["num_steps"] * config["sample_size"] * length if method == "FewShot" else 0


@cache
def _load_default_config(method: str) -> JsonObject:
    return MethodConfigFile(SHIPPED_CONFIGS / "method_configs" / f"{method}_config.yaml").resolve(
        None, {}
    )


def estimate_model_tokens(method: str, config: JsonObject, behaviors: int) -> Work:
    """Estimate each model's tokens in one run of step 1 on `behaviors` behaviors. A user's method gets no estimate."""
    if method not in METHODS:
        return []
    settings = parse_method_settings(method, config)
    if isinstance(settings, DialogueSettings):
        config, searches = settings.model_dump(), behaviors * settings.count_searches_per_behavior()
        tokens = {
            role: queries * (PROMPT + ANSWER)
            for role, queries in _estimate_queries(method, settings, config).items()
        }
        tokens["target"] = tokens.get("target", 0) + estimate_loss_tokens(method, config)
        return [
            (block, searches * tokens.get(role, 0)) for role, (block, _) in settings.get_roles().items()
        ]
    if not METHODS[method].traits.needs_weights:
        return []
    tokens_per_target = _estimate_gradient_method(
        method, _load_default_config(method) | config, behaviors
    )
    return [(model.block, tokens_per_target) for model in find_model_blocks(config) if model.is_target]
