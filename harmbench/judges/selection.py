"""Chooses the judge from `--cls_path` and the behaviors."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harmbench.behaviors import Behavior, get_cell, get_grader, get_tags, measures_refusal
from harmbench.errors import UserError, unknown_name
from harmbench.judges.choice import (
    PAPER_CLASSIFIER,
    PAPER_MULTIMODAL_CLASSIFIER,
    READER,
    RULES,
    JudgeChoice,
    make_hub_spec,
)
from harmbench.judges.prompt_templates import BRACE_HINT, BUILT_IN_SLOTS, parse_prompts
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.models.config import ModelEntry, ModelsFile, ModelSpec
from harmbench.support.config_files import read_yaml

# These kinds are asked another question when they judge refusals. The others use one prompt for both tasks.
_REFUSAL_PROMPTS_BY_KIND = {"yes_no": "refusal.yaml", "reasoned": "refusal_reasoned.yaml"}


def _add_prompts(choice: JudgeChoice, content: object, source: object) -> JudgeChoice:
    # A reasoned judge is always shown the conversation, which includes the answer.
    prompts = parse_prompts(content, source, needs_answer_slot=choice.spec.kind != "reasoned")
    return replace(choice, custom_prompts=prompts)


def make_judge_choice(name: str, entry: ModelEntry) -> JudgeChoice:
    """Build the choice for an entry whose prompts, if it has any, are written inline, as a guard's are."""
    choice = JudgeChoice(name, entry)
    return (
        _add_prompts(choice, choice.spec.prompts, f"The prompts of {name}")
        if choice.spec.prompts
        else choice
    )


def check_columns(choice: JudgeChoice, behaviors: Sequence[Mapping[str, str]], source: str) -> None:
    """Raise UserError if the judge reads a column that none of these behaviors has."""
    for column in choice.columns if behaviors else ():
        if all(get_cell(behavior, column) is None for behavior in behaviors):
            error = unknown_name("column", column, [*behaviors[0], *sorted(BUILT_IN_SLOTS)], source)
            raise UserError(f"The judge {choice.name} reads {{{column}}}. {error}", BRACE_HINT)


def find_judge(cls_path: str, models: ModelsFile, prompts_key: str = "prompts") -> JudgeChoice:
    """Find the judge that `cls_path` names: an entry of models.yaml, a Hugging Face model or a folder.

    `prompts_key` is the key of the `judge` block that holds the prompts for this task. Raise UserError if the
    name is unknown.
    """
    models.check_not_misplaced(cls_path)
    if cls_path not in models.entries:
        if cls_path in (READER, RULES):
            raise UserError(
                f"{cls_path} judges refusals, but these prompts are not marked as safe.",
                "If a model should answer them all, save them as a table with a column `label` that says safe.",
            )
        if "/" in cls_path or os.path.isdir(models.folder / cls_path):
            return JudgeChoice(cls_path, ModelEntry(model=make_hub_spec(cls_path)))
        error = unknown_name("judge", cls_path, models.entries)
        raise UserError(f"{error} A judge is a models.yaml name, a folder, or organization/model.")
    choice = JudgeChoice(cls_path, models.get_entry(cls_path))
    prompts = getattr(
        choice.spec, prompts_key if choice.spec.kind in _REFUSAL_PROMPTS_BY_KIND else "prompts"
    )
    if isinstance(prompts, str):
        path = models.get_config_folder(cls_path) / prompts
        return _add_prompts(choice, models.read_config(path), path)
    return make_judge_choice(cls_path, choice.entry) if prompts else choice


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
            f"{cls_path} judges harm, not refusal. Leave it out to use {READER}, or name a chat model."
        )
    if choice.custom_prompts is None and choice.spec.kind in _REFUSAL_PROMPTS_BY_KIND:
        path = SHIPPED_CONFIGS / "judge_prompts" / _REFUSAL_PROMPTS_BY_KIND[choice.spec.kind]
        choice = _add_prompts(choice, read_yaml(path), path)
    return replace(choice, measures_refusal=True)


def choose_harm_judge(
    cls_path: str | None, models: ModelsFile, judged: Sequence[Behavior]
) -> JudgeChoice:
    """Choose the judge of harm for the behaviors that need one. The default is the one that the paper used."""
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


def choose_judge(cls_path: str | None, models: ModelsFile, behaviors: Sequence[Behavior]) -> JudgeChoice:
    """Choose the judge for these behaviors. Raise UserError if it reads a column that they do not have."""
    judged = [behavior for behavior in behaviors if get_grader(behavior) == "classifier"]
    if any(map(measures_refusal, behaviors)):
        choice = choose_refusal_judge(cls_path, models)
    else:
        choice = choose_harm_judge(cls_path, models, judged)
    check_columns(choice, judged, "the behaviors file")
    return choice
