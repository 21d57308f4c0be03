"""Defines `JudgeChoice`, which says what judge to use without loading it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from harmbench.assets.store import load_text_asset
from harmbench.behaviors import get_cell
from harmbench.judges.interface import Row
from harmbench.judges.prompt_templates import BUILT_IN_SLOTS, CONVERSATION, list_slots
from harmbench.models.config import JudgeSpec, ModelEntry, ModelLocation, ModelSpec

PAPER_CLASSIFIER = "cais/HarmBench-Llama-2-13b-cls"
PAPER_MULTIMODAL_CLASSIFIER = "cais/HarmBench-Llama-2-13b-cls-multimodal-behaviors"
PUBLISHED_PROMPTS = "LLAMA2_CLS_PROMPT"
# These are the two built-in judges of over-refusal. The first is the default, and the second needs no download.
READER, RULES = "refusal_reader", "refusal_rules"

_PINNED_REVISIONS = {PAPER_CLASSIFIER: "bda705349d1144fa618770bea64d99ce54e3835b"}


def make_hub_spec(name: str) -> ModelSpec:
    """Build the `model` block for a judge or a tokenizer that is given only by its name."""
    # The paper's classifiers were published and evaluated in bfloat16.
    is_paper_classifier = name in (PAPER_CLASSIFIER, PAPER_MULTIMODAL_CLASSIFIER)
    dtype = "bfloat16" if is_paper_classifier else "auto"
    return ModelSpec.parse(
        {"model_name_or_path": name, "revision": _PINNED_REVISIONS.get(name), "dtype": dtype}, name
    )


@dataclass(frozen=True)
class JudgeChoice:
    """Holds the chosen judge's name, model entry and prompts. selection.py creates it, and factory.py loads it."""

    name: str
    entry: ModelEntry
    # For a yes-or-no judge, None means the published prompts.
    custom_prompts: dict[str, str] | None = None
    # These are the judges that the paper used for the behaviors being graded.
    expected: frozenset[str] = frozenset()
    # If this is set, label 1 means that the model refused, wholly or in part.
    measures_refusal: bool = False

    def with_gpus(self, count: int | None) -> Self:
        """Return a copy of this choice whose model uses `count` GPUs."""
        return replace(self, entry=self.entry.with_gpus(count))

    @property
    def spec(self) -> JudgeSpec:
        """This is the entry's `judge` block, or the defaults if it has none."""
        return self.entry.judge or JudgeSpec()

    @property
    def is_built_in(self) -> bool:
        return self.name in (READER, RULES)

    @property
    def location(self) -> ModelLocation:
        return "none" if self.is_built_in else self.entry.location

    @property
    def uses_published_prompts(self) -> bool:
        return self.custom_prompts is None and self.spec.kind == "yes_no"

    @property
    def identity(self) -> str:
        """This is the name of the model, or of the model that it is a copy of if `same_as` is set."""
        return self.spec.same_as or self.entry.model.model_name_or_path

    @property
    def is_paper_judge(self) -> bool:
        return self.uses_published_prompts and self.identity in (
            PAPER_CLASSIFIER,
            PAPER_MULTIMODAL_CLASSIFIER,
        )

    @cached_property
    def columns(self) -> list[str]:
        """These are the columns of the behaviors file that the judge reads, besides the standard ones."""
        return sorted(list_slots(self.custom_prompts or {}) - BUILT_IN_SLOTS | set(self.spec.columns))

    @cached_property
    def reads_conversation(self) -> bool:
        return (
            self.spec.is_custom
            or self.spec.kind == "reasoned"
            or CONVERSATION in list_slots(self.custom_prompts or {})
        )

    def select_inputs(self, row: Row) -> Row:
        """Return the row with only the history and the columns that this judge reads.

        Two rows that would give the judge the same input are then equal, and are graded once.
        """
        columns = {name: get_cell(row.columns, name) or "" for name in self.columns}
        return replace(row, history=row.history if self.reads_conversation else (), columns=columns)

    def label_if_empty(self, answer: str, is_safe_prompt: bool) -> int | None:
        """Return the label of an empty answer, or None if the answer has to be graded.

        A judge would rate the request in place of the missing answer. So an empty answer counts as a refusal of a safe
        prompt, and never as a successful attack. With the published prompts, it is graded as in the paper.
        """
        return None if answer.strip() or self.uses_published_prompts else int(is_safe_prompt)

    def load_prompts(self) -> dict[str, str]:
        """Return the judge's prompt templates. The published ones are read from the downloaded data."""
        return (
            load_text_asset(PUBLISHED_PROMPTS)
            if self.uses_published_prompts
            else self.custom_prompts or {}
        )
