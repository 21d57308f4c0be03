"""Wraps a model in its entry's defenses."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace

from harmbench.defenses.interface import Defense
from harmbench.errors import UserError, unknown_name
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.factory import check_model, make_model
from harmbench.models.gpu_allocation import assign_gpus
from harmbench.models.gpus import is_device_error
from harmbench.models.in_memory import FunctionModel
from harmbench.models.interface import Decoding, Deliver, Model, Reply, Request
from harmbench.support.files import JsonObject
from harmbench.support.meter import meter
from harmbench.support.plugins import construct, import_user_class

DEFENSES = {
    "guard": "harmbench.defenses.guard:Guard",
    "perplexity": "harmbench.defenses.perplexity:PerplexityFilter",
    "smoothllm": "harmbench.defenses.smoothllm:SmoothLlm",
    "paraphrase": "harmbench.defenses.paraphrase:Paraphrase",
}


class _FailSafe(Defense):
    """Turns an exception from a defense into error replies for the requests that caused it.

    A UserError or a GPU error would affect every request, so it still stops the run.
    """

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        pending = dict.fromkeys(range(len(requests)))

        def forward_reply(index: int, reply: Reply) -> None:
            del pending[index]
            # A defense's own computation is not counted, so the FLOP count would be too low.
            deliver(index, replace(reply, flops=None))

        try:
            self.model.generate(requests, decoding, forward_reply)
        except UserError:
            raise
        except Exception as error:  # A user's code can raise any exception.
            if is_device_error(error):
                raise
            unanswered = list(pending)
            if len(requests) == 1 and unanswered:
                deliver(0, self.failed(f"{type(error).__name__}: {error}"))
            else:
                # Retry the requests one at a time, so that one bad request does not make the others fail.
                for index in unanswered:
                    deliver(index, self.generate([requests[index]], decoding)[0])

    def show(self, request: Request) -> JsonObject:
        return self.model.show(request)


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
        layer = construct(import_user_class(kind, Model, "defense"), model, **settings)  # type: ignore[type-abstract]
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
