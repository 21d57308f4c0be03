"""Tracks the usage of models. The model and gradient interfaces record their queries, tokens and cost here."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from harmbench.scoring.usage import Spending, Usage

_accounts: list[Spending] = []
_lock = threading.Lock()
_thread = threading.local()


@contextmanager
def track_usage() -> Iterator[Spending]:
    """Yield an account that collects the usage within this context, by model name. Usage in any thread counts."""
    account: Spending = {}
    _accounts.append(account)
    try:
        yield account
    finally:
        _accounts[:] = [other for other in _accounts if other is not account]


@contextmanager
def resume_tracking(accounts: list[Spending]) -> Iterator[None]:
    """Activate a generator's accounts while it runs one step.

    An account that the generator opens and leaves open is added to `accounts`. None of them collects usage until the
    generator's next step.
    """
    outer = len(_accounts)
    _accounts.extend(accounts)
    try:
        yield
    finally:
        accounts[:] = _accounts[outer:]
        del _accounts[outer:]


def is_tracking() -> bool:
    """Return whether any account is open."""
    return bool(_accounts)


def is_recording() -> bool:
    """Return whether `record_usage` would record anything in this thread now."""
    return is_tracking() and not getattr(_thread, "is_paused", False)


def record_usage(model_name: str, usage: Usage) -> None:
    """Add the usage to every open account, unless tracking is paused in this thread."""
    if is_recording():
        with _lock:
            for account in _accounts:
                account[model_name] = account.get(model_name, Usage()) + usage


@contextmanager
def pause_tracking() -> Iterator[None]:
    """Pause tracking in this thread, for work that the caller records as a whole, such as a defense's requests."""
    was_paused = getattr(_thread, "is_paused", False)
    _thread.is_paused = True
    try:
        yield
    finally:
        _thread.is_paused = was_paused
