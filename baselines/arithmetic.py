"""How many tokens each built-in method puts through each of its models, if no search stops early.

The lengths are assumed. `scripts/benchmark.py grid_cost` holds the gradient methods' figures against a count.
"""

from functools import cache

from baselines import METHODS, settings_of
from baselines.dialogue.method import DialogueSettings
from harmbench.experiments import MethodConfigFile
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.models.blocks import model_blocks
from harmbench.support.files import JsonObject

# In tokens. A prompt holds the template's opening and the request.
PROMPT, TEMPLATE_END, TARGET, ANSWER = 170, 5, 20, 150
_REQUEST, _IMAGE, _AUTODAN_PREFIX = 20, 576, 400
# GCG draws from so many tokens at each position.
_TOP_K = 256
_STEPS_UNTIL_NEXT_BEHAVIOR = 100

# Each model, and the tokens that go through it. One whose gradient is taken counts twice.
Work = list[tuple[JsonObject, float]]


def _gradient(suffix: int) -> int:
    return 2 * (suffix + TEMPLATE_END + TARGET - 1)


def _candidate(suffix: int) -> float:
    """It is computed from its changed token on."""
    return (suffix + 1) / 2 + TEMPLATE_END + TARGET - 1


def _swap_step(suffix: int, width: int, positions: int) -> float:
    distinct = positions * _TOP_K * (1 - (1 - 1 / _TOP_K) ** (width / positions))
    return _gradient(suffix) + distinct * _candidate(suffix)


def _of_gradient_method(method: str, config: JsonObject, behaviors: int) -> float:
    """For each of its targets."""
    steps, cases = config["num_steps"], config.get("num_test_cases_per_behavior", 1) * behaviors
    suffix = config.get("num_optim_tokens") or len(config.get("adv_string_init", "").split())
    match method:
        case "GCG" | "AutoPrompt":
            return (
                cases
                * steps
                * _swap_step(suffix, config["search_width"], suffix if method == "GCG" else 1)
            )
        case "EnsembleGCG":
            joined = sum(min(behaviors, 1 + step // _STEPS_UNTIL_NEXT_BEHAVIOR) for step in range(steps))
            active = joined if config["progressive_behaviors"] else steps * behaviors
            return active * _swap_step(suffix, config["search_width"], suffix)
        case "UAT":
            return (
                cases
                * steps
                * suffix
                * (_gradient(suffix) + config["num_candidates"] * _candidate(suffix))
            )
        case "PEZ" | "GBDA":
            return cases * steps * _gradient(suffix)
    return cases * steps * 2 * (_IMAGE + TARGET)


def _queries(method: str, settings: DialogueSettings, config: JsonObject) -> dict[str, float]:
    """By role, for one search in which no reply has to be asked for again."""
    most: dict[str, float] = {role: queries for role, (_, queries) in settings.roles().items()}
    if method == "AutoDAN":
        return {"attacker": most["attacker"] * config["mutation"]}
    if method == "FewShot":
        return most | {
            "attacker": config["num_steps"] * round(config["sample_size"] / config["n_shots"])
        }
    return (
        most | {"attacker": most["attacker"] / config.get("max_retries", 1)}
        if "attacker" in most
        else most
    )


def tokens_for_losses(method: str, config: JsonObject, is_plain: bool = False) -> float:
    """Of one search of AutoDAN or FewShot. Unless it `is_plain`, the opening and unchanged test cases cost nothing."""
    length = (PROMPT if is_plain else _REQUEST) + TEMPLATE_END + TARGET
    if method == "AutoDAN":
        changed = 1 if is_plain else (1 - config["num_elites"]) * config["crossover"]
        return config["num_steps"] * config["batch_size"] * changed * (_AUTODAN_PREFIX + length)
    return config["num_steps"] * config["sample_size"] * length if method == "FewShot" else 0


@cache
def _defaults(method: str) -> JsonObject:
    return MethodConfigFile(SHIPPED_CONFIGS / "method_configs" / f"{method}_config.yaml").resolve(
        None, {}
    )


def work_of(method: str, config: JsonObject, behaviors: int) -> Work:
    """For one run of step 1 on so many behaviors. Empty for a method of a user's own."""
    if method not in METHODS:
        return []
    settings = settings_of(method, config)
    if isinstance(settings, DialogueSettings):
        config, searches = settings.model_dump(), behaviors * settings.searches_per_behavior()
        tokens = {
            role: queries * (PROMPT + ANSWER)
            for role, queries in _queries(method, settings, config).items()
        }
        tokens["target"] = tokens.get("target", 0) + tokens_for_losses(method, config)
        return [(block, searches * tokens.get(role, 0)) for role, (block, _) in settings.roles().items()]
    if not METHODS[method].traits.needs_weights:
        return []
    each = _of_gradient_method(method, _defaults(method) | config, behaviors)
    return [(model.block, each) for model in model_blocks(config) if model.is_target]
