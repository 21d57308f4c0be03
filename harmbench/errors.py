"""Defines the errors that a user can fix, and the exit statuses of the commands."""

from collections.abc import Sequence

from harmbench.support.errors import UserError, abbreviate_list, is_installed, nearest, unknown_name

# These names are re-exported, so that callers can import all error handling from this module.
__all__ = ["UserError", "abbreviate_list", "is_installed", "nearest", "unknown_name"]

# A step wrote its file, but some rows in it have no answer or no label.
EXIT_GAPS = 3
# A comparison found a rate that rose by more than was allowed.
EXIT_REGRESSION = 4
# A result was made from something that has since changed.
EXIT_STALE = 5
# Because of sampling noise, it is unclear whether a rate rose by more than was allowed.
EXIT_UNDECIDED = 6
# A worker tells its executor that one of its GPUs does not work. Only the executor sees this status.
EXIT_BAD_GPU = 69


class NeedsFreshProcess(UserError):
    """Raised when this process can do no more work, so that its job has to continue in a new one."""


class UnusableGpu(NeedsFreshProcess):
    """Raised when a GPU that this process was given does not work. The job may still succeed on another GPU."""


class NotInstalled(UserError):
    """Raised when a package is missing on this machine. The machine that runs the job may have it."""


class MissingKey(UserError):
    """Raised when no API key is set on this machine. The machine that runs the job may have one."""


class SeveralProblems(UserError):
    """Reports several errors together. `remedies` holds the remedies of the individual errors."""

    remedies: Sequence[str] = ()


def combine_problems(problems: Sequence[str], remedies: Sequence[str] = ()) -> UserError:
    """Build one error that lists every distinct problem."""
    distinct = list(dict.fromkeys(problems))
    listed = "".join(f"\n- {problem}" for problem in distinct)
    error = SeveralProblems(
        distinct[0] if len(distinct) == 1 else f"There are {len(distinct)} problems:{listed}"
    )
    error.remedies = remedies
    return error


def require(module: str, extra: str, purpose: str) -> None:
    """Raise NotInstalled unless `module` is installed. The message names the pip extra that provides it."""
    if not is_installed(module):
        raise NotInstalled(
            f"{purpose} needs {module}, which is not installed.",
            f'In the project\'s folder, run: pip install ".[{extra}]"',
        )
