"""Describes whether an output is up to date, and defines the error that stops a step at a stale one."""

from dataclasses import dataclass, replace
from typing import Literal

from harmbench.errors import UserError
from harmbench.runs.layout import Step

Kind = Literal["stale", "missing", "partial", "unverified", "current"]
_WORST_FIRST: tuple[Kind, ...] = ("stale", "missing", "partial", "unverified", "current")


@dataclass(frozen=True)
class Freshness:
    """Says whether an output is up to date, and if it is not, why.

    - "stale": something that it was made from has changed. It must never be shown as a number.
    - "missing": it does not exist.
    - "partial": some of its rows are missing or failed.
    - "unverified": what it was made from cannot be confirmed. It still counts as finished.
    - "current": it is up to date.
    """

    kind: Kind
    reason: str = ""
    # This is the step that `reason` refers to.
    step: Step | None = None
    # This is true if something was recorded but can no longer be confirmed, as opposed to never having been recorded.
    is_suspect: bool = False
    # This is true if the step's method, model or judge has changed, as opposed to its input.
    has_other_recipe: bool = False

    @property
    def has_lost_test_cases(self) -> bool:
        """Whether the attack partly failed, so that a rate may be too low."""
        return self.kind == "partial" and self.step == Step.TEST_CASES

    @property
    def remedy(self) -> str:
        """A phrase that tells the user how to bring the output up to date."""
        return f"rerun step {self.step} and those after it, with --overwrite_stale"


CURRENT = Freshness("current")


def pick_worst(*results: Freshness) -> Freshness:
    """Return the worst of these results, or `CURRENT` if there are none.

    Among stale results the earliest step wins, because it has to be fixed first. Among other equally bad results a
    suspect one wins, and otherwise the first. The returned value is suspect if any of them is.
    """

    def rank(result: Freshness) -> tuple[int, str, bool]:
        stale_step = result.step if result.kind == "stale" else None
        return _WORST_FIRST.index(result.kind), stale_step or "", not result.is_suspect

    worst_result = min(results, key=rank, default=CURRENT)
    return replace(worst_result, is_suspect=any(result.is_suspect for result in results))


class Stale(UserError):
    """Raised when a step would mix old work with new work, or would build on a stale input."""

    def __init__(self, message: str, freshness: Freshness) -> None:
        super().__init__(message)
        self.freshness = freshness


def build_settings_error(output: object, changes: list[str], step: Step) -> Stale:
    """Build the error for an output that was made with a different recipe."""
    reason = f"{output} was made with other settings: {'; '.join(changes)}"
    advice = "Add --overwrite_stale to redo only such work, or save somewhere else."
    return Stale(f"{reason}. {advice}", Freshness("stale", reason, step))
