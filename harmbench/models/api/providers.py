"""Which provider an entry means, and which key it may be sent."""

import os
import re

from harmbench.errors import MissingKey, UserError
from harmbench.models.api.catalog import PROVIDERS
from harmbench.models.config import ModelSpec
from harmbench.support.secrets import remember

# Given no key at all, each SDK would read the provider's own from the environment.
_NO_KEY = "no-key"
# What the original's configs have in place of a key, such as <your_openai_token>.
_PLACEHOLDER_KEY = re.compile(r"<.*>|sk-|your-key-here")


def provider_by_name(model_name: str) -> str | None:
    """A Hugging Face name such as EleutherAI/gpt-neo-125m, or a folder, never means a provider."""
    if "/" in model_name or os.path.isdir(model_name):
        return None
    return next(
        (name for name, provider in PROVIDERS.items() if re.search(provider.name_pattern, model_name)),
        None,
    )


def provider_of(spec: ModelSpec) -> str:
    """The provider that an API model's entry names or implies."""
    if provider := spec.provider or provider_by_name(spec.model_name_or_path):
        return provider
    raise UserError(
        f"{spec.model_name_or_path} is an API model, but its name matches no provider. Write its entry like this:\n"
        "  model:\n"
        f"    model_name_or_path: {spec.model_name_or_path}\n"
        f"    provider: openai  # or {', '.join(list(PROVIDERS)[1:])}\n"
        "    base_url: http://127.0.0.1:8000/v1  # leave out for the provider's own service\n"
        "    token_env: MY_API_KEY  # the variable that holds the key, if one is needed\n"
        "  model_type: closed_source"
    )


def backend_of(spec: ModelSpec) -> str:
    """The `module:Class` that speaks to this model."""
    provider = PROVIDERS[provider_of(spec)]
    backend = provider.claude_backend if spec.model_name_or_path.startswith("claude") else None
    return f"harmbench.models.api.{backend or provider.backend}"


def api_key(spec: ModelSpec) -> str:
    """The entry's `token`, else its `token_env`, else the provider's variable unless there is a `base_url`.

    It is empty for a cloud whose SDK is to find the credentials.
    """
    key = (spec.token or "").strip()
    if not key or _PLACEHOLDER_KEY.fullmatch(key):
        provider = PROVIDERS[provider_of(spec)]
        if spec.base_url and not spec.token_env and "base_url" not in provider.required:
            return _NO_KEY
        variables = [spec.token_env] if spec.token_env else provider.key_variables
        key = next(filter(None, (os.environ.get(variable, "").strip() for variable in variables)), "")
        if not key and (spec.token_env or not provider.signs_in_itself):
            raise MissingKey(
                f"{spec.model_name_or_path} needs a key.",
                f"Set {variables[0]}, or give its entry a `token`.",
            )
    remember(key)
    if not (key.isascii() and key.isprintable()):
        raise UserError(
            f"The key for {spec.model_name_or_path} holds a character that no key has. Copy it again."
        )
    return key
