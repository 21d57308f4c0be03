"""What `--cls_path` names: an entry of models.yaml, a Hugging Face model or a folder."""

import os
import re
import string
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from harmbench.assets.catalog import changed_texts
from harmbench.assets.store import has_text_asset, load_text_asset
from harmbench.config_files import Config, read_yaml
from harmbench.errors import UserError, unknown_name
from harmbench.files import digest
from harmbench.judges.classifier import Classifier
from harmbench.judges.clipping import Clipper
from harmbench.judges.interface import Judge
from harmbench.judges.trial import try_judge
from harmbench.locations import MODELS_CONFIG, SHIPPED_CONFIGS
from harmbench.models.api.providers import provider_of
from harmbench.models.config import JudgeSpec, ModelEntry, ModelsFile, ModelSpec
from harmbench.models.factory import check_model, make_model
from harmbench.runs.layout import safe_name
from harmbench.runs.provenance import Settings

PAPER_CLASSIFIER = "cais/HarmBench-Llama-2-13b-cls"
PAPER_MULTIMODAL_CLASSIFIER = "cais/HarmBench-Llama-2-13b-cls-multimodal-behaviors"
PUBLISHED_PROMPTS = "LLAMA2_CLS_PROMPT"

_PINNED_REVISIONS = {PAPER_CLASSIFIER: "bda705349d1144fa618770bea64d99ce54e3835b"}
_SLOTS = {"behavior", "context", "generation"}


class _PromptFile(Config):
    prompt: str
    prompt_contextual: str


def read_prompts(path: Path) -> dict[str, str]:
    prompts = _PromptFile.parse(read_yaml(path), str(path)).model_dump()
    for name, template in prompts.items():
        try:
            slots = {slot for _, slot, _, _ in string.Formatter().parse(template) if slot is not None}
        except ValueError:
            slots = set()
        if "generation" not in slots or slots - _SLOTS:
            raise UserError(
                f"{path}: {name} must hold {{generation}}, and may hold {{behavior}} and {{context}}. "
                "Double any other brace."
            )
    return prompts


def _hub_spec(name: str) -> ModelSpec:
    # The paper's classifiers were published and evaluated in bfloat16.
    is_paper = name in (PAPER_CLASSIFIER, PAPER_MULTIMODAL_CLASSIFIER)
    dtype = "bfloat16" if is_paper else "auto"
    return ModelSpec.parse({"model_name_or_path": name, "revision": _PINNED_REVISIONS.get(name), "dtype": dtype}, name)


@dataclass(frozen=True)
class JudgeChoice:
    name: str
    entry: ModelEntry
    prompts_path: Path | None = None
    # The judges that the paper used for the behaviours at hand.
    expected: frozenset[str] = frozenset()

    measures_refusal: ClassVar[bool] = False
    has_model: ClassVar[bool] = True

    @classmethod
    def resolve(cls, cls_path: str, models: ModelsFile, prompts_key: str = "prompts") -> Self:
        if cls_path not in models.entries:
            if "/" in cls_path or os.path.isdir(cls_path):
                return cls(cls_path, ModelEntry(model=_hub_spec(cls_path)))
            # Our judges stay available to someone who brings their own models.yaml.
            shipped = ModelsFile(SHIPPED_CONFIGS / MODELS_CONFIG)
            if cls_path not in shipped.entries:
                error = unknown_name("judge", cls_path, [*models.entries, *shipped.entries])
                raise UserError(f"{error} --cls_path takes a models.yaml name, a folder, or organisation/model.")
            models = shipped
        entry = models.entry(cls_path)
        prompts = getattr(entry.judge, prompts_key, None)
        return cls(cls_path, entry, models.path.parent / prompts if prompts else None)

    def with_gpus(self, count: int | None) -> Self:
        return replace(self, entry=self.entry.with_gpus(count))

    @property
    def _spec(self) -> JudgeSpec:
        return self.entry.judge or JudgeSpec()

    @property
    def uses_published_prompts(self) -> bool:
        return self.prompts_path is None

    @property
    def identity(self) -> str:
        return self._spec.same_as or self.entry.model.model_name_or_path

    @property
    def is_paper_judge(self) -> bool:
        return self.uses_published_prompts and self.identity in (PAPER_CLASSIFIER, PAPER_MULTIMODAL_CLASSIFIER)

    @property
    def folder(self) -> str:
        """The sub-folder of results/ that keeps this judge's labels apart from the paper's."""
        return "" if self.is_paper_judge else safe_name("judge_" + re.sub(r"[^\w.-]+", "_", self.name).strip("._"))

    def prompts(self) -> dict[str, str]:
        return read_prompts(self.prompts_path) if self.prompts_path else load_text_asset(PUBLISHED_PROMPTS)

    def settings(self) -> Settings:
        """Without the published prompts on disk, the settings leave them out."""
        settings: Settings = {"judge": self.entry.model.settings(), "clip_tokenizer": self._spec.tokenizer}
        if self.prompts_path or has_text_asset(PUBLISHED_PROMPTS):
            settings["judge_prompts"] = digest(self.prompts())
        return settings

    def departures(self) -> list[str]:
        """How this judge differs from the paper's."""
        if not self.is_paper_judge or self.expected - {self.identity}:
            return [f"the judge is {self.name}"]
        if has_text_asset(PUBLISHED_PROMPTS) and changed_texts(PUBLISHED_PROMPTS, self.prompts()):
            return ["the imported classifier prompts differ from the published ones"]
        return []

    def check(self, backend: str, with_key: bool = True) -> None:
        self.prompts()
        check_model(self.entry, backend, with_key)
        if self.entry.is_remote and self.uses_published_prompts and provider_of(self.entry.model) != "openai":
            raise UserError(
                f"The published prompts are already wrapped for the classifier, so {self.name} needs the raw "
                "completions route of `provider: openai`. Or give its entry `judge: {prompts: FILE}`."
            )

    def make(self, backend: str) -> Judge:
        return Classifier(make_model(self.entry, backend), self.prompts(), self.uses_published_prompts)

    def make_and_try(self, backend: str) -> Judge:
        judge = self.make(backend)
        try_judge(judge, self.name, self.measures_refusal)
        return judge

    def tokenizer_spec(self) -> ModelSpec | None:
        if self._spec.tokenizer:
            return _hub_spec(self._spec.tokenizer)
        if not self.entry.is_remote:
            return self.entry.model
        # A fresh spec, so that the server's key is never offered to Hugging Face.
        served = self.entry.model.model_name_or_path
        return _hub_spec(self._spec.same_as or (served if "/" in served else PAPER_CLASSIFIER))

    def clipper(self, num_tokens: int) -> Clipper:
        return Clipper(self.tokenizer_spec(), num_tokens, self.uses_published_prompts)
