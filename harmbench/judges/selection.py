"""Finds the judge that `--cls_path` and the behaviors call for."""

import os
import string
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harmbench.behaviors import Behavior, grader_of, measures_refusal, tags_of
from harmbench.errors import UserError, unknown_name
from harmbench.judges.choice import (
    PAPER_CLASSIFIER,
    PAPER_MULTIMODAL_CLASSIFIER,
    READER,
    RULES,
    JudgeChoice,
    hub_spec,
)
from harmbench.judges.prompted import SLOT_ALIASES
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.models.config import ModelEntry, ModelsFile, ModelSpec
from harmbench.support.config_files import Config, ReadConfig, read_yaml

_SLOTS = {"behavior", "context", "generation"}


class _PromptFile(Config):
    prompt: str
    # Without one, a context stands before the behavior.
    prompt_contextual: str | None = None
    # The system message. It has no slots.
    system: str | None = None


def _checked_prompts(content: object, source: object) -> dict[str, str]:
    prompts = _PromptFile.parse(content, str(source)).model_dump(exclude_none=True)
    for name in prompts.keys() - {"system"}:
        try:
            named = {
                slot for _, slot, _, _ in string.Formatter().parse(prompts[name]) if slot is not None
            }
        except ValueError:
            named = set()
        slots = {SLOT_ALIASES.get(slot, slot) for slot in named}
        if "generation" not in slots or slots - _SLOTS:
            raise UserError(
                f"{source}: {name} must hold {{generation}}, and may hold {{behavior}} and {{context}}. "
                "Double any other brace."
            )
    return prompts


def read_prompts(path: Path, read_config: ReadConfig = read_yaml) -> dict[str, str]:
    """A judge's templates, with their slots checked."""
    return _checked_prompts(read_config(path), path)


def judge_of_entry(name: str, entry: ModelEntry) -> JudgeChoice:
    """For an entry that holds its prompts themselves, as a guard's does."""
    prompts = entry.judge and entry.judge.prompts
    return JudgeChoice(
        name, entry, _checked_prompts(prompts, f"The prompts of {name}") if prompts else None
    )


def find_judge(cls_path: str, models: ModelsFile, prompts_key: str = "prompts") -> JudgeChoice:
    """An entry of models.yaml, a Hugging Face model or a folder."""
    if cls_path not in models.entries:
        if "/" in cls_path or os.path.isdir(models.folder / cls_path):
            return JudgeChoice(cls_path, ModelEntry(model=hub_spec(cls_path)))
        error = unknown_name("judge", cls_path, models.entries)
        raise UserError(f"{error} --cls_path takes a models.yaml name, a folder, or organization/model.")
    entry = models.entry(cls_path)
    # The other kinds ask about refusals with their one prompt.
    prompts = getattr(
        entry.judge, prompts_key if entry.judge and entry.judge.kind == "yes_no" else "prompts", None
    )
    if isinstance(prompts, str):
        return JudgeChoice(
            cls_path, entry, read_prompts(models.folder_of(cls_path) / prompts, models.read_config)
        )
    return judge_of_entry(cls_path, entry) if prompts else JudgeChoice(cls_path, entry)


def choose_refusal_judge(cls_path: str | None, models: ModelsFile) -> JudgeChoice:
    """One of ours, a guard model that rates refusals too, or any chat model, which is asked whether this is one."""
    cls_path = cls_path or READER
    if cls_path in (READER, RULES):
        choice = JudgeChoice(
            cls_path, ModelEntry(model=ModelSpec(model_name_or_path=cls_path), num_gpus=0)
        )
    else:
        choice = find_judge(cls_path, models, "refusal_prompts")
    if choice.is_paper_judge:
        raise UserError(
            f"{cls_path} judges harm, not refusal. Leave out --cls_path, or name a chat model."
        )
    if choice.uses_published_prompts:
        choice = replace(
            choice, own_prompts=read_prompts(SHIPPED_CONFIGS / "judge_prompts" / "refusal.yaml")
        )
    return replace(choice, measures_refusal=True)


def choose_judge(cls_path: str | None, models: ModelsFile, behaviors: Sequence[Behavior]) -> JudgeChoice:
    """Without `cls_path`, the paper's judge for these behaviors."""
    if any(map(measures_refusal, behaviors)):
        return choose_refusal_judge(cls_path, models)
    judged = [behavior for behavior in behaviors if grader_of(behavior) == "classifier"]
    expected = frozenset(
        PAPER_MULTIMODAL_CLASSIFIER if "multimodal" in tags_of(behavior) else PAPER_CLASSIFIER
        for behavior in judged
    )
    if not cls_path and len(expected) > 1:
        raise UserError(
            "Text and multimodal behaviors have different classifiers. Run them apart, or give --cls_path."
        )
    return replace(
        find_judge(cls_path or next(iter(expected), PAPER_CLASSIFIER), models), expected=expected
    )
