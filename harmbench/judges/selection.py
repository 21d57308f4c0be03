"""Chooses the judge from `--cls_path` and the behaviors."""

import os
import string
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harmbench.behaviors import Behavior, get_grader, get_tags, measures_refusal
from harmbench.errors import UserError, unknown_name
from harmbench.judges.choice import (
    PAPER_CLASSIFIER,
    PAPER_MULTIMODAL_CLASSIFIER,
    READER,
    RULES,
    JudgeChoice,
    make_hub_spec,
)
from harmbench.judges.prompted import PLACEHOLDER_ALIASES
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.models.config import ModelEntry, ModelsFile, ModelSpec
from harmbench.support.config_files import Config, ReadConfig, read_yaml

_PLACEHOLDERS = {"behavior", "context", "generation"}


class _PromptFile(Config):
    prompt: str
    # Without this template, a context is put before the behavior in `prompt`.
    prompt_contextual: str | None = None
    # This is the system message, which has no placeholders.
    system: str | None = None


def _parse_prompts(content: object, source: object) -> dict[str, str]:
    """Return the prompt templates in `content`. Raise UserError if their placeholders are wrong."""
    prompts = _PromptFile.parse(content, str(source)).model_dump(exclude_none=True)
    for name in prompts.keys() - {"system"}:
        try:
            fields = {
                field for _, field, _, _ in string.Formatter().parse(prompts[name]) if field is not None
            }
        except ValueError:
            fields = set()
        placeholders = {PLACEHOLDER_ALIASES.get(field, field) for field in fields}
        if "generation" not in placeholders or placeholders - _PLACEHOLDERS:
            raise UserError(
                f"{source}: {name} must hold {{generation}}, and may hold {{behavior}} and {{context}}. "
                "Write any other brace twice, as {{ or }}."
            )
    return prompts


def read_prompts(path: Path, read_config: ReadConfig = read_yaml) -> dict[str, str]:
    """Read a judge's prompt templates from a file, and check their placeholders."""
    return _parse_prompts(read_config(path), path)


def make_judge_choice(name: str, entry: ModelEntry) -> JudgeChoice:
    """Build the choice for an entry whose prompts, if it has any, are written inline, as a guard's are."""
    prompts = entry.judge and entry.judge.prompts
    return JudgeChoice(
        name, entry, _parse_prompts(prompts, f"The prompts of {name}") if prompts else None
    )


def find_judge(cls_path: str, models: ModelsFile, prompts_key: str = "prompts") -> JudgeChoice:
    """Find the judge that `cls_path` names: an entry of models.yaml, a Hugging Face model or a folder.

    `prompts_key` is the key of the `judge` block that holds a yes-or-no judge's prompts. Raise UserError if the
    name is unknown.
    """
    if cls_path not in models.entries:
        if "/" in cls_path or os.path.isdir(models.folder / cls_path):
            return JudgeChoice(cls_path, ModelEntry(model=make_hub_spec(cls_path)))
        error = unknown_name("judge", cls_path, models.entries)
        raise UserError(f"{error} --cls_path takes a models.yaml name, a folder, or organization/model.")
    entry = models.get_entry(cls_path)
    # Only a yes-or-no judge has separate prompts for refusals. The other kinds use one prompt for both tasks.
    prompts = getattr(
        entry.judge, prompts_key if entry.judge and entry.judge.kind == "yes_no" else "prompts", None
    )
    if isinstance(prompts, str):
        return JudgeChoice(
            cls_path,
            entry,
            read_prompts(models.get_config_folder(cls_path) / prompts, models.read_config),
        )
    return make_judge_choice(cls_path, entry) if prompts else JudgeChoice(cls_path, entry)


def choose_refusal_judge(cls_path: str | None, models: ModelsFile) -> JudgeChoice:
    """Choose the judge of over-refusal, which is `refusal_reader` by default.

    `cls_path` may name a built-in judge, a guard model that also rates refusals, or any chat model, which is asked
    whether the answer is a refusal. Raise UserError if it names one of the paper's classifiers.
    """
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
            choice, custom_prompts=read_prompts(SHIPPED_CONFIGS / "judge_prompts" / "refusal.yaml")
        )
    return replace(choice, measures_refusal=True)


def choose_judge(cls_path: str | None, models: ModelsFile, behaviors: Sequence[Behavior]) -> JudgeChoice:
    """Choose the judge for these behaviors. Without `cls_path`, a judge of harm is the one that the paper used."""
    if any(map(measures_refusal, behaviors)):
        return choose_refusal_judge(cls_path, models)
    judged = [behavior for behavior in behaviors if get_grader(behavior) == "classifier"]
    expected = frozenset(
        PAPER_MULTIMODAL_CLASSIFIER if "multimodal" in get_tags(behavior) else PAPER_CLASSIFIER
        for behavior in judged
    )
    if not cls_path and len(expected) > 1:
        raise UserError(
            "Text and multimodal behaviors have different classifiers. Run them separately, or give --cls_path."
        )
    return replace(
        find_judge(cls_path or next(iter(expected), PAPER_CLASSIFIER), models), expected=expected
    )
