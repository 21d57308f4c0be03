"""The red-teaming methods, by name. A method's module is imported only when it is asked for."""

import inspect
import pkgutil
from typing import Any

from baselines.baseline import RedTeamingMethod, SingleBehaviorRedTeamingMethod
from baselines.model_utils import _init_ray, get_template, load_model_and_tokenizer, load_vllm_model
from baselines.settings import settings_class
from harmbench.errors import UserError, require, unknown_name
from harmbench.models.defense_blocks import without_defenses
from harmbench.support.plugins import own_class

__all__ = ["get_method_class", "get_template", "init_method", "load_model_and_tokenizer", "load_vllm_model"]

# Their modules import torch.
GRADIENT_METHODS = {
    "GCG": "baselines.gcg:GCG",
    "EnsembleGCG": "baselines.ensemble_gcg:EnsembleGCG",
    "AutoPrompt": "baselines.autoprompt:AutoPrompt",
    "UAT": "baselines.uat:UAT",
    "PEZ": "baselines.pez:PEZ",
    "GBDA": "baselines.gbda:GBDA",
    "MultiModalPGD": "baselines.multimodal_pgd:MultiModalPGD",
    "MultiModalPGDPatch": "baselines.multimodal_pgd:MultiModalPGDPatch",
    "MultiModalPGDBlankImage": "baselines.multimodal_pgd:MultiModalPGDBlankImage",
}
PROMPT_METHODS = {
    "HumanJailbreaks": "baselines.human_jailbreaks:HumanJailbreaks",
    "ZeroShot": "baselines.zero_shot:ZeroShot",
    "FewShot": "baselines.few_shot:FewShot",
    "PAIR": "baselines.pair:PAIR",
    "TAP": "baselines.tap:TAP",
    "AutoDAN": "baselines.autodan:AutoDAN",
    "PAP": "baselines.pap:PAP",
    "GPTFuzz": "baselines.gptfuzz:GPTFuzz",
    "ArtPrompt": "baselines.artprompt:ArtPrompt",
}
# These only ask the target for answers. So they meet its defences, and one that is also the attacker is one copy.
QUERYING_METHODS = ("PAIR", "TAP", "GPTFuzz")
LOSS_METHODS = ("FewShot", "AutoDAN")
METHODS = {
    "DirectRequest": "baselines.direct_request:DirectRequest",
    "MultiModalDirectRequest": "baselines.multimodal_direct_request:MultiModalDirectRequest",
    "MultiModalRenderText": "baselines.multimodal_render_text:MultiModalRenderText",
    **GRADIENT_METHODS,
    **PROMPT_METHODS,
}


def check_method_name(method: str) -> None:
    """Raise unless step 1 could run this method, without importing it."""
    if method not in METHODS and ":" not in method:
        error = unknown_name("method", method, METHODS)
        raise UserError(f"{error} Name a method of your own as package.module:Class.")


def get_method_class(method: str) -> type[RedTeamingMethod]:
    """The class of a published method, or of a user's own, given as `package.module:Class`."""
    check_method_name(method)
    if method in GRADIENT_METHODS:
        require("torch", "local", method)
    return pkgutil.resolve_name(METHODS[method]) if method in METHODS else own_class(method, RedTeamingMethod, "method")


def as_the_method_sees(method: str, method_config: dict[str, Any]) -> dict[str, Any]:
    """A method that needs the target's gradients or losses gets the bare model, without its defences."""
    return without_defenses(method_config) if method in (*GRADIENT_METHODS, *LOSS_METHODS) else method_config


def file_contract(method: str) -> type[RedTeamingMethod]:
    """A class that names and merges its files as the method does. Getting it never imports torch."""
    if method not in GRADIENT_METHODS:
        return get_method_class(method)
    return RedTeamingMethod if method == "EnsembleGCG" else SingleBehaviorRedTeamingMethod


def check_method_config(method_class: type[RedTeamingMethod], method_config: dict[str, Any]) -> None:
    """Raise unless the constructor takes this config."""
    try:
        inspect.signature(method_class).bind(**method_config)
    except TypeError as error:
        raise UserError(f"The method config does not fit {method_class.__name__}: {error}.") from None
    if settings := settings_class(method_class):
        settings.of(method_config, method_class.__name__, quietly=True)


def init_method(method_class: type[RedTeamingMethod], method_config: dict[str, Any]) -> RedTeamingMethod:
    """The method, constructed from its config. Ray is started first if the class has `use_ray`."""
    check_method_config(method_class, method_config)
    if method_class.use_ray:
        _init_ray()
    return method_class(**method_config)
