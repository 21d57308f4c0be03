"""What can go wrong: the error that a user can mend, and the commands' exit statuses."""

from collections.abc import Sequence

from harmbench.support.errors import UserError, is_installed, nearest, some_of, unknown_name

__all__ = [
    "EXIT_GAPS",
    "EXIT_REGRESSION",
    "EXIT_STALE",
    "NeedsFreshProcess",
    "UserError",
    "all_at_once",
    "is_installed",
    "nearest",
    "require",
    "some_of",
    "unknown_name",
]

# A step wrote its file, but some rows in it have no answer or no label.
EXIT_GAPS = 3
# A comparison found a rate that rose by more than was allowed.
EXIT_REGRESSION = 4
# A result was made from something that has changed since.
EXIT_STALE = 5


class NeedsFreshProcess(UserError):
    """This process can do no more work. Its job goes on in another."""


def all_at_once(problems: Sequence[str]) -> UserError:
    """One error that lists every problem."""
    distinct = list(dict.fromkeys(problems))
    listed = "".join(f"\n- {problem}" for problem in distinct)
    return UserError(distinct[0] if len(distinct) == 1 else f"There are {len(distinct)} problems:{listed}")


def require(module: str, extra: str, purpose: str) -> None:
    """Raise unless `module` is installed, naming the extra that brings it."""
    if not is_installed(module):
        raise UserError(
            f'{purpose} needs {module}, which is not installed. In the project\'s folder, run: pip install ".[{extra}]"'
        )
