"""Whether an output still holds. The steps, the plan, --status, the report and the Python API all ask `state_of`."""

import os
from collections.abc import Collection
from pathlib import Path

from harmbench.lineage.freshness import Freshness, Stale, worst
from harmbench.runs.layout import Step
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.check.merged_test_cases import MergedSetCheck
from harmbench.steps.check.records import OUTPUT_OF, STEP_BEFORE, RecordsCheck
from harmbench.steps.outputs import Rows


def state_of(
    step: Step,
    path: Path,
    behavior_ids: Collection[str],
    current_inputs: CurrentInputs,
    rows: Rows | None = None,
) -> Freshness:
    """The state of these behaviors in the file that step 1.5, 2 or 3 wrote, looking all the way upstream.

    `rows` are the behaviors as a later step found them.
    """
    path = Path(os.path.abspath(path))
    if not path.exists():
        return Freshness("missing", f"there are no {OUTPUT_OF[step]}", step)
    if step == Step.MERGE:
        return worst(*MergedSetCheck(path, behavior_ids, current_inputs, rows or {}).check())

    check = RecordsCheck(step, path, behavior_ids, current_inputs, rows or {})
    upstream = [
        state_of(STEP_BEFORE[step], source, behavior_ids, current_inputs, check.rows)
        for source in check.sources
    ]
    own = worst(*check.check_recipe())
    # Of stale ones, the first cause has to be mended first. Of doubts, the nearest says the most.
    states = [*map(_as_an_input, upstream), own]
    state = worst(*(states if own.kind == "stale" else reversed(states)))
    return state if state.kind == "stale" else worst(state, *check.check_records())


def _as_an_input(state: Freshness) -> Freshness:
    if state.kind == "missing" and state.step:
        return Freshness("unverified", f"the {OUTPUT_OF[state.step]} are no longer here", state.step)
    return state


def require_not_stale(
    step: Step, path: Path, behavior_ids: Collection[str], current_inputs: CurrentInputs
) -> None:
    """Stop a step from building on a stale input."""
    if (state := state_of(step, path, behavior_ids, current_inputs)).kind == "stale":
        raise Stale(f"{path} is stale: {state.reason}. To mend it, {state.remedy}.", state)
