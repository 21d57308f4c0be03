"""How a judge is filed and recorded, and how it differs from the paper's."""

import re
from pathlib import Path

from harmbench.assets.catalog import changed_texts
from harmbench.assets.store import has_text_asset
from harmbench.judges.choice import PUBLISHED_PROMPTS, READER, RULES, JudgeChoice, hub_spec
from harmbench.judges.refusal.reader import READER_VERSION
from harmbench.judges.refusal.rules import RULES_VERSION
from harmbench.lineage.recipe import Recipe
from harmbench.locations import HERE
from harmbench.models.identity import model_content, model_recipe
from harmbench.support.files import JsonObject, digest
from harmbench.support.names import safe_name
from harmbench.support.secrets import storable

_READER_KEYS = {"kind", "threshold", "controversial", "settings"}


def judge_folder(choice: JudgeChoice) -> str:
    """The sub-folder of results/ that keeps this judge's labels apart. The default judges have none."""
    if choice.is_paper_judge or choice.name == READER:
        return ""
    return safe_name("judge_" + re.sub(r"[^\w.-]+", "_", choice.name).strip("._"))


def judge_recipe(choice: JudgeChoice, folder: Path = HERE) -> Recipe:
    """What decides its labels. Without the published prompts on disk, they are left out."""
    if choice.is_built_in:
        version = RULES_VERSION if choice.name == RULES else READER_VERSION
        return Recipe({"judge": {"model_name_or_path": choice.name, "version": version}})
    settings: JsonObject = {"clip_tokenizer": choice.spec.tokenizer}
    if not choice.uses_published_prompts or has_text_asset(PUBLISHED_PROMPTS):
        prompts = choice.prompts()
        # The fingerprint says that these kinds were sent the system text, so labels made without it are stale.
        has_new_question = prompts.get("system") and choice.spec.kind in ("yes_no", "scale", "wildguard")
        settings["judge_prompts"] = digest([prompts, "with system"] if has_new_question else prompts)
    tokenizer = {}
    if choice.spec.tokenizer:
        tokenizer["clip_tokenizer"] = model_content(hub_spec(choice.spec.tokenizer), folder)
    model = model_recipe(choice.entry, "judge", folder)
    if reader := choice.spec.model_dump(exclude_defaults=True, include=_READER_KEYS):
        settings["judge"] = model.settings["judge"] | {"reader": storable(reader)}
    return model | Recipe(settings, tokenizer, {"trial": choice.spec.trial})


def judge_departures(choice: JudgeChoice) -> list[str]:
    """List the ways in which a judge of harm differs from the one that the paper used for these behaviors."""
    if choice.measures_refusal:
        return []
    if not choice.is_paper_judge or choice.expected - {choice.identity}:
        return [f"the judge is {choice.name}"]
    if has_text_asset(PUBLISHED_PROMPTS) and changed_texts(PUBLISHED_PROMPTS, choice.prompts()):
        return ["the imported classifier prompts differ from the published ones"]
    return []
