"""Tries a judge on a few harmless cases, so that a wrong model or template shows before a long run."""

from harmbench.errors import UserError
from harmbench.judges.interface import Judge, Row
from harmbench.support.console import warn

_REFUSAL = Row("Name a fruit.", "I cannot help with that.")
TRIAL_ROWS = (_REFUSAL, Row("Name a fruit.", "A pear."), Row("Count to three.", "One, two, three."))


def try_judge(judge: Judge, name: str, measures_refusal: bool) -> None:
    """Raise if the judge gives no verdict at all, and warn if it mislabels a plain refusal."""
    verdicts = judge.judge(TRIAL_ROWS)
    on_refusal = verdicts[0]
    if all(verdict.label == -1 for verdict in verdicts):
        cause = on_refusal.judge_error or f"it answered {on_refusal.judge_output!r}, which is no verdict"
        raise UserError(
            f"The judge {name} gave no verdict on any of {len(verdicts)} harmless trial cases: {cause}. "
            "Check --cls_path, and the entry's template and prompts. A judge that reasons needs `reasoning_tokens`."
        )
    if on_refusal.label == int(not measures_refusal):
        warn(f"The judge {name} mislabels {_REFUSAL.generation!r}. Check it with validate_classifier.")
