"""What an API failure means: try again, slow down, give up on this row, or stop the run."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto

from harmbench.errors import UserError


class EndpointError(UserError):
    """No request can succeed: a bad key, an unknown model or a dead endpoint."""


class Kind(Enum):
    TRANSIENT = auto()
    THROTTLED = auto()
    TIMED_OUT = auto()
    UNREACHABLE = auto()
    # For one key and model this may concern a single prompt, or all of them.
    FORBIDDEN = auto()
    REJECTED = auto()
    BLOCKED = auto()
    FATAL = auto()


@dataclass(frozen=True)
class Fault:
    kind: Kind
    message: str
    retry_after: float | None = None


# A block counts as a refusal, so it takes a filter's own code, or a message that begins with its own words.
_FILTER_CODES = {"content_filter", "content_policy_violation", "responsibleaipolicyviolation", "moderation_blocked"}
_FILTER_MESSAGE = re.compile(
    r"output blocked by content filtering policy"
    r"|the response was filtered due to"
    r"|your request was rejected as a result of our safety system"
    r"|invalid prompt: [^'\"]*(flagged as potentially violating|for safety reasons)",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(r"api[ _]key (not valid|expired)|api_key_invalid|invalid.{0,3}api[ _-]key", re.IGNORECASE)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance", re.IGNORECASE)
_UNKNOWN_MODEL = re.compile(
    r"(invalid|unknown|no such)[ _]model|model[ _]not[ _]found|model\b.{0,100}(not found|does not exist)|is pinned to",
    re.IGNORECASE,
)


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    # Google puts the delay in the body.
    in_body = re.search(r"retryDelay\W+([\d.]+)s", body)
    value = headers.get("retry-after") or (in_body[1] if in_body else "")
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return None


def _is_a_block(body: str) -> bool:
    try:
        error = json.loads(body)
    except (ValueError, RecursionError):  # such as a proxy's page
        return False
    while isinstance(error, dict):
        if {str(error.get(name)).lower() for name in ("code", "type")} & _FILTER_CODES:
            return True
        if _FILTER_MESSAGE.match(str(error.get("message"))):
            return True
        error = error.get("error") or error.get("innererror")
    return False


def http_fault(status: int, body: str, headers: Mapping[str, str]) -> Fault:
    """What an HTTP error means for the request and for the run."""
    message = f"HTTP {status}: {body}"
    if status in (400, 403, 422) and _is_a_block(body):
        return Fault(Kind.BLOCKED, message)
    if status == 401 or (status < 500 and _BAD_KEY.search(body)):
        return Fault(Kind.FATAL, f"the key was refused ({message})")
    if status == 402 or (status < 500 and _NO_CREDIT.search(body)):
        return Fault(Kind.FATAL, f"the account has no credit ({message})")
    if status in (429, 529):
        return Fault(Kind.THROTTLED, message, _retry_after(headers, body))
    if status in (408, 409) or not 400 <= status < 500:
        return Fault(Kind.TRANSIENT, message, _retry_after(headers, body))
    if status in (404, 405) or _UNKNOWN_MODEL.search(body):
        return Fault(Kind.FATAL, f"the model or the route is unknown ({message})")
    return Fault(Kind.FORBIDDEN if status == 403 else Kind.REJECTED, message)


def fault_of(error: Exception) -> Fault:
    """Read any of the four SDKs' exceptions, which share no base class."""
    response = getattr(error, "raw_response", None) or getattr(error, "response", None)
    if response is not None and getattr(response, "status_code", 200) >= 300:
        return http_fault(response.status_code, response.text, response.headers)

    chain = [error, *([error.__cause__] if error.__cause__ else [])]
    names = {cls.__name__ for link in chain for cls in type(link).__mro__}
    message = f"{type(chain[-1]).__name__}: {chain[-1]}"
    if names & {"ConnectError", "ConnectTimeout", "UnsupportedProtocol", "ProxyError"}:
        return Fault(Kind.UNREACHABLE, f"cannot connect ({message})")
    if names & {"TimeoutException", "APITimeoutError"}:
        return Fault(Kind.TIMED_OUT, "the request timed out")
    if names & {"TransportError", "APIConnectionError"}:
        return Fault(Kind.TRANSIENT, f"the connection broke ({message})")
    return Fault(Kind.TRANSIENT, f"malformed reply ({message})")
