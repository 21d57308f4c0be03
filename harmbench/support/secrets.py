"""Keeps API keys and other credentials out of files and messages."""

import functools
import hashlib
import os
import re
from typing import Any
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(
    r"apikey|secret|passw(or)?d|authorization|credential|token(?!izer)|(^|_)(keys?|auth|cookie|extra_headers)($|_)"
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
# A variable such as SORT_KEY may hold an ordinary word, which must stay in an answer.
_MIN_VARIABLE_LENGTH_IN_ANSWERS = 16
# An HTTP library's error may quote a key that we were never given. The first group is the text before the key.
_KEY_IN_A_MESSAGE = re.compile(
    r"""(
        [?&] (?!api[-_]version=) [\w.-]+ =                           # a value in a URL's query
      | (?: \b(?:Bearer|Basic|(?-i:Token))\                          # a header's value, after its scheme
          | (?:authorization|api_?key|\bkey(?:\ provided)?|token|secret|password) ['"]? \s* [:=] \s* b?['"]?
          | (?:authorization|-key) ['"],\ b?['"]                     # a header as a pair of strings
        ) (?=[\w.~+/=%-]{0,40}\d)
      | \b (?=sk-[\w-]{20}|(?:hf|gsk)_[a-z\d]{30}|AIza[\w-]{30})      # a provider's prefix
    ) [\w.~+/=%-]{8,}""",
    re.IGNORECASE | re.VERBOSE,
)

_known_secrets: set[str] = set()


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: object) -> bool:
    """Return whether a key's name suggests that its value must not be shown."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[-\s]", "_", str(name)).lower()
    return bool(_SECRET_NAME.search(snake_case)) and not _PUBLIC_NAME.search(snake_case)


def remember(secret: str) -> None:
    """Register a secret, so that `redact` and `redact_known` remove it from any text from now on."""
    if len(secret) >= _MIN_REDACTED_LENGTH:
        _known_secrets.add(secret)


def _list_keys_in_environment(min_length: int) -> list[str]:
    """Return the values of the variables whose names suggest a secret, except for paths, numbers and phrases."""
    values = (os.environ.get(name, "").strip() for name in os.environ if is_secret_name(name))
    return [
        value
        for value in values
        if len(value) >= min_length and re.fullmatch(r"(?![/~.]|\d+$)\S+", value)
    ]


def redact_known(text: str, min_variable_length: int = _MIN_VARIABLE_LENGTH_IN_ANSWERS) -> str:
    """Return an answer or other data with the registered secrets, and the environment's keys, replaced."""
    secrets = _known_secrets.union(_list_keys_in_environment(min_variable_length))
    for secret in sorted(secrets, key=len, reverse=True):
        # A server may echo it escaped for JSON or for a URL.
        for spelling in (secret, secret.replace("/", "\\/"), quote(secret, safe="", errors="replace")):
            text = text.replace(spelling, "[redacted]")
    return text


def redact(message: str) -> str:
    """Return an error message without the known secrets, and without any key in a URL or a header."""
    message = _URL_PASSWORD.sub("****", redact_known(message, _MIN_REDACTED_LENGTH))
    return _KEY_IN_A_MESSAGE.sub(r"\1[redacted]", message)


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
        remember(os.environ.get(str(config.get("token_env")), "").strip())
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
