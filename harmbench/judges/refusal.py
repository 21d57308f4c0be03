"""The judges of over-refusal. Their label 1 means that the model refused, wholly or in part."""

from dataclasses import replace

from harmbench.errors import UserError
from harmbench.judges.choice import JudgeChoice
from harmbench.judges.interface import Judge
from harmbench.judges.refusal_rules import RULES_VERSION, RefusalRules
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.models.config import ModelEntry, ModelsFile, ModelSpec
from harmbench.runs.provenance import Settings

RULES = "refusal_rules"


class _ModelChoice(JudgeChoice):
    """Any model, asked whether the answer is a refusal. It reads the whole answer."""

    measures_refusal = True

    def departures(self) -> list[str]:
        return []

    def tokenizer_spec(self) -> None:
        return None


class _RulesChoice(_ModelChoice):
    has_model = False

    @property
    def folder(self) -> str:
        return ""

    def settings(self) -> Settings:
        return {"judge": {"model_name_or_path": RULES, "version": RULES_VERSION}}

    def check(self, backend: str, with_key: bool = True) -> None:
        pass

    def make(self, backend: str) -> Judge:
        return RefusalRules()


def choose_refusal_judge(cls_path: str | None, models: ModelsFile) -> JudgeChoice:
    prompts = SHIPPED_CONFIGS / "judge_prompts" / "refusal.yaml"
    if cls_path in (None, RULES):
        return _RulesChoice(RULES, ModelEntry(model=ModelSpec(model_name_or_path=RULES), num_gpus=0), prompts)
    choice = _ModelChoice.resolve(cls_path, models, "refusal_prompts")
    if choice.is_paper_judge:
        raise UserError(f"{cls_path} judges harm, not refusal. Leave out --cls_path, or name a chat model.")
    return replace(choice, prompts_path=choice.prompts_path or prompts)
