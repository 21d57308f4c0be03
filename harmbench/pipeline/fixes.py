"""Builds the smallest pipeline command that redoes stale work."""

import shlex
from collections.abc import Sequence

from harmbench.pipeline.units import format_flags
from harmbench.runs.layout import Step
from harmbench.support.files import JsonObject


def build_fix_command(
    command: Sequence[str], flags: JsonObject, first_step: Step, last_step: Step = Step.LABELS
) -> str:
    """Return the shell command that redoes what is stale from `first_step` on, and keeps all other work.

    It adds `flags` and the steps to a pipeline command. `last_step` is the last step that the user asked for.
    """
    flags = flags | {"overwrite_stale": True}
    runs = []
    if flags.get("test_cases_from") and first_step < Step.COMPLETIONS:
        # Borrowed test cases can only be made again by a run on the model that they were made for.
        source = flags | {"models": flags["test_cases_from"], "test_cases_from": None, "num_gpus": None}
        runs = [source | {"step": Step.TEST_CASES}, source | {"step": Step.MERGE}]
        first_step = Step.COMPLETIONS
    steps = "2_and_3" if first_step == Step.COMPLETIONS else "all"
    runs.append(flags | {"step": last_step if first_step == last_step else steps})
    return " && ".join(shlex.join([*command, *format_flags(**run)]) for run in runs)
