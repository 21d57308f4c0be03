"""The red-teaming methods, by name. A method's module is imported only when it is asked for."""

import inspect
import os
import pkgutil
import sys
from typing import Any

from baselines.baseline import RedTeamingMethod, SingleBehaviorRedTeamingMethod
from baselines.model_utils import _init_ray, get_template, load_model_and_tokenizer, load_vllm_model
from baselines.settings import settings_class
from harmbench.errors import UserError, require, unknown_name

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
# They ask every role through the same backend, so a target that is also the attacker is one copy.
ONE_BACKEND_METHODS = ("PAIR", "TAP", "GPTFuzz")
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
    if method not in METHODS and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(METHODS.get(method, method))
    except (ImportError, AttributeError, ValueError) as error:
        if method in GRADIENT_METHODS:
            require("torch", "local", method)
            raise
        raise UserError(
            f"Cannot import the method {method}: {error}. "
            "Its module must be installed, on PYTHONPATH, or in the current folder."
        ) from None
    if not (inspect.isclass(found) and issubclass(found, RedTeamingMethod)):
        raise UserError(f"{method} is not a subclass of baselines.baseline.RedTeamingMethod.")
    return found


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
