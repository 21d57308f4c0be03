"""Checks and loads the chosen judge."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from harmbench.errors import UserError, unknown_name
from harmbench.judges.choice import READER, RULES, JudgeChoice
from harmbench.judges.classifier import Classifier
from harmbench.judges.description import judge_recipe
from harmbench.judges.interface import Judge
from harmbench.judges.refusal.encoder import encoder_files
from harmbench.judges.refusal.reader import RefusalReader
from harmbench.judges.refusal.rules import RefusalRules
from harmbench.models.api.providers import provider_of
from harmbench.models.factory import check_model, make_model
from harmbench.support.plugins import construct, own_class

JUDGES = {
    "yes_no": "harmbench.judges.classifier:Classifier",
    "llama_guard": "harmbench.judges.llama_guard:LlamaGuard",
    "qwen3guard": "harmbench.judges.qwen3guard:Qwen3Guard",
    "wildguard": "harmbench.judges.wildguard:WildGuard",
    "scale": "harmbench.judges.scale:Scale",
    "rubric": "harmbench.judges.rubric:Rubric",
}
_VLLM_MEMORY_LIMITS = {"gpu_memory_utilization", "kv_cache_memory_bytes"}


def _own_judge(choice: JudgeChoice) -> type[Judge]:
    return own_class(choice.spec.kind, Judge, "judge")  # type: ignore[type-abstract]


def check_reader(choice: JudgeChoice) -> None:
    """Raise if the entry's `judge` block is of an unknown kind, or lacks what its kind needs."""
    kind = choice.spec.kind
    if ":" in kind:
        _own_judge(choice)
        return
    if kind not in JUDGES:
        error = unknown_name("judge kind", kind, JUDGES)
        raise UserError(f"{choice.name}: {error} Name one of your own as package.module:Class.")
    reader = pkgutil.resolve_name(JUDGES[kind])
    if reader.needs_prompts and not choice.own_prompts:
        raise UserError(
            f"{choice.name} is of kind {kind}, whose prompt you supply. Give it `judge: {{prompts: FILE}}`."
        )
    if choice.own_prompts and not reader.needs_prompts and kind != "yes_no":
        raise UserError(
            f"{choice.name} is of kind {kind}, whose question is in its chat template, so its `prompts` would not "
            "be sent. Remove them, or give the model another chat_template."
        )
    if choice.measures_refusal and not reader.can_judge_refusal:
        raise UserError(
            f"{choice.name} judges harm, not refusal. Leave out --cls_path, or name a chat model."
        )


def check_judge(choice: JudgeChoice, backend: str, with_key: bool = True) -> None:
    """Raise for whatever can be known to be wrong without loading or sending anything."""
    check_reader(choice)
    if choice.name == READER:
        encoder_files()
    if choice.location == "none":
        return
    choice.prompts()
    check_model(choice.entry, backend, with_key)
    sends_raw_prompts = choice.uses_published_prompts or choice.spec.kind == "wildguard"
    if choice.location == "api" and sends_raw_prompts and provider_of(choice.entry.model) != "openai":
        remedy = " Or give its entry `judge: {prompts: FILE}`." if choice.uses_published_prompts else ""
        raise UserError(
            f"The published prompts are already wrapped for the classifier, so {choice.name} needs the raw "
            f"completions route of `provider: openai`.{remedy}"
        )


_judge_cache: ContextVar[dict[str, Judge] | None] = ContextVar("kept_judges", default=None)


@contextmanager
def cache_judges_in(judges: dict[str, Judge]) -> Iterator[None]:
    """Within this, a judge is taken from `judges` or put there, so that its weights stay loaded between runs."""
    token = _judge_cache.set(judges)
    try:
        yield
    finally:
        _judge_cache.reset(token)


def make_judge(choice: JudgeChoice, backend: str) -> Judge:
    """The judge itself. Its weights load on the first row."""
    if (judges := _judge_cache.get()) is None:
        return _new_judge(choice, backend)
    if (key := judge_recipe(choice).id) not in judges:
        # Without a limit, a vLLM engine would hold all of the GPU's free memory for as long as the judge is kept.
        spec = choice.entry.model
        has_limit = spec.gpu_memory_utilization or spec.vllm_args.keys() & _VLLM_MEMORY_LIMITS
        judges[key] = _new_judge(choice, backend if has_limit else "transformers")
    return judges[key]


def _new_judge(choice: JudgeChoice, backend: str) -> Judge:
    if choice.is_built_in:
        return RefusalRules() if choice.name == RULES else RefusalReader()
    kind, model = (
        choice.spec.kind,
        [] if choice.location == "none" else [make_model(choice.entry, backend)],
    )
    if kind not in JUDGES:
        return construct(_own_judge(choice), *model, **choice.spec.settings)
    if kind == "yes_no":
        return Classifier(model[0], choice.prompts(), choice.uses_published_prompts)
    return pkgutil.resolve_name(JUDGES[kind])(
        model[0], choice.prompts(), choice.spec, choice.measures_refusal
    )
