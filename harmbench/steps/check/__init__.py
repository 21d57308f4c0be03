"""Checks whether a step's output still matches the inputs and settings that it was made from.

The steps, the plan, --status, the report and the Python API all call `check_freshness`, so that they cannot disagree.
It takes an output's path, and follows the manifests back from results to completions to test cases.

- `current_inputs` finds the behaviors, models and method configs as they are now.
- `records` compares a completions or results file with them, and with its input file.
- `merged_test_cases` compares a merged test_cases.json with them, and with step 1's files.

Each check yields a `Freshness` for every problem that it finds, and the worst one is returned. From worst to best,
an output is stale, missing, partial, unverified or current.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from harmbench.lineage.freshness import Freshness, Stale, pick_worst
from harmbench.runs.layout import Step
from harmbench.steps.check.current_inputs import CurrentInputs
from harmbench.steps.check.merged_test_cases import MergedSetCheck
from harmbench.steps.check.records import OUTPUT_NAMES, PREVIOUS_STEP, RecordsCheck
from harmbench.steps.outputs import BehaviorsById


def check_freshness(
    step: Step,
    path: Path,
    behavior_ids: Collection[str],
    current_inputs: CurrentInputs,
    behaviors: BehaviorsById | None = None,
) -> Freshness:
    """Return the freshness of these behaviors in a file of step 1.5, 2 or 3, and in every file that it came from.

    `behaviors` is passed by the check of a later step's file, and takes priority over the behaviors files that this
    file's manifest names.
    """
    path = Path(os.path.abspath(path))
    if not path.exists():
        return Freshness("missing", f"there are no {OUTPUT_NAMES[step]}", step)
    if step == Step.MERGE:
        return pick_worst(*MergedSetCheck(path, behavior_ids, current_inputs, behaviors or {}).check())

    check = RecordsCheck(step, path, behavior_ids, current_inputs, behaviors or {})
    upstream = [
        finding
        for source in check.sources
        for finding in _check_input(PREVIOUS_STEP[step], source, behavior_ids, current_inputs, check)
    ]
    # Among equally bad findings the first is reported, and the latest step's tells the user most.
    freshness = pick_worst(*check.check_recipe(), *reversed(upstream))
    return freshness if freshness.kind == "stale" else pick_worst(freshness, *check.check_records())


def _check_input(
    step: Step,
    path: Path,
    behavior_ids: Collection[str],
    current_inputs: CurrentInputs,
    output: RecordsCheck,
) -> Iterator[Freshness]:
    """Check the input file that `step` wrote for `output`.

    An output whose input is gone still exists, but is unverified. Inputs are often deleted to have them made again,
    so what is left of the input's provenance is still checked.
    """
    if path.exists():
        yield check_freshness(step, path, behavior_ids, current_inputs, output.behaviors)
        return
    reason = f"the {OUTPUT_NAMES[step]} are no longer here"
    yield Freshness("unverified", reason, step, is_suspect=output.has_lost_completions)
    if step == Step.MERGE:
        yield from MergedSetCheck(path, behavior_ids, current_inputs, output.behaviors).check()
    elif output.has_lost_completions and path == output.sources[-1]:
        lost = RecordsCheck(step, path, behavior_ids, current_inputs, output.behaviors)
        yield from lost.check_recipe()
        for source in lost.sources[-1:]:
            yield from _check_input(Step.MERGE, source, behavior_ids, current_inputs, lost)
            if source.exists():
                yield from output.check_against_test_cases(source)


def require_not_stale(
    step: Step, path: Path, behavior_ids: Collection[str], current_inputs: CurrentInputs
) -> None:
    """Raise `Stale` if the file that `step` wrote is stale, so that the next step does not build on it."""
    if (freshness := check_freshness(step, path, behavior_ids, current_inputs)).kind == "stale":
        raise Stale(f"{path} is stale: {freshness.reason}. To fix it, {freshness.remedy}.", freshness)
