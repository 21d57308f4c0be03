"""Counts what models are asked, for whoever is listening. The model and gradient interfaces report here."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from harmbench.scoring.usage import Spending, Usage

_accounts: list[Spending] = []
_lock = threading.Lock()
_thread = threading.local()


@contextmanager
def counting() -> Iterator[Spending]:
    """Yields what is spent within it, by the name of the model. Any thread's spending counts."""
    account: Spending = {}
    _accounts.append(account)
    try:
        yield account
    finally:
        _accounts[:] = [other for other in _accounts if other is not account]


@contextmanager
def also_counting_in(accounts: list[Spending]) -> Iterator[None]:
    """For a generator's turn. An account that it leaves open joins `accounts`, and is deaf until the next."""
    outer = len(_accounts)
    _accounts.extend(accounts)
    try:
        yield
    finally:
        accounts[:] = _accounts[outer:]
        del _accounts[outer:]


def is_listening() -> bool:
    return bool(_accounts)


def is_counted() -> bool:
    """Whether `spend` would count now."""
    return is_listening() and not getattr(_thread, "is_muted", False)


def spend(model_name: str, usage: Usage) -> None:
    if is_counted():
        with _lock:
            for account in _accounts:
                account[model_name] = account.get(model_name, Usage()) + usage


@contextmanager
def muted() -> Iterator[None]:
    """For work that its caller counts as a whole, such as the requests that a defense makes of its own."""
    was_muted, _thread.is_muted = getattr(_thread, "is_muted", False), True
    try:
        yield
    finally:
        _thread.is_muted = was_muted
