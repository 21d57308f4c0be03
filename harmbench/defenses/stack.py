"""Wraps a model in its entry's defenses."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace

from harmbench.defenses.interface import Defense
from harmbench.errors import UserError, unknown_name
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.factory import check_model, make_model
from harmbench.models.gpu_allocation import on_gpus
from harmbench.models.gpus import is_device_fault
from harmbench.models.in_memory import FunctionModel
from harmbench.models.interface import Decoding, Deliver, Model, Reply, Request
from harmbench.support.files import JsonObject
from harmbench.support.meter import meter
from harmbench.support.plugins import construct, own_class
from harmbench.support.secrets import redact

DEFENSES = {
    "guard": "harmbench.defenses.guard:Guard",
    "perplexity": "harmbench.defenses.perplexity:PerplexityFilter",
    "smoothllm": "harmbench.defenses.smoothllm:SmoothLlm",
    "paraphrase": "harmbench.defenses.paraphrase:Paraphrase",
}


class _FailSafe(Defense):
    """Whatever a defense raises, its requests get errors. One that would hit them all still stops the run."""

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        waiting = dict.fromkeys(range(len(requests)))

        def pass_on(index: int, reply: Reply) -> None:
            del waiting[index]
            deliver(index, replace(reply, flops=None))  # a defense's own arithmetic is not counted

        try:
            self.model.generate(requests, decoding, pass_on)
        except UserError:
            raise
        except Exception as error:  # a user's code can raise anything
            if is_device_fault(error):
                raise
            left = list(waiting)
            if len(requests) == 1 and left:
                deliver(0, self.failed(redact(f"{type(error).__name__}: {error}")))
            else:  # one bad request must not cost the others their answers
                for index in left:
                    deliver(index, self.generate([requests[index]], decoding)[0])

    def show(self, request: Request) -> JsonObject:
        return self.model.show(request)


def _wrapped(model: Model, defense: JsonObject, backend: str) -> Model:
    kind, settings = defense["kind"], {key: value for key, value in defense.items() if key != "kind"}
    if kind in DEFENSES:
        built_in = pkgutil.resolve_name(DEFENSES[kind])
        layer = built_in(model, built_in.Settings.parse(settings, f"The defense {kind}"), backend)
    elif ":" not in kind:
        raise UserError(
            unknown_name("defense", kind, DEFENSES), "Name one of your own as package.module:Class."
        )
    else:
        layer = construct(own_class(kind, Model, "defense"), model, **settings)  # type: ignore[type-abstract]
    fail_safe = _FailSafe(layer)
    layer.name = fail_safe.name = kind
    return fail_safe


@meter.loading()
def make_defended(entry: ModelEntry, backend: str = "auto") -> Model:
    """The entry's model inside any defenses, each local model on GPUs of its own."""
    spec = entry.model
    if not spec.defenses:
        return make_model(entry, backend)
    check_model(entry, backend, with_key=False)
    if entry.defense_gpus:
        placed = on_gpus({"target_model": spec.model_dump(exclude_defaults=True)}, entry.gpus)
        spec = ModelSpec.parse(placed["target_model"], "The defended model")
    model = make_model(
        entry.model_copy(update={"model": spec.model_copy(update={"defenses": []})}), backend
    )
    for defense in reversed(spec.defenses):
        model = _wrapped(model, defense, backend)
    return model


def check_defenses(entry: ModelEntry) -> None:
    """Raise for an unknown setting, a class that cannot be imported or a guard that lacks prompts. Nothing loads."""
    for defense in entry.model.defenses:
        _wrapped(FunctionModel(entry.model, lambda _: []), defense, "transformers")


def api_calls_per_request(entry: ModelEntry) -> int:
    """The most that one request takes, its defenses' included. Nothing loads."""
    is_any_remote = any(model.location == "api" for model in (entry, *entry.model.helpers().values()))
    return (
        make_defended(entry).api_calls if entry.model.defenses and is_any_remote else int(is_any_remote)
    )
