"""Whether an output still holds. The steps, the plan, --status, the report and the Python API all ask `state_of`."""

import os
from collections.abc import Collection
from pathlib import Path

from harmbench.lineage.state import Stale, State, worst
from harmbench.runs.layout import Step
from harmbench.steps.state.of_records import OUTPUT_OF, STEP_BEFORE, RecordsCheck
from harmbench.steps.state.of_test_cases import MergedSetCheck
from harmbench.steps.state.present import Present, Rows


def state_of(
    step: Step, path: Path, behavior_ids: Collection[str], present: Present, rows: Rows | None = None
) -> State:
    """The state of these behaviours in the file that step 1.5, 2 or 3 wrote, looking all the way upstream.

    `rows` are the behaviours as a later step found them.
    """
    path = Path(os.path.abspath(path))
    if not path.exists():
        return State("missing", f"there are no {OUTPUT_OF[step]}", step)
    if step == Step.MERGE:
        return MergedSetCheck(path, behavior_ids, present, rows or {}).state()

    check = RecordsCheck(step, path, behavior_ids, present, rows or {})
    upstream = [
        state_of(STEP_BEFORE[step], source, behavior_ids, present, check.rows)
        for source in check.sources
    ]
    own = check.recipe_state()
    # Of stale ones, the first cause has to be mended first. Of doubts, the nearest says the most.
    states = [*map(_as_an_input, upstream), own]
    state = worst(*(states if own.kind == "stale" else reversed(states)))
    return state if state.kind == "stale" else worst(state, check.records_state())


def _as_an_input(state: State) -> State:
    if state.kind == "missing" and state.step:
        return State("unverified", f"the {OUTPUT_OF[state.step]} are no longer here", state.step)
    return state


def require_not_stale(step: Step, path: Path, behavior_ids: Collection[str], present: Present) -> None:
    """Stop a step from building on a stale input."""
    if (state := state_of(step, path, behavior_ids, present)).kind == "stale":
        raise Stale(f"{path} is stale: {state.reason}. To mend it, {state.remedy}.", state)
