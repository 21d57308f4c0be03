"""What an API failure means: try again, slow down, give up on this row, or stop the run."""

import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from enum import Enum, auto

from harmbench.errors import UserError
from harmbench.models.api import dialects
from harmbench.models.api.complaints import Complaint, read_complaint


class EndpointError(UserError):
    """No request can succeed: a bad key, an unknown model or a dead endpoint."""


class ErrorInReply(Exception):
    """An error that came with the status 200, perhaps after some text."""

    def __init__(self, error: object, text: object = "") -> None:
        self.body = json.dumps({"error": error}, default=str)
        self.text = text if isinstance(text, str) else ""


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
    complaint: Complaint = field(default_factory=Complaint)


# With any other status, a filter's code tells of the filter's outage, or of the account.
_STATUSES_OF_A_BLOCK = (200, 400, 403, 406, 422, 451)
_UNKNOWN_MODEL = (
    r"\b(invalid|unknown|no such) model\b|\bmodel\b.{0,100}(not found|does not exist)|is pinned to"
    r"|model identifier is invalid"
)
_DAILY_QUOTA = r"\bper day\b|\bdaily (limit|quota)"
# The names of what the clouds' libraries raise when they have nothing to sign in with.
_SIGN_IN_ERRORS = {"DefaultCredentialsError", "RefreshError", "BotoCoreError"}


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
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


def _meaning(
    status: int, complaint: Complaint, block_codes: Collection[str], has_pause: bool
) -> tuple[Kind, str]:
    """The kind of fault, and for a fatal one its cause."""
    has_block_code = dialects.codes(complaint.codes) & (
        dialects.BLOCK_CODES | dialects.codes(block_codes)
    )
    if status in _STATUSES_OF_A_BLOCK and (has_block_code or complaint.says(dialects.BLOCK_MESSAGE)):
        return Kind.BLOCKED, ""
    if status == 401 or (status < 500 and complaint.says(dialects.BAD_KEY)):
        return Kind.FATAL, "the key was refused"
    if status == 402 or (status < 500 and complaint.says(dialects.NO_CREDIT)):
        return Kind.FATAL, "the account has no credit"
    if status == 429 and complaint.says(_DAILY_QUOTA) and not has_pause:
        return Kind.FATAL, "the day's quota is spent"
    if status in (429, 529):
        return Kind.THROTTLED, ""
    if status in (408, 409) or not 400 <= status < 500:
        return Kind.TRANSIENT, ""
    if status in (404, 405) or complaint.says(_UNKNOWN_MODEL):
        return Kind.FATAL, "the model or the route is unknown"
    return (Kind.FORBIDDEN if status == 403 else Kind.REJECTED), ""


def http_fault(
    status: int,
    body: str,
    headers: Mapping[str, str],
    sent: Sequence[str] = (),
    block_codes: Collection[str] = (),
) -> Fault:
    """What an HTTP error means. `sent` are the request's texts, and `block_codes` the entry's own."""
    message, complaint = f"HTTP {status}: {body}", read_complaint(body, sent)
    if status == 200:  # the real one may be among the codes
        status = next(
            (int(code) for code in complaint.codes if re.fullmatch(r"[45][0-9][0-9]", code)), status
        )
    kind, cause = _meaning(status, complaint, block_codes, has_pause="retry-after" in headers)
    pause = _retry_after(headers, body) if kind in (Kind.THROTTLED, Kind.TRANSIENT) else None
    return Fault(kind, f"{cause} ({message})" if cause else message, pause, complaint)


def fault_of(error: Exception, sent: Sequence[str] = (), block_codes: Collection[str] = ()) -> Fault:
    """Read any of the four SDKs' exceptions, which share no base class."""
    if isinstance(error, ErrorInReply):
        return http_fault(200, error.body, {}, sent, block_codes)
    response = getattr(error, "raw_response", None) or getattr(error, "response", None)
    if response is not None and getattr(response, "status_code", 200) >= 300:
        return http_fault(response.status_code, response.text, response.headers, sent, block_codes)

    chain = [error, *([error.__cause__] if error.__cause__ else [])]
    names = {cls.__name__ for link in chain for cls in type(link).__mro__}
    message = f"{type(chain[-1]).__name__}: {chain[-1]}"
    if names & _SIGN_IN_ERRORS or "could not resolve credentials" in message.lower():
        return Fault(Kind.FATAL, f"cannot sign in ({message})")
    if names & {"ConnectError", "ConnectTimeout", "UnsupportedProtocol", "ProxyError"}:
        return Fault(Kind.UNREACHABLE, f"cannot connect ({message})")
    if names & {"TimeoutException", "APITimeoutError"}:
        return Fault(Kind.TIMED_OUT, "the request timed out")
    if names & {"TransportError", "APIConnectionError"}:
        return Fault(Kind.TRANSIENT, f"the connection broke ({message})")
    return Fault(Kind.TRANSIENT, f"malformed reply ({message})")
