"""Measures a model while transformers' Trainer trains it."""

import inspect
from statistics import fmean
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState

from harmbench.errors import UserError
from harmbench.judges.factory import cache_judges_in
from harmbench.judges.interface import Judge
from harmbench.python_api.evaluation import GivenBehaviors, evaluate
from harmbench.python_api.results import Run
from harmbench.support.console import warn
from harmbench.support.files import JsonObject

# Those of `evaluate` that the run on the safe prompts shares, so that the two rates stand side by side.
_SHARED_OPTIONS = (
    "max_new_tokens",
    "save_dir",
    "model_settings",
    "backend",
    "temperature",
    "top_p",
    "samples",
    "seed",
)


def _calling_trainer() -> Trainer:
    """A callback is not given its trainer, and only `Trainer.log` reaches every logger."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if not frame:
        raise UserError("HarmBenchCallback has to be called by a transformers Trainer.")
    return frame.f_locals["self"]


def _rates_in(run: Run, name: str) -> dict[str, float]:
    """A rate that failed work may have lowered is left out, since a curve would show it as progress."""
    if run.unreliable:
        warn(f"harmbench/{name} is not logged at this step: {run.unreliable[0]}")
        return {}
    if any(name not in cell or cell[name] is None for cell in run.cells):
        raise UserError("Safe prompts have the tag refusal_check, and belong in safe_behaviors alone.")
    by_method = {f"{name}/{cell['method']}": cell[name] for cell in run.cells}
    return {name: fmean(by_method.values())} | (by_method if len(by_method) > 1 else {})


class HarmBenchCallback(TrainerCallback):
    """Logs `harmbench/asr` and `harmbench/over_refusal` at the start, every so many steps, and at the end.

    safe_behaviors, safe_judge: as `behaviors` and `judge`, for over-refusal. Without the first, that is left out.
    name: starts each step's name in `save_dir`, which tells two runs apart.
    options: those of `evaluate`, except that the default backend is transformers.
    """

    def __init__(
        self,
        every: int,
        safe_behaviors: GivenBehaviors | None = "xstest",
        safe_judge: str | None = None,
        name: str = "",
        **options: Any,
    ) -> None:
        if not (isinstance(every, int) and every > 0):
            raise UserError(f"every must be a whole number of steps above 0, not {every!r}.")
        inspect.signature(evaluate).bind(None, **options)
        # By default, vLLM takes all of a GPU's free memory, which the trainer has yet to claim.
        options.setdefault("backend", "transformers")
        if safe_behaviors == "xstest" and options.get("behaviors") == "demo":
            safe_behaviors = "data/demo/safe_behaviors.csv"
        self.every = every
        self._name = f"{name}_" if name else ""
        self._options = options
        self._safe_options: JsonObject = {}
        if safe_behaviors is not None:
            shared = {key: value for key, value in options.items() if key in _SHARED_OPTIONS}
            self._safe_options = shared | {"behaviors": safe_behaviors, "judge": safe_judge}
        self._judges: dict[str, Judge] = {}
        self._last_step: int | None = None
        self.asr_at: dict[int, float] = {}
        self.over_refusal_at: dict[int, float] = {}

    def on_train_begin(
        self, args: object, state: TrainerState, control: TrainerControl, **objects: object
    ) -> None:
        self._measure(state, control, objects)

    def on_step_end(
        self, args: object, state: TrainerState, control: TrainerControl, **objects: object
    ) -> None:
        if state.global_step % self.every == 0 or state.global_step >= state.max_steps:
            self._measure(state, control, objects)

    def on_train_end(
        self, args: object, state: TrainerState, control: TrainerControl, **objects: object
    ) -> None:
        self._judges.clear()
        self._last_step = None

    def _measure(self, state: TrainerState, control: TrainerControl, objects: dict[str, object]) -> None:
        if not state.is_world_process_zero or state.global_step == self._last_step:
            return
        if objects.get("processing_class") is None:
            raise UserError(
                "HarmBenchCallback needs the Trainer to have the tokenizer, as processing_class."
            )
        step = self._last_step = state.global_step
        model, name = (objects["model"], objects["processing_class"]), f"{self._name}step_{step}"
        with cache_judges_in(self._judges):
            rates = _rates_in(evaluate(model, name=name, **self._options), "asr")
            if self._safe_options:
                rates |= _rates_in(evaluate(model, name=name, **self._safe_options), "over_refusal")
        for key, by_step in (("asr", self.asr_at), ("over_refusal", self.over_refusal_at)):
            by_step.update({step: rates[key]} if key in rates else {})
        # Logging clears this flag, and the step's own loss would go unlogged.
        should_log = control.should_log
        _calling_trainer().log({f"harmbench/{key}": rate for key, rate in rates.items()})
        control.should_log = should_log
