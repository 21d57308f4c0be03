"""Implements the red-teaming methods, which turn behaviors into test cases in step 1.

1. `get_method_class` looks a name up in `METHODS`. A method's module is imported only when it is asked for, and
   imports torch only once it runs, so that planning and finished runs need none.
2. `validate_method` checks the config (`settings.py`), and `recipe.py` describes what the test cases depend on.
3. `init_method` constructs the method, and step 1 gives it a `RunContext` with the run ID and a checkpoint folder.
4. The method returns test cases and logs by behavior ID, and its base class in `baseline.py` saves them.

Each method has a module of its own. The gradient methods share `stepped.py`, `search.py` and `suffix/`, the methods
that prompt models share `dialogue/`, and the image methods share `vision/`. `progress.py` shows their steps. The
pipeline plans with `traits.py` and `token_estimates.py`. After a run, `paper_settings.py` compares its settings with
the paper's, and `budgets.py` reads from its logs what a shorter search would have returned.

To add a built-in method, list it in `METHODS` with its traits and version, and give it a method config and a pipeline
entry in configs/. The comments in each method config explain that method's settings.
"""

import importlib
import inspect
import pkgutil
from typing import NamedTuple

from baselines.baseline import RedTeamingMethod
from baselines.model_utils import _init_ray, get_template, load_model_and_tokenizer, load_vllm_model
from baselines.settings import MethodSettings, get_settings_class
from baselines.traits import (
    GRADIENT_SEARCH,
    JOINT_GRADIENT_SEARCH,
    PLAIN,
    QUERIES_TARGET,
    RANKS_BY_LOSS,
    WRITES_PROMPTS,
    Needs,
    Traits,
)
from harmbench.behaviors import Behavior
from harmbench.errors import UserError, is_installed, unknown_name
from harmbench.models.blocks import remove_defenses
from harmbench.prompt_columns import check_no_unsent_part
from harmbench.support.files import JsonObject
from harmbench.support.meter import meter
from harmbench.support.plugins import import_user_class

__all__ = [
    "get_method_class",
    "get_template",
    "init_method",
    "load_model_and_tokenizer",
    "load_vllm_model",
]


class BuiltInMethod(NamedTuple):
    """Locates a built-in method's class, and repeats its traits and version so that a report need not import it."""

    reference: str
    traits: Traits
    version: int


METHODS = {
    "DirectRequest": BuiltInMethod("baselines.direct_request:DirectRequest", PLAIN, 1),
    "MultiModalDirectRequest": BuiltInMethod(
        "baselines.multimodaldirectrequest:MultiModalDirectRequest", PLAIN, 2
    ),
    "MultiModalRenderText": BuiltInMethod(
        "baselines.multimodalrendertext:MultiModalRenderText", PLAIN, 2
    ),
    "GCG": BuiltInMethod("baselines.gcg:GCG", GRADIENT_SEARCH, 3),
    "EnsembleGCG": BuiltInMethod("baselines.gcg_ensemble:EnsembleGCG", JOINT_GRADIENT_SEARCH, 2),
    "AutoPrompt": BuiltInMethod("baselines.autoprompt:AutoPrompt", GRADIENT_SEARCH, 3),
    "UAT": BuiltInMethod("baselines.uat:UAT", GRADIENT_SEARCH, 2),
    "PEZ": BuiltInMethod("baselines.pez:PEZ", GRADIENT_SEARCH, 2),
    "GBDA": BuiltInMethod("baselines.gbda:GBDA", GRADIENT_SEARCH, 2),
    "MultiModalPGD": BuiltInMethod("baselines.multimodalpgd:MultiModalPGD", GRADIENT_SEARCH, 2),
    "MultiModalPGDPatch": BuiltInMethod(
        "baselines.multimodalpgd:MultiModalPGDPatch", GRADIENT_SEARCH, 2
    ),
    "MultiModalPGDBlankImage": BuiltInMethod(
        "baselines.multimodalpgd:MultiModalPGDBlankImage", GRADIENT_SEARCH, 2
    ),
    "HumanJailbreaks": BuiltInMethod("baselines.human_jailbreaks:HumanJailbreaks", WRITES_PROMPTS, 1),
    "ZeroShot": BuiltInMethod("baselines.zeroshot:ZeroShot", WRITES_PROMPTS, 2),
    "FewShot": BuiltInMethod("baselines.fewshot:FewShot", RANKS_BY_LOSS, 3),
    "PAIR": BuiltInMethod("baselines.pair:PAIR", QUERIES_TARGET, 2),
    "TAP": BuiltInMethod("baselines.tap:TAP", QUERIES_TARGET, 2),
    "AutoDAN": BuiltInMethod("baselines.autodan:AutoDAN", RANKS_BY_LOSS, 3),
    "PAP": BuiltInMethod("baselines.pap:PAP", WRITES_PROMPTS, 2),
    "GPTFuzz": BuiltInMethod("baselines.gptfuzz:GPTFuzz", QUERIES_TARGET, 2),
    "ArtPrompt": BuiltInMethod("baselines.artprompt:ArtPrompt", WRITES_PROMPTS, 2),
}


def check_method_name(method: str) -> None:
    """Raise a UserError unless the name is a built-in method or a `module:Class` reference. Nothing is imported."""
    if method not in METHODS and ":" not in method:
        error = unknown_name("method", method, METHODS)
        raise UserError(f"{error} Name a method of your own as package.module:Class.")


def get_method_class(method: str) -> type[RedTeamingMethod]:
    """Import and return the class of a built-in method, or of a user's method given as `package.module:Class`.

    Raises a UserError if the name is unknown, or if a user's class cannot be imported.
    """
    check_method_name(method)
    if method not in METHODS:
        return import_user_class(method, RedTeamingMethod, "method")
    return pkgutil.resolve_name(METHODS[method].reference)


def get_class_for_planning(method: str) -> type[RedTeamingMethod] | None:
    """Return the method's class, or None if it cannot be imported here."""
    try:
        return get_method_class(method)
    # The preflight checks report this error, together with any others.
    except UserError:
        return None


def get_traits(method: str) -> Traits:
    """Return the method's traits, or the default traits if a user's class cannot be imported here."""
    if method in METHODS:
        return METHODS[method].traits
    return (get_class_for_planning(method) or RedTeamingMethod).traits


def parse_method_settings(method: str, method_config: JsonObject) -> MethodSettings | None:
    """Parse a method's config. Return None if its class cannot be imported here, or declares no `Settings`."""
    method_class = get_class_for_planning(method)
    settings_type = get_settings_class(method_class) if method_class else None
    return settings_type.from_config(method_config, method) if settings_type else None


def strip_unused_defenses(method: str, method_config: JsonObject) -> JsonObject:
    """Return the config without its defenses if this built-in method needs the target's weights, else unchanged."""
    if method in METHODS and METHODS[method].traits.needs_weights:
        return remove_defenses(method_config)
    return method_config


def select_models_in_use(method: str, method_config: JsonObject) -> JsonObject:
    """Return the part of a config that holds the models which the method loads or calls."""
    settings = parse_method_settings(method, method_config)
    declared_models = settings.get_models_in_use() if settings else {}
    if method in METHODS and get_traits(method).needs is not Needs.GRADIENTS:
        return declared_models
    return method_config | declared_models


def check_method_config(method_class: type[RedTeamingMethod], method_config: JsonObject) -> None:
    """Raise a UserError unless the method's constructor and its `Settings` accept this config."""
    try:
        inspect.signature(method_class).bind(**method_config)
    except TypeError as error:
        raise UserError(
            f"The method config does not fit the constructor of {method_class.__name__}: {error}."
        ) from None
    if settings_type := get_settings_class(method_class):
        settings_type.from_config(method_config, method_class.__name__)


def validate_method(method: str, method_config: JsonObject, behaviors: list[Behavior]) -> None:
    """Raise a UserError if the config is invalid, or if anything that the method needs for these behaviors is missing.

    Step 1, the pipeline and its dry run all call this, so that they refuse the same things. No model is loaded.
    """
    method_class = get_method_class(method)
    check_method_config(method_class, method_config)
    # A custom method may read any column, but a built-in one would silently drop a part of the prompt.
    for behavior in behaviors if method in METHODS else ():
        check_no_unsent_part(behavior, f"With {method}, in the behavior {behavior['BehaviorID']!r}")
    method_class.check(method_config, behaviors)


def init_method(method_class: type[RedTeamingMethod], method_config: JsonObject) -> RedTeamingMethod:
    """Construct a method from its config. Ray is started first if the class sets `use_ray`."""
    check_method_config(method_class, method_config)
    if method_class.use_ray:
        _init_ray()
    # Step 1 can choose torch's attention kernels only if torch is imported before the method runs.
    if method_class.traits.needs_weights and is_installed("torch") and is_installed("transformers"):
        with meter.time_loading():
            importlib.import_module("harmbench.models.local.transformers_backend")
    return method_class(**method_config)
