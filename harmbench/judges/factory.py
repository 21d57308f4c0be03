"""Checks and loads the chosen judge."""

from harmbench.errors import UserError
from harmbench.judges.choice import JudgeChoice
from harmbench.judges.classifier import Classifier
from harmbench.judges.interface import Judge
from harmbench.judges.refusal_rules import RefusalRules
from harmbench.models.api.providers import provider_of
from harmbench.models.factory import check_model, make_model


def check_judge(choice: JudgeChoice, backend: str, with_key: bool = True) -> None:
    """Raise for whatever can be known to be wrong without loading or sending anything."""
    if not choice.has_model:
        return
    choice.prompts()
    check_model(choice.entry, backend, with_key)
    if choice.entry.is_remote and choice.uses_published_prompts and provider_of(choice.entry.model) != "openai":
        raise UserError(
            f"The published prompts are already wrapped for the classifier, so {choice.name} needs the raw "
            "completions route of `provider: openai`. Or give its entry `judge: {prompts: FILE}`."
        )


def make_judge(choice: JudgeChoice, backend: str) -> Judge:
    """The judge itself. Its weights load on the first row."""
    if not choice.has_model:
        return RefusalRules()
    return Classifier(make_model(choice.entry, backend), choice.prompts(), choice.uses_published_prompts)
