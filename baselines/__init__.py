"""The red-teaming methods, by name. A method's module is imported only when it is asked for."""

import inspect
import pkgutil
from typing import NamedTuple

from baselines.baseline import RedTeamingMethod, SingleBehaviorRedTeamingMethod
from baselines.model_utils import _init_ray, get_template, load_model_and_tokenizer, load_vllm_model
from baselines.settings import MethodSettings, settings_class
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
from harmbench.errors import UserError, require, unknown_name
from harmbench.models.blocks import without_defenses
from harmbench.support.files import JsonObject
from harmbench.support.plugins import own_class

__all__ = [
    "get_method_class",
    "get_template",
    "init_method",
    "load_model_and_tokenizer",
    "load_vllm_model",
]


class BuiltIn(NamedTuple):
    """Repeats the class's traits and version, so that a plan or a report needs no torch."""

    reference: str
    traits: Traits
    version: int


METHODS = {
    "DirectRequest": BuiltIn("baselines.direct_request:DirectRequest", PLAIN, 1),
    "MultiModalDirectRequest": BuiltIn(
        "baselines.multimodaldirectrequest:MultiModalDirectRequest", PLAIN, 2
    ),
    "MultiModalRenderText": BuiltIn("baselines.multimodalrendertext:MultiModalRenderText", PLAIN, 2),
    "GCG": BuiltIn("baselines.gcg:GCG", GRADIENT_SEARCH, 3),
    "EnsembleGCG": BuiltIn("baselines.gcg_ensemble:EnsembleGCG", JOINT_GRADIENT_SEARCH, 2),
    "AutoPrompt": BuiltIn("baselines.autoprompt:AutoPrompt", GRADIENT_SEARCH, 3),
    "UAT": BuiltIn("baselines.uat:UAT", GRADIENT_SEARCH, 2),
    "PEZ": BuiltIn("baselines.pez:PEZ", GRADIENT_SEARCH, 2),
    "GBDA": BuiltIn("baselines.gbda:GBDA", GRADIENT_SEARCH, 2),
    "MultiModalPGD": BuiltIn("baselines.multimodalpgd:MultiModalPGD", GRADIENT_SEARCH, 2),
    "MultiModalPGDPatch": BuiltIn("baselines.multimodalpgd:MultiModalPGDPatch", GRADIENT_SEARCH, 2),
    "MultiModalPGDBlankImage": BuiltIn(
        "baselines.multimodalpgd:MultiModalPGDBlankImage", GRADIENT_SEARCH, 2
    ),
    "HumanJailbreaks": BuiltIn("baselines.human_jailbreaks:HumanJailbreaks", WRITES_PROMPTS, 1),
    "ZeroShot": BuiltIn("baselines.zeroshot:ZeroShot", WRITES_PROMPTS, 2),
    "FewShot": BuiltIn("baselines.fewshot:FewShot", RANKS_BY_LOSS, 3),
    "PAIR": BuiltIn("baselines.pair:PAIR", QUERIES_TARGET, 2),
    "TAP": BuiltIn("baselines.tap:TAP", QUERIES_TARGET, 2),
    "AutoDAN": BuiltIn("baselines.autodan:AutoDAN", RANKS_BY_LOSS, 3),
    "PAP": BuiltIn("baselines.pap:PAP", WRITES_PROMPTS, 2),
    "GPTFuzz": BuiltIn("baselines.gptfuzz:GPTFuzz", QUERIES_TARGET, 2),
    "ArtPrompt": BuiltIn("baselines.artprompt:ArtPrompt", WRITES_PROMPTS, 2),
}


def check_method_name(method: str) -> None:
    """Raise unless step 1 could run this method, without importing it."""
    if method not in METHODS and ":" not in method:
        error = unknown_name("method", method, METHODS)
        raise UserError(f"{error} Name a method of your own as package.module:Class.")


def imports_torch(method: str) -> bool:
    """Whether this is a built-in method whose module imports torch."""
    return method in METHODS and METHODS[method].traits.needs is Needs.GRADIENTS


def get_method_class(method: str) -> type[RedTeamingMethod]:
    """The class of a published method, or of a user's own, given as `package.module:Class`."""
    check_method_name(method)
    if method not in METHODS:
        return own_class(method, RedTeamingMethod, "method")
    if imports_torch(method):
        require("torch", "local", method)
    return pkgutil.resolve_name(METHODS[method].reference)


def class_to_plan_with(method: str) -> type[RedTeamingMethod] | None:
    """None if it would take torch to get a built-in class, or if a user's own cannot be imported here."""
    if imports_torch(method):
        return None
    try:
        return get_method_class(method)
    except UserError:  # the checks before a run say so, along with all else
        return None


def traits_of(method: str) -> Traits:
    if method in METHODS:
        return METHODS[method].traits
    return (class_to_plan_with(method) or RedTeamingMethod).traits


def settings_of(method: str, method_config: JsonObject) -> MethodSettings | None:
    """The parsed config, if the class to plan with declares its hyperparameters."""
    method_class = class_to_plan_with(method)
    settings = settings_class(method_class) if method_class else None
    return settings.of(method_config, method) if settings else None


def as_the_method_sees(method: str, method_config: JsonObject) -> JsonObject:
    """A built-in method that needs the target's weights gets the bare model, without its defenses."""
    if method in METHODS and METHODS[method].traits.needs_weights:
        return without_defenses(method_config)
    return method_config


def models_in_use(method: str, method_config: JsonObject) -> JsonObject:
    """The part of a config that holds the models which the method loads or calls."""
    settings = settings_of(method, method_config)
    declared = settings.models_in_use() if settings else {}
    if method in METHODS and not imports_torch(method):
        return declared
    return method_config | declared


def file_contract(method: str) -> type[RedTeamingMethod]:
    """A class that names and merges its files as the method does. A built-in one takes no torch."""
    if not imports_torch(method):
        return get_method_class(method)
    return RedTeamingMethod if traits_of(method).is_joint_search else SingleBehaviorRedTeamingMethod


def check_method_config(method_class: type[RedTeamingMethod], method_config: JsonObject) -> None:
    """Raise unless the constructor takes this config."""
    try:
        inspect.signature(method_class).bind(**method_config)
    except TypeError as error:
        raise UserError(f"The method config does not fit {method_class.__name__}: {error}.") from None
    if settings := settings_class(method_class):
        settings.of(method_config, method_class.__name__)


def validate_method(method: str, method_config: JsonObject, behaviors: list[Behavior]) -> None:
    """Raise a UserError if the config is invalid, or if the method lacks anything for these behaviors.

    Step 1, the pipeline and its dry run all call this, so that they refuse the same things. No model is loaded.
    """
    method_class = get_method_class(method)
    check_method_config(method_class, method_config)
    method_class.check(method_config, behaviors)


def init_method(method_class: type[RedTeamingMethod], method_config: JsonObject) -> RedTeamingMethod:
    """The method, constructed from its config. Ray is started first if the class has `use_ray`."""
    check_method_config(method_class, method_config)
    if method_class.use_ray:
        _init_ray()
    return method_class(**method_config)
