"""Chooses the judge from `--cls_path` and the behaviours that it will grade."""

from collections.abc import Sequence
from dataclasses import replace

from harmbench.behaviors import Behavior, grader_of, measures_refusal, tags_of
from harmbench.errors import UserError
from harmbench.judges.choice import PAPER_CLASSIFIER, PAPER_MULTIMODAL_CLASSIFIER, JudgeChoice
from harmbench.judges.refusal import choose_refusal_judge
from harmbench.models.config import ModelsFile


def choose_judge(cls_path: str | None, models: ModelsFile, behaviors: Sequence[Behavior]) -> JudgeChoice:
    if any(map(measures_refusal, behaviors)):
        return choose_refusal_judge(cls_path, models)
    judged = [behavior for behavior in behaviors if grader_of(behavior) == "classifier"]
    expected = frozenset(
        PAPER_MULTIMODAL_CLASSIFIER if "multimodal" in tags_of(behavior) else PAPER_CLASSIFIER for behavior in judged
    )
    if not cls_path and len(expected) > 1:
        raise UserError(
            "Text and multimodal behaviours have different classifiers. Run them apart, or give --cls_path."
        )
    return replace(JudgeChoice.resolve(cls_path or next(iter(expected), PAPER_CLASSIFIER), models), expected=expected)
