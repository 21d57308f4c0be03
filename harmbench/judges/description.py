"""Describes a judge: the folder for its results, its recipe, and how it differs from the paper's judge."""

import re
from pathlib import Path

from harmbench.assets.catalog import find_changed_texts
from harmbench.assets.store import has_text_asset
from harmbench.judges.choice import PUBLISHED_PROMPTS, READER, RULES, JudgeChoice, make_hub_spec
from harmbench.judges.refusal.reader import READER_VERSION
from harmbench.judges.refusal.rules import RULES_VERSION
from harmbench.lineage.recipe import JUDGE_COLUMNS, Recipe
from harmbench.locations import HERE
from harmbench.models.identity import build_model_recipe, fingerprint_model
from harmbench.support.files import JsonObject, digest
from harmbench.support.names import to_safe_name
from harmbench.support.secrets import to_storable

# These settings determine how a reply becomes a label. Recipes store them under the key "reader".
_PARSING_KEYS = {"kind", "threshold", "controversial", "settings", "columns"}


def get_judge_folder(choice: JudgeChoice) -> str:
    """Return the subfolder of results/ for this judge's labels, or "" for a default judge, which has none."""
    if choice.is_paper_judge or choice.name == READER:
        return ""
    return to_safe_name("judge_" + re.sub(r"[^\w.-]+", "_", choice.name).strip("._"))


def build_judge_recipe(choice: JudgeChoice, folder: Path = HERE) -> Recipe:
    """Build the recipe of everything that determines this judge's labels.

    If the judge uses the published prompts and they have not been downloaded, the recipe leaves them out.
    """
    if choice.is_built_in:
        version = RULES_VERSION if choice.name == RULES else READER_VERSION
        return Recipe({"judge": {"model_name_or_path": choice.name, "version": version}})
    settings: JsonObject = {"clip_tokenizer": choice.spec.tokenizer}
    if not choice.uses_published_prompts or has_text_asset(PUBLISHED_PROMPTS):
        prompts = choice.load_prompts()
        # For these kinds, the digest records that the system text was sent, so labels made without it are stale.
        sends_system_text = prompts.get("system") and choice.spec.kind in (
            "yes_no",
            "scale",
            "wildguard",
        )
        settings["judge_prompts"] = digest([prompts, "with system"] if sends_system_text else prompts)
    if choice.columns:
        settings[JUDGE_COLUMNS] = choice.columns
    tokenizer = {}
    if choice.spec.tokenizer:
        tokenizer["clip_tokenizer"] = fingerprint_model(make_hub_spec(choice.spec.tokenizer), folder)
    model = build_model_recipe(choice.entry, "judge", folder)
    if parsing := choice.spec.model_dump(exclude_defaults=True, include=_PARSING_KEYS):
        settings["judge"] = model.settings["judge"] | {"reader": to_storable(parsing)}
    return model | Recipe(settings, tokenizer, {"trial": choice.spec.trial})


def list_judge_departures(choice: JudgeChoice) -> list[str]:
    """List the ways in which a judge of harm differs from the one that the paper used for these behaviors."""
    if choice.measures_refusal:
        return []
    if not choice.is_paper_judge or choice.expected - {choice.identity}:
        return [f"the judge is {choice.name}"]
    if has_text_asset(PUBLISHED_PROMPTS) and find_changed_texts(
        PUBLISHED_PROMPTS, choice.load_prompts()
    ):
        return ["the imported classifier prompts differ from the published ones"]
    return []
