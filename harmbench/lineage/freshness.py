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
    # This is the first step that needs --overwrite to redo its work, or None if none does.
    overwrite_from: Step | None = None
    # This is true if something was recorded but can no longer be confirmed, as opposed to never having been recorded.
    is_suspect: bool = False

    @property
    def has_lost_test_cases(self) -> bool:
        """Whether the attack partly failed, so that a rate may be too low."""
        return self.kind == "partial" and self.step == Step.TEST_CASES

    @property
    def remedy(self) -> str:
        """A phrase that tells the user how to bring the output up to date."""
        overwrite = (
            f", with --overwrite from step {self.overwrite_from} on" if self.overwrite_from else ""
        )
        return f"rerun step {self.step} and those after it{overwrite}"

    @property
    def pipeline_flags(self) -> list[dict[str, object]]:
        """The flags of each pipeline run that is needed to redo the stale work and nothing else."""
        first = self.step or Step.TEST_CASES
        last = self.overwrite_from or first
        runs: list[dict[str, object]] = [{"step": step} for step in Step if first <= step < last]
        remaining_steps = {Step.COMPLETIONS: "2_and_3", Step.LABELS: "3"}.get(last, "all")
        return [*runs, {"step": remaining_steps, "overwrite": bool(self.overwrite_from)}]


CURRENT = Freshness("current")


def pick_worst(*results: Freshness) -> Freshness:
    """Return the worst of these results, or `CURRENT` if there are none.

    Among equally bad results a suspect one wins, and otherwise the first, so pass causes before their effects. The
    returned value has the earliest `overwrite_from` of them all, and is suspect if any of them is.
    """
    worst_result = min(
        results,
        key=lambda result: (_WORST_FIRST.index(result.kind), not result.is_suspect),
        default=CURRENT,
    )
    overwrites = [result.overwrite_from for result in results if result.overwrite_from]
    is_suspect = any(result.is_suspect for result in results)
    return replace(worst_result, overwrite_from=min(overwrites, default=None), is_suspect=is_suspect)


class Stale(UserError):
    """Raised when a step would mix old work with new work, or would build on a stale input."""

    def __init__(self, message: str, freshness: Freshness) -> None:
        super().__init__(message)
        self.freshness = freshness


def build_settings_error(output: object, changes: list[str], step: Step | None = None) -> Stale:
    """Build the error for an output that was made with a different recipe."""
    reason = f"{output} was made with other settings: {'; '.join(changes)}"
    return Stale(
        f"{reason}. Add --overwrite to redo it, or save somewhere else.",
        Freshness("stale", reason, step, overwrite_from=step),
    )
