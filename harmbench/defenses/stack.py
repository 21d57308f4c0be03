"""Wraps a model in its entry's defences."""

import copy
import pkgutil
from collections.abc import Sequence
from typing import Any

from harmbench.defenses.interface import Defense
from harmbench.errors import UserError
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.defense_blocks import DEFENSES
from harmbench.models.factory import make_model
from harmbench.models.gpus import assign_gpus
from harmbench.models.in_memory import FunctionModel
from harmbench.models.interface import Decoding, Deliver, Model, Reply, Request
from harmbench.support.plugins import construct, own_class
from harmbench.support.secrets import redact


class _FailSafe(Defense):
    """Whatever a defence raises, its requests get errors. One that would hit them all still stops the run."""

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        waiting = dict.fromkeys(range(len(requests)))

        def pass_on(index: int, reply: Reply) -> None:
            del waiting[index]
            deliver(index, reply)

        try:
            self.model.generate(requests, decoding, pass_on)
        except UserError:
            raise
        except Exception as error:  # a user's code can raise anything
            left = list(waiting)
            if len(requests) == 1 and left:
                deliver(0, self.failed(redact(f"{type(error).__name__}: {error}")))
            else:  # one bad request must not cost the others their answers
                for index in left:
                    deliver(index, self.generate([requests[index]], decoding)[0])

    def show(self, request: Request) -> dict[str, Any]:
        return self.model.show(request)


def _wrapped(model: Model, defense: dict[str, Any], backend: str) -> Model:
    kind, settings = defense["kind"], {key: value for key, value in defense.items() if key != "kind"}
    if kind in DEFENSES:
        built_in = pkgutil.resolve_name(DEFENSES[kind])
        layer = built_in(model, built_in.Settings.parse(settings, f"The defence {kind}"), backend)
    else:
        layer = construct(own_class(kind, Model, "defence"), model, **settings)  # type: ignore[type-abstract]
    fail_safe = _FailSafe(layer)
    layer.name = fail_safe.name = kind
    return fail_safe


def defended(entry: ModelEntry, backend: str) -> Model:
    """The entry's model inside its defences, each local model on GPUs of its own."""
    spec = entry.model
    if entry.defense_gpus:
        block = copy.deepcopy(spec.model_dump(exclude_defaults=True))
        assign_gpus({"target_model": block}, entry.gpus)
        spec = ModelSpec.parse(block, "The defended model")
    model = make_model(entry.model_copy(update={"model": spec.model_copy(update={"defenses": []})}), backend)
    for defense in reversed(spec.defenses):
        model = _wrapped(model, defense, backend)
    return model


def check_defenses(entry: ModelEntry) -> None:
    """Raise for an unknown setting, a class that cannot be imported or a guard that lacks prompts. Nothing loads."""
    for defense in entry.model.defenses:
        _wrapped(FunctionModel(entry.model, lambda _: []), defense, "transformers")
