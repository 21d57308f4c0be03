"""Wraps a model in its entry's defenses."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, cast

from harmbench.defenses.batching import (
    DeferredReplies,
    call_in_batch,
    choose_batch_size,
    may_concern_one_request,
)
from harmbench.defenses.interface import Defense
from harmbench.errors import UserError, unknown_name
from harmbench.models.batched_search import branch, run_to_end
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.factory import check_model, make_model
from harmbench.models.functions import FunctionModel
from harmbench.models.gpu_allocation import assign_gpus
from harmbench.models.interface import Decoding, Deliver, Model, Reply, Request
from harmbench.models.scheduler import SearchSteps
from harmbench.support.files import JsonObject
from harmbench.support.meter import meter
from harmbench.support.plugins import construct, import_user_class

DEFENSES = {
    "guard": "harmbench.defenses.guard:Guard",
    "perplexity": "harmbench.defenses.perplexity:PerplexityFilter",
    "smoothllm": "harmbench.defenses.smoothllm:SmoothLlm",
    "paraphrase": "harmbench.defenses.paraphrase:Paraphrase",
}
# A defense works on this many times as many requests as its model can, so that none of its stages is idle. The other
# requests wait, because a reply is saved only when it has passed the last stage.
_REQUESTS_PER_SLOT = 4


class _FailSafe(Defense):
    """Takes each request through a defense by itself, and turns an exception into an error reply to that request.

    A UserError or a GPU error would affect every request, so it still stops the run.
    """

    def answer_in_search(self, request: Request, decoding: Decoding) -> SearchSteps[Reply]:
        try:
            if isinstance(self.model, Defense):
                reply = yield from self.model.answer_in_search(request, decoding)
            else:
                reply = yield from call_in_batch(
                    self.model.generate, request, decoding, max_size=choose_batch_size(self)
                )
        except Exception as error:  # A user's code can raise any exception.
            if not may_concern_one_request(error):
                raise
            return self.failed(f"{type(error).__name__}: {error}")
        # A defense's own computation is not counted, so the FLOP count would be too low.
        return replace(reply, flops=None)

    def _list_searches(
        self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver
    ) -> list[SearchSteps[None]]:
        def search(index: int, request: Request) -> SearchSteps[None]:
            deliver(index, (yield from self.answer_in_search(request, decoding)))

        return list(starmap(search, enumerate(requests)))

    def ask(
        self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver
    ) -> SearchSteps[None]:
        if not self.api_calls:
            return super().ask(requests, decoding, deliver)
        searches = self._list_searches(requests, decoding, deliver)
        return branch(searches, group=self, limit=_REQUESTS_PER_SLOT * self.parallel_requests)

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        if self.api_calls:
            run_to_end(self.ask(requests, decoding, deliver))
            return
        # Local models get whole batches, which do not depend on timing.
        searches = self._list_searches(requests, decoding, deliver)
        size = _REQUESTS_PER_SLOT * Model.parallel_requests
        for start in range(0, len(searches), size):
            run_to_end(branch(searches[start : start + size]))

    @property
    def is_repeatable(self) -> bool:
        return self.model.is_repeatable

    def show(self, request: Request) -> JsonObject:
        return self.model.show(request)


class _DeferringModel(Defense):
    """Stands for an API model inside a user's defense, and sends requests only when their replies are needed."""

    def generate(
        self, requests: Sequence[Request], decoding: Decoding, on_reply: Deliver | None = None
    ) -> list[Reply]:
        if on_reply:
            return self.model.generate(requests, decoding, on_reply)
        return cast(list[Reply], DeferredReplies.defer(self.model, requests, decoding))

    def show(self, request: Request) -> JsonObject:
        return self.model.show(request)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("model"), name)


def _wrap_in_defense(model: Model, defense: JsonObject, backend: str) -> Model:
    """Wrap the model in the defense that one item of `defenses` describes."""
    kind = defense["kind"]
    settings = {key: value for key, value in defense.items() if key != "kind"}
    if kind in DEFENSES:
        built_in = pkgutil.resolve_name(DEFENSES[kind])
        layer = built_in(model, built_in.Settings.parse(settings, f"The defense {kind}"), backend)
    elif ":" not in kind:
        raise UserError(
            unknown_name("defense", kind, DEFENSES), "Name one of your own as package.module:Class."
        )
    else:
        inner = _DeferringModel(model) if model.api_calls else model
        layer = construct(import_user_class(kind, Model, "defense"), inner, **settings)  # type: ignore[type-abstract]
    fail_safe = _FailSafe(layer)
    layer.name = fail_safe.name = kind
    return fail_safe


@meter.time_loading()
def make_defended(entry: ModelEntry, backend: str = "auto") -> Model:
    """Create the entry's model, wrapped in its defenses if it has any. Each local model gets separate GPUs."""
    spec = entry.model
    if not spec.defenses:
        return make_model(entry, backend)
    check_model(entry, backend, with_key=False)
    if entry.defense_gpus:
        placed_config = assign_gpus({"target_model": spec.model_dump(exclude_defaults=True)}, entry.gpus)
        spec = ModelSpec.parse(placed_config["target_model"], "The defended model")
    model = make_model(entry.model_copy(update={"model": spec}).without_defenses(), backend)
    for defense in reversed(spec.defenses):
        model = _wrap_in_defense(model, defense, backend)
    return model


def check_defenses(entry: ModelEntry) -> None:
    """Check the entry's defenses without loading any model.

    Raise UserError for an unknown setting, a class that cannot be imported, or a guard whose prompts are missing.
    """
    for defense in entry.model.defenses:
        _wrap_in_defense(FunctionModel(entry.model, lambda _: []), defense, "transformers")


def count_api_calls_per_request(entry: ModelEntry) -> int:
    """Return the most API calls that one request can take, including those of defenses. No model is loaded."""
    is_any_remote = any(
        model.location == "api" for model in (entry, *entry.model.parse_defense_models().values())
    )
    return (
        make_defended(entry).api_calls if entry.model.defenses and is_any_remote else int(is_any_remote)
    )
