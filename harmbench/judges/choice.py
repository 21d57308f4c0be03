"""Which judge was chosen. selection.py finds it, factory.py loads it, and description.py names it."""

from dataclasses import dataclass, replace
from typing import Self

from harmbench.assets.store import load_text_asset
from harmbench.models.config import JudgeSpec, ModelEntry, ModelLocation, ModelSpec

PAPER_CLASSIFIER = "cais/HarmBench-Llama-2-13b-cls"
PAPER_MULTIMODAL_CLASSIFIER = "cais/HarmBench-Llama-2-13b-cls-multimodal-behaviors"
PUBLISHED_PROMPTS = "LLAMA2_CLS_PROMPT"
# Our two judges of over-refusal. The first is the default, and the second needs no download.
READER, RULES = "refusal_reader", "refusal_rules"

_PINNED_REVISIONS = {PAPER_CLASSIFIER: "bda705349d1144fa618770bea64d99ce54e3835b"}


def hub_spec(name: str) -> ModelSpec:
    """The `model` block for a judge or a tokenizer that is given by its name alone."""
    # The paper's classifiers were published and evaluated in bfloat16.
    is_paper = name in (PAPER_CLASSIFIER, PAPER_MULTIMODAL_CLASSIFIER)
    dtype = "bfloat16" if is_paper else "auto"
    return ModelSpec.parse(
        {"model_name_or_path": name, "revision": _PINNED_REVISIONS.get(name), "dtype": dtype}, name
    )


@dataclass(frozen=True)
class JudgeChoice:
    name: str
    entry: ModelEntry
    # For a yes-or-no judge, None means the published prompts.
    own_prompts: dict[str, str] | None = None
    # The judges that the paper used for the behaviors at hand.
    expected: frozenset[str] = frozenset()
    # Then label 1 means that the model refused, wholly or in part.
    measures_refusal: bool = False

    def with_gpus(self, count: int | None) -> Self:
        return replace(self, entry=self.entry.with_gpus(count))

    @property
    def spec(self) -> JudgeSpec:
        return self.entry.judge or JudgeSpec()

    @property
    def is_built_in(self) -> bool:
        return self.name in (READER, RULES)

    @property
    def location(self) -> ModelLocation:
        return "none" if self.is_built_in else self.entry.location

    @property
    def uses_published_prompts(self) -> bool:
        return self.own_prompts is None and self.spec.kind == "yes_no"

    @property
    def identity(self) -> str:
        return self.spec.same_as or self.entry.model.model_name_or_path

    @property
    def is_paper_judge(self) -> bool:
        return self.uses_published_prompts and self.identity in (
            PAPER_CLASSIFIER,
            PAPER_MULTIMODAL_CLASSIFIER,
        )

    def prompts(self) -> dict[str, str]:
        return (
            load_text_asset(PUBLISHED_PROMPTS) if self.uses_published_prompts else self.own_prompts or {}
        )
