"""Keeps keys out of files and messages."""

import hashlib
import re
from typing import Any
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(
    r"apikey|secret|passw(or)?d|authorization|credential|token(?!izer)|(^|_)(keys?|auth|cookie)($|_)"
)
# Vocabulary items, a budget, and the names of environment variables.
_PUBLIC_NAME = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|stop|special|image|reasoning)_tokens?($|_)|_env$"
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")
# Of a URL's query, only an API version is known to be harmless.
_URL_QUERY_VALUE = re.compile(r"(?<=[?&])((?!api[-_]version=)[^=&#]+=)([^&#]+)")
# The names under which the original's configs and the providers' SDKs take a credential.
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
_SHORTEST_REDACTED = 8

_known_secrets: set[str] = set()


def is_secret_name(name: object) -> bool:
    """Whether a key's name suggests that its value must not be shown."""
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|[-\s]", "_", str(name)).lower()
    return bool(_SECRET_NAME.search(snake)) and not _PUBLIC_NAME.search(snake)


def remember(secret: str) -> None:
    """From now on, `redact` removes this value from any text."""
    if len(secret) >= _SHORTEST_REDACTED:
        # A server may echo it escaped for JSON or for a URL.
        _known_secrets.update([secret, secret.replace("/", "\\/"), quote(secret, safe="")])


def redact(text: str) -> str:
    """The text without any secret that has been remembered."""
    for secret in sorted(_known_secrets.copy(), key=len, reverse=True):
        text = text.replace(secret, "[redacted]")
    return text


def _masked_url(url: str) -> str:
    for _, value in _URL_QUERY_VALUE.findall(url):
        remember(value)
        remember(unquote(value))
    return _URL_QUERY_VALUE.sub(r"\1****", _URL_PASSWORD.sub("****", url))


def mask(config: object, under_secret: bool = False) -> Any:
    """A copy of `config` with every secret starred. The secrets are remembered for `redact`."""
    if isinstance(config, dict):
        return {key: mask(value, under_secret or is_secret_name(key)) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [mask(value, under_secret) for value in config]
    if not isinstance(config, str):
        return config
    if not under_secret:
        return (
            _masked_url(config)
            if re.fullmatch(r"\w+://\S+", config)
            else _URL_PASSWORD.sub("****", config)
        )
    remember(config)
    visible = config[-4:] if len(config) >= 12 else ""
    return visible.rjust(len(config), "*")


def storable(config: object, under_secret: bool = False) -> Any:
    """`config` as JSON, for comparing later. Credentials are left out, and what only looks like one is hashed."""
    if isinstance(config, dict):
        return {
            str(key): storable(value, under_secret or is_secret_name(key))
            for key, value in config.items()
            if not (key in CREDENTIAL_NAMES and isinstance(value, str | None))
        }
    if isinstance(config, list | tuple):
        return [storable(value, under_secret) for value in config]
    if isinstance(config, str) and under_secret:
        return f"sha256:{hashlib.sha256(config.encode(errors='replace')).hexdigest()[:8]}"
    return config if isinstance(config, bool | int | float | None) else mask(str(config))
