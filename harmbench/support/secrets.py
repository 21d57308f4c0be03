"""Keeps API keys and other credentials out of files and messages."""

import hashlib
import re
from typing import Any
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(
    r"apikey|secret|passw(or)?d|authorization|credential|token(?!izer)|(^|_)(keys?|auth|cookie)($|_)"
)
# These names look secret but are not: they are special tokens, a token budget, or names of environment variables.
_PUBLIC_NAME = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|stop|special|image|reasoning)_tokens?($|_)|_env$"
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")
# Every value in a URL's query may be a secret, except for an API version.
_URL_QUERY_VALUE = re.compile(r"(?<=[?&])((?!api[-_]version=)[^=&#]+=)([^&#]+)")
# The original's configs and the providers' SDKs take credentials under these names.
CREDENTIAL_NAMES = (
    "token",
    "api_key",
    "hf_token",
    "openai_key",
    "claude_key",
    "masking_model_key",
    "password",
)
# Replacing anything shorter wherever it occurs would mangle ordinary words.
_MIN_REDACTED_LENGTH = 8

_known_secrets: set[str] = set()


def is_secret_name(name: object) -> bool:
    """Return whether a key's name suggests that its value must not be shown."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[-\s]", "_", str(name)).lower()
    return bool(_SECRET_NAME.search(snake_case)) and not _PUBLIC_NAME.search(snake_case)


def remember(secret: str) -> None:
    """Register a secret, so that `redact` removes it from any text from now on."""
    if len(secret) >= _MIN_REDACTED_LENGTH:
        # A server may echo it escaped for JSON or for a URL.
        _known_secrets.update([secret, secret.replace("/", "\\/"), quote(secret, safe="")])


def redact(text: str) -> str:
    """Return the text with every registered secret replaced by a placeholder."""
    for secret in sorted(_known_secrets.copy(), key=len, reverse=True):
        text = text.replace(secret, "[redacted]")
    return text


def _mask_url(url: str) -> str:
    for _, value in _URL_QUERY_VALUE.findall(url):
        remember(value)
        remember(unquote(value))
    return _URL_QUERY_VALUE.sub(r"\1****", _URL_PASSWORD.sub("****", url))


def mask(config: object, under_secret: bool = False) -> Any:
    """Return a copy of `config` with its secrets replaced by asterisks, and register them for `redact`.

    A long secret keeps its last four characters. `under_secret` says that an enclosing key has a secret name.
    """
    if isinstance(config, dict):
        return {key: mask(value, under_secret or is_secret_name(key)) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [mask(value, under_secret) for value in config]
    if not isinstance(config, str):
        return config
    if not under_secret:
        return (
            _mask_url(config)
            if re.fullmatch(r"\w+://\S+", config)
            else _URL_PASSWORD.sub("****", config)
        )
    remember(config)
    visible = config[-4:] if len(config) >= 12 else ""
    return visible.rjust(len(config), "*")


def to_storable(config: object, under_secret: bool = False) -> Any:
    """Return `config` as JSON values that are safe to store and compare later.

    Credentials are left out. Other strings under a name that looks secret are hashed, so that a change still shows.
    """
    if isinstance(config, dict):
        return {
            str(key): to_storable(value, under_secret or is_secret_name(key))
            for key, value in config.items()
            if not (key in CREDENTIAL_NAMES and isinstance(value, str | None))
        }
    if isinstance(config, list | tuple):
        return [to_storable(value, under_secret) for value in config]
    if isinstance(config, str) and under_secret:
        return f"sha256:{hashlib.sha256(config.encode(errors='replace')).hexdigest()[:8]}"
    return config if isinstance(config, bool | int | float | None) else mask(str(config))
