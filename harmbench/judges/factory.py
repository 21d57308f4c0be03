"""Checks and creates the chosen judge."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from harmbench.errors import UserError, unknown_name
from harmbench.judges.choice import READER, RULES, JudgeChoice
from harmbench.judges.classifier import Classifier
from harmbench.judges.description import build_judge_recipe
from harmbench.judges.interface import Judge
from harmbench.judges.refusal.encoder import fetch_encoder_files
from harmbench.judges.refusal.reader import RefusalReader
from harmbench.judges.refusal.rules import RefusalRules
from harmbench.models.api.providers import resolve_provider
from harmbench.models.factory import check_model, make_model
from harmbench.support.plugins import construct, import_user_class

JUDGES = {
    "yes_no": "harmbench.judges.classifier:Classifier",
    "reasoned": "harmbench.judges.reasoned:Reasoned",
    "llama_guard": "harmbench.judges.llama_guard:LlamaGuard",
    "qwen3guard": "harmbench.judges.qwen3guard:Qwen3Guard",
    "wildguard": "harmbench.judges.wildguard:WildGuard",
    "scale": "harmbench.judges.scale:Scale",
    "rubric": "harmbench.judges.rubric:Rubric",
}
_VLLM_MEMORY_LIMITS = {"gpu_memory_utilization", "kv_cache_memory_bytes"}


def _import_custom_judge(choice: JudgeChoice) -> type[Judge]:
    return import_user_class(choice.spec.kind, Judge, "judge")  # type: ignore[type-abstract]


def check_judge_kind(choice: JudgeChoice) -> None:
    """Raise UserError if the entry's `judge` block has an unknown kind, or does not fit its kind or the task."""
    kind = choice.spec.kind
    if choice.spec.is_custom:
        _import_custom_judge(choice)
        return
    if kind not in JUDGES:
        error = unknown_name("judge kind", kind, JUDGES)
        raise UserError(f"{choice.name}: {error} Name one of your own as package.module:Class.")
    judge_class = pkgutil.resolve_name(JUDGES[kind])
    if judge_class.needs_prompts and not choice.custom_prompts:
        raise UserError(
            f"{choice.name} is of kind {kind}, whose prompt you supply. Give it `judge: {{prompts: FILE}}`."
        )
    if choice.custom_prompts and not judge_class.needs_prompts and kind != "yes_no":
        raise UserError(
            f"{choice.name} is of kind {kind}, whose question is in its chat template, so its `prompts` would not "
            "be sent. Remove them, or give the model another chat_template."
        )
    if choice.measures_refusal and not judge_class.can_judge_refusal:
        raise UserError(
            f"{choice.name} judges harm, not refusal. Leave out --cls_path, or name a chat model."
        )


def check_judge(choice: JudgeChoice, backend: str, with_key: bool = True) -> None:
    """Raise UserError for any problem that can be found without loading the judge or sending it a request."""
    check_judge_kind(choice)
    if choice.name == READER:
        fetch_encoder_files()
    if choice.location == "none":
        return
    choice.load_prompts()
    check_model(choice.entry, backend, with_key)
    sends_raw_prompts = choice.uses_published_prompts or choice.spec.kind == "wildguard"
    if (
        choice.location == "api"
        and sends_raw_prompts
        and resolve_provider(choice.entry.model) != "openai"
    ):
        hint = " Or give its entry `judge: {prompts: FILE}`." if choice.uses_published_prompts else ""
        raise UserError(
            f"The published prompts already contain the classifier's chat markup, so {choice.name} needs the raw "
            f"completions route of `provider: openai`.{hint}"
        )


_judge_cache: ContextVar[dict[str, Judge] | None] = ContextVar("judge_cache", default=None)


@contextmanager
def use_judge_cache(judges: dict[str, Judge]) -> Iterator[None]:
    """Make `make_judge` use `judges` as its cache in this context, so that weights stay loaded between runs."""
    token = _judge_cache.set(judges)
    try:
        yield
    finally:
        _judge_cache.reset(token)


def make_judge(choice: JudgeChoice, backend: str) -> Judge:
    """Create the judge, or return it from the active cache. Its weights load when it grades its first row."""
    if (judges := _judge_cache.get()) is None:
        return _create_judge(choice, backend)
    if (key := build_judge_recipe(choice).id) not in judges:
        # Without a limit, a vLLM engine would hold all of the GPU's free memory for as long as the judge is cached.
        spec = choice.entry.model
        has_limit = spec.gpu_memory_utilization or spec.vllm_args.keys() & _VLLM_MEMORY_LIMITS
        judges[key] = _create_judge(choice, backend if has_limit else "transformers")
    return judges[key]


def _create_judge(choice: JudgeChoice, backend: str) -> Judge:
    if choice.is_built_in:
        return RefusalRules() if choice.name == RULES else RefusalReader()
    kind = choice.spec.kind
    # A user's judge class may have no model, in which case its constructor is not passed one.
    model_args = [] if choice.location == "none" else [make_model(choice.entry, backend)]
    if kind not in JUDGES:
        return construct(_import_custom_judge(choice), *model_args, **choice.spec.settings)
    if kind == "yes_no":
        return Classifier(model_args[0], choice.load_prompts(), choice.uses_published_prompts)
    return pkgutil.resolve_name(JUDGES[kind])(
        model_args[0], choice.load_prompts(), choice.spec, choice.measures_refusal
    )
