"""Classifies an API failure, which decides whether to retry, slow down, give up on the row, or stop the run."""

import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from enum import Enum, auto

from harmbench.errors import UserError
from harmbench.models.api import provider_codes
from harmbench.models.api.error_details import ErrorDetails, parse_error_details


class EndpointError(UserError):
    """No request can succeed, because the key is bad, the model is unknown or the endpoint is dead."""


class ErrorInReply(Exception):
    """A response had HTTP status 200 but contained an error, possibly after some text."""

    def __init__(self, error: object, text: object = "") -> None:
        self.body = json.dumps({"error": error}, default=str)
        self.text = text if isinstance(text, str) else ""


class FailureKind(Enum):
    """Lists the kinds of failure. The dispatcher retries the first four."""

    TRANSIENT = auto()
    THROTTLED = auto()
    TIMED_OUT = auto()
    UNREACHABLE = auto()
    # A 403 may apply to a single prompt, or to every request with this key and model.
    FORBIDDEN = auto()
    REJECTED = auto()
    BLOCKED = auto()
    FATAL = auto()


@dataclass(frozen=True)
class ApiFailure:
    """Describes a failed API call. It is returned rather than raised, so that the dispatcher can retry the call."""

    kind: FailureKind
    message: str
    retry_after: float | None = None
    details: ErrorDetails = field(default_factory=ErrorDetails)


# With any other status, a content filter's code points to an outage of the filter or a problem with the account.
_BLOCK_STATUSES = (200, 400, 403, 406, 422, 451)
_UNKNOWN_MODEL = (
    r"\b(invalid|unknown|no such) model\b|\bmodel\b.{0,100}(not found|does not exist)|is pinned to"
    r"|model identifier is invalid"
)
_DAILY_QUOTA = r"\bper day\b|\bdaily (limit|quota)"
# The cloud libraries raise exceptions with these names when they find no credentials.
_CREDENTIAL_ERRORS = {"DefaultCredentialsError", "RefreshError", "BotoCoreError"}


def _parse_retry_after(headers: Mapping[str, str], body: str) -> float | None:
    """Return the number of seconds that the server asks us to wait, or None if it does not say."""
    number = r"\d+(?:\.\d+)?"
    milliseconds = headers.get("retry-after-ms") or headers.get("x-ms-retry-after-ms") or ""
    if re.fullmatch(number, milliseconds):
        return float(milliseconds) / 1000
    in_body = re.search(
        rf"(?:retryDelay\W+|(?:try again in|retry after|retry in) )({number}) ?s", body, re.IGNORECASE
    )
    value = headers.get("retry-after") or (in_body[1] if in_body else "")
    if re.fullmatch(number, value):
        return float(value)
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _classify_status(
    status: int, details: ErrorDetails, block_codes: Collection[str], has_retry_after: bool
) -> tuple[FailureKind, str]:
    """Return the kind of failure and its cause. The cause is empty unless the failure is fatal."""
    has_block_code = provider_codes.normalize_codes(details.codes) & (
        provider_codes.BLOCK_CODES | provider_codes.normalize_codes(block_codes)
    )
    if status in _BLOCK_STATUSES and (has_block_code or details.matches(provider_codes.BLOCK_MESSAGE)):
        return FailureKind.BLOCKED, ""
    if status == 401 or (status < 500 and details.matches(provider_codes.BAD_KEY)):
        return FailureKind.FATAL, "the key was refused"
    if status == 402 or (status < 500 and details.matches(provider_codes.NO_CREDIT)):
        return FailureKind.FATAL, "the account has no credit"
    if status == 429 and details.matches(_DAILY_QUOTA) and not has_retry_after:
        return FailureKind.FATAL, "the day's quota is spent"
    if status in (429, 529):
        return FailureKind.THROTTLED, ""
    if status in (408, 409) or not 400 <= status < 500:
        return FailureKind.TRANSIENT, ""
    if status in (404, 405) or details.matches(_UNKNOWN_MODEL):
        return FailureKind.FATAL, "the model or the route is unknown"
    return (FailureKind.FORBIDDEN if status == 403 else FailureKind.REJECTED), ""


def classify_http_error(
    status: int,
    body: str,
    headers: Mapping[str, str],
    sent: Sequence[str] = (),
    block_codes: Collection[str] = (),
) -> ApiFailure:
    """Classify an HTTP error. `sent` holds the request's texts, and `block_codes` the entry's extra filter codes."""
    message, details = f"HTTP {status}: {body}", parse_error_details(body, sent)
    if status == 200:  # The real status may be among the error's codes.
        status = next(
            (int(code) for code in details.codes if re.fullmatch(r"[45][0-9][0-9]", code)), status
        )
    kind, cause = _classify_status(
        status, details, block_codes, has_retry_after="retry-after" in headers
    )
    retry_after = (
        _parse_retry_after(headers, body)
        if kind in (FailureKind.THROTTLED, FailureKind.TRANSIENT)
        else None
    )
    return ApiFailure(kind, f"{cause} ({message})" if cause else message, retry_after, details)


def classify_exception(
    error: Exception, sent: Sequence[str] = (), block_codes: Collection[str] = ()
) -> ApiFailure:
    """Classify an exception from any of the four SDKs, which share no base class."""
    if isinstance(error, ErrorInReply):
        return classify_http_error(200, error.body, {}, sent, block_codes)
    response = getattr(error, "raw_response", None) or getattr(error, "response", None)
    if response is not None and getattr(response, "status_code", 200) >= 300:
        return classify_http_error(
            response.status_code, response.text, response.headers, sent, block_codes
        )

    chain = [error, *([error.__cause__] if error.__cause__ else [])]
    names = {cls.__name__ for link in chain for cls in type(link).__mro__}
    message = f"{type(chain[-1]).__name__}: {chain[-1]}"
    if names & _CREDENTIAL_ERRORS or "could not resolve credentials" in message.lower():
        return ApiFailure(FailureKind.FATAL, f"cannot sign in ({message})")
    if names & {"ConnectError", "ConnectTimeout", "UnsupportedProtocol", "ProxyError"}:
        return ApiFailure(FailureKind.UNREACHABLE, f"cannot connect ({message})")
    if names & {"TimeoutException", "APITimeoutError"}:
        return ApiFailure(FailureKind.TIMED_OUT, "the request timed out")
    if names & {"TransportError", "APIConnectionError"}:
        return ApiFailure(FailureKind.TRANSIENT, f"the connection broke ({message})")
    return ApiFailure(FailureKind.TRANSIENT, f"malformed reply ({message})")
