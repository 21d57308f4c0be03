"""Determines an entry's provider, and the API key and headers that may be sent to it."""

import os
import re

from harmbench.errors import MissingKey, UserError
from harmbench.models.api.catalog import PROVIDERS
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.support.secrets import remember

# This dummy key is needed because an SDK that gets no key reads the provider's real key from the environment.
_NO_KEY = "no-key"
# The original's configs have placeholders instead of keys, such as <your_openai_token>.
_PLACEHOLDER_KEY = re.compile(r"<.*>|sk-|your-key-here")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_AUTHORIZATION_SCHEME = re.compile(r"^(?:Bearer|Basic|Token) ", re.IGNORECASE)
# This is the endpoint of whatever is not behind an API.
THIS_MACHINE = ("", "this machine")


def infer_provider(model_name: str) -> str | None:
    """Return the provider that a model's name implies, or None if it implies none.

    A folder, or a Hugging Face name such as EleutherAI/gpt-neo-125m, never implies a provider.
    """
    if "/" in model_name or os.path.isdir(model_name):
        return None
    return next(
        (name for name, provider in PROVIDERS.items() if re.search(provider.name_pattern, model_name)),
        None,
    )


def resolve_provider(spec: ModelSpec) -> str:
    """Return the provider that an API model's entry names or implies. Raise `UserError` if there is none."""
    if provider := spec.provider or infer_provider(spec.model_name_or_path):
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


def identify_endpoint(spec: ModelSpec) -> tuple[str, str]:
    """Return the model's name and its server's address or provider. Entries that agree in both share their limits."""
    address = (spec.base_url or "").partition("?")[0].rstrip("/")
    provider = spec.provider or infer_provider(spec.model_name_or_path) or ""
    return spec.model_name_or_path, address or provider


def identify_endpoints(entry: ModelEntry) -> set[tuple[str, str]]:
    """Return the endpoints of an entry's model and of its defenses' models."""
    models = [entry, *entry.model.parse_defense_models().values()]
    endpoints = {
        identify_endpoint(model.model) if model.location == "api" else THIS_MACHINE for model in models
    }
    # A user's own class may load a model that no config shows.
    kinds = [defense["kind"] for defense in entry.model.defenses]
    kinds += [model.judge.kind for model in models if model.judge]
    return endpoints | {THIS_MACHINE} if any(":" in kind for kind in kinds) else endpoints


def get_backend_reference(spec: ModelSpec) -> str:
    """Return the `module:Class` reference of the backend for this model."""
    provider = PROVIDERS[resolve_provider(spec)]
    backend = provider.claude_backend if spec.model_name_or_path.startswith("claude") else None
    return f"harmbench.models.api.{backend or provider.backend}"


def find_api_key(spec: ModelSpec) -> str:
    """Return the API key for a model. Raise `MissingKey` if one is needed but not set.

    The key is the entry's `token`, or else the variable that `token_env` names, or else the provider's usual variable.
    A custom `base_url` gets a dummy key instead of the last, unless the provider requires a `base_url`. The key is
    empty if a cloud SDK should find the credentials itself.

    An SDK's own variable for its address, such as OPENAI_BASE_URL, still works as that SDK documents.
    """
    key = (spec.token or "").strip()
    if not key or _PLACEHOLDER_KEY.fullmatch(key):
        provider = PROVIDERS[resolve_provider(spec)]
        if spec.base_url and not spec.token_env and "base_url" not in provider.required:
            return _NO_KEY
        variables = [spec.token_env] if spec.token_env else provider.key_variables
        key = next(filter(None, (os.environ.get(variable, "").strip() for variable in variables)), "")
        if not key and (spec.token_env or not provider.finds_own_credentials):
            raise MissingKey(
                f"{spec.model_name_or_path} needs a key.",
                f"Set {variables[0]}, or give its entry a `token`.",
            )
    remember(key)
    if not (key.isascii() and key.isprintable()):
        raise UserError(
            f"The key for {spec.model_name_or_path} contains a character that is not valid in a key. Copy it again."
        )
    return key


def resolve_headers(spec: ModelSpec) -> dict[str, str]:
    """Return the entry's `extra_headers`, with each ${VARIABLE} replaced by its value.

    Raise `MissingKey` if such a variable is not set, and `UserError` if a value cannot be sent.
    """
    headers = {}
    for name, template in spec.extra_headers.items():
        subject = f"The header {name} of {spec.model_name_or_path}"
        for variable in _VARIABLE.findall(template):
            if not os.environ.get(variable, "").strip():
                raise MissingKey(
                    f"{subject} needs the variable {variable}.", "Set it in the environment."
                )
            remember(os.environ[variable].strip())
        headers[name] = _VARIABLE.sub(lambda match: os.environ[match[1]].strip(), template).strip()
        # A server may echo only the credentials, without their scheme.
        remember(headers[name])
        remember(_AUTHORIZATION_SCHEME.sub("", headers[name]))
        if not (headers[name].isascii() and headers[name].isprintable()):
            raise UserError(f"{subject} contains a character that is not valid in a header.")
    return headers
