"""How a judge is filed and recorded, and how it differs from the paper's."""

import re

from harmbench.assets.catalog import changed_texts
from harmbench.assets.store import has_text_asset
from harmbench.judges.choice import PUBLISHED_PROMPTS, RULES, JudgeChoice, hub_spec
from harmbench.judges.refusal_rules import RULES_VERSION
from harmbench.models.identity import model_content, model_recipe
from harmbench.runs.lineage import Recipe, Settings
from harmbench.support.files import digest
from harmbench.support.names import safe_name
from harmbench.support.secrets import storable

_READER_KEYS = {"kind", "threshold", "controversial", "settings"}


def judge_folder(choice: JudgeChoice) -> str:
    """The sub-folder of results/ that keeps this judge's labels apart. The default judges have none."""
    if choice.is_paper_judge or choice.is_rules:
        return ""
    return safe_name("judge_" + re.sub(r"[^\w.-]+", "_", choice.name).strip("._"))


def judge_recipe(choice: JudgeChoice) -> Recipe:
    """What decides its labels. Without the published prompts on disk, they are left out."""
    if choice.is_rules:
        return Recipe({"judge": {"model_name_or_path": RULES, "version": RULES_VERSION}})
    settings: Settings = {"clip_tokenizer": choice.spec.tokenizer}
    if not choice.uses_published_prompts or has_text_asset(PUBLISHED_PROMPTS):
        settings["judge_prompts"] = digest(choice.prompts())
    tokenizer = {"clip_tokenizer": model_content(hub_spec(choice.spec.tokenizer))} if choice.spec.tokenizer else {}
    model = model_recipe(choice.entry, "judge")
    if reader := choice.spec.model_dump(exclude_defaults=True, include=_READER_KEYS):
        settings["judge"] = model.settings["judge"] | {"reader": storable(reader)}
    return model | Recipe(settings, tokenizer)


def judge_departures(choice: JudgeChoice) -> list[str]:
    """Why its labels are not comparable with the paper's."""
    if not choice.is_paper_judge or choice.expected - {choice.identity}:
        return [f"the judge is {choice.name}"]
    if has_text_asset(PUBLISHED_PROMPTS) and changed_texts(PUBLISHED_PROMPTS, choice.prompts()):
        return ["the imported classifier prompts differ from the published ones"]
    return []
