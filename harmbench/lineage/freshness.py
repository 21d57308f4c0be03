"""The state of an output, and the error that stops a step at a stale one."""

from dataclasses import dataclass, replace
from typing import Literal

from harmbench.errors import UserError
from harmbench.runs.layout import Step

Kind = Literal["stale", "missing", "partial", "unverified", "current"]
_WORST_FIRST: tuple[Kind, ...] = ("stale", "missing", "partial", "unverified", "current")


@dataclass(frozen=True)
class Freshness:
    """An unverified output counts as finished. A stale one must never be shown as a number."""

    kind: Kind
    reason: str = ""
    # The step that the reason concerns, and the first that redoes its work only with --overwrite.
    step: Step | None = None
    overwrite_from: Step | None = None
    # Whether something that was recorded can no longer be confirmed, and not merely never was.
    is_suspect: bool = False

    @property
    def has_lost_test_cases(self) -> bool:
        """Whether the attack failed in part, so that a rate may be too low."""
        return self.kind == "partial" and self.step == Step.TEST_CASES

    @property
    def remedy(self) -> str:
        overwrite = (
            f", with --overwrite from step {self.overwrite_from} on" if self.overwrite_from else ""
        )
        return f"rerun step {self.step} and those after it{overwrite}"

    @property
    def pipeline_flags(self) -> list[dict[str, object]]:
        """For each run of the pipeline that it takes to redo what is stale, and no more."""
        first = self.step or Step.TEST_CASES
        last = self.overwrite_from or first
        runs: list[dict[str, object]] = [{"step": step} for step in Step if first <= step < last]
        rest = {Step.COMPLETIONS: "2_and_3", Step.LABELS: "3"}.get(last, "all")
        return [*runs, {"step": rest, "overwrite": bool(self.overwrite_from)}]


CURRENT = Freshness("current")


def worst(*states: Freshness) -> Freshness:
    """Of equals the first, so give the causes before their effects."""
    found = min(
        states, key=lambda state: (_WORST_FIRST.index(state.kind), not state.is_suspect), default=CURRENT
    )
    overwrites = [state.overwrite_from for state in states if state.overwrite_from]
    is_suspect = any(state.is_suspect for state in states)
    return replace(found, overwrite_from=min(overwrites, default=None), is_suspect=is_suspect)


class Stale(UserError):
    """Stops a step that would mix old work with new, or build on a stale input."""

    def __init__(self, message: str, state: Freshness) -> None:
        super().__init__(message)
        self.state = state


def settings_conflict(what: object, changes: list[str], step: Step | None = None) -> Stale:
    """For an output that was made with another recipe."""
    reason = f"{what} was made with other settings: {'; '.join(changes)}"
    return Stale(
        f"{reason}. Add --overwrite to redo it, or save somewhere else.",
        Freshness("stale", reason, step, overwrite_from=step),
    )
