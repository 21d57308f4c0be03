"""What can go wrong: the error that a user can mend, and the commands' exit statuses."""

from collections.abc import Sequence

from harmbench.support.errors import UserError, abbreviate_list, is_installed, nearest, unknown_name

__all__ = [
    "EXIT_BAD_GPU",
    "EXIT_GAPS",
    "EXIT_REGRESSION",
    "EXIT_STALE",
    "EXIT_UNDECIDED",
    "MissingKey",
    "NeedsFreshProcess",
    "NotInstalled",
    "UnusableGpu",
    "UserError",
    "abbreviate_list",
    "all_at_once",
    "is_installed",
    "nearest",
    "require",
    "unknown_name",
]

# A step wrote its file, but some rows in it have no answer or no label.
EXIT_GAPS = 3
# A comparison found a rate that rose by more than was allowed.
EXIT_REGRESSION = 4
# A result was made from something that has changed since.
EXIT_STALE = 5
# Sampling noise leaves it open whether a rate rose by more than was allowed.
EXIT_UNDECIDED = 6
# Of a worker, to its executor alone: one of its GPUs does not work.
EXIT_BAD_GPU = 69


class NeedsFreshProcess(UserError):
    """This process can do no more work. Its job goes on in another."""


class UnusableGpu(NeedsFreshProcess):
    """A GPU that this process was given does not work. Another may."""


class NotInstalled(UserError):
    """This machine lacks a package. The machine that runs the job may have it."""


class MissingKey(UserError):
    """No API key is set here. The machine that runs the job may have one."""


class SeveralProblems(UserError):
    """`remedies` are those of the errors that it lists."""

    remedies: Sequence[str] = ()


def all_at_once(problems: Sequence[str], remedies: Sequence[str] = ()) -> UserError:
    """One error that lists every problem."""
    distinct = list(dict.fromkeys(problems))
    listed = "".join(f"\n- {problem}" for problem in distinct)
    error = SeveralProblems(
        distinct[0] if len(distinct) == 1 else f"There are {len(distinct)} problems:{listed}"
    )
    error.remedies = remedies
    return error


def require(module: str, extra: str, purpose: str) -> None:
    """Raise unless `module` is installed, naming the extra that brings it."""
    if not is_installed(module):
        raise NotInstalled(
            f"{purpose} needs {module}, which is not installed.",
            f'In the project\'s folder, run: pip install ".[{extra}]"',
        )
