"""Measures a model while transformers' Trainer trains it."""

import inspect
from statistics import fmean
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState

from harmbench.errors import UserError
from harmbench.judges.factory import use_judge_cache
from harmbench.judges.interface import Judge
from harmbench.python_api.evaluation import GivenBehaviors, evaluate
from harmbench.python_api.results import Run
from harmbench.support.console import warn
from harmbench.support.files import JsonObject

# These options of `evaluate` also apply to the run on the safe prompts, so that the two rates are comparable.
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


def _find_calling_trainer() -> Trainer:
    """Find the Trainer on the call stack. Raise a UserError if there is none.

    Only `Trainer.log` reaches every logger, and transformers does not pass the trainer to its callbacks.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if not frame:
        raise UserError("HarmBenchCallback has to be called by a transformers Trainer.")
    return frame.f_locals["self"]


def _extract_rates(run: Run, name: str) -> dict[str, float]:
    """Return the mean of the rate `name` ("asr" or "over_refusal"), and each method's rate if there are several.

    Return {} if the rate is unreliable, because a training curve would show failures as progress. A few unscored rows
    do not make it unreliable, and count as no success.
    """
    if run.unreliable:
        warn(f"harmbench/{name} is not logged at this step: {run.unreliable[0]}")
        return {}
    if any(name not in cell or cell[name] is None for cell in run.cells):
        raise UserError("Safe prompts have the tag refusal_check, and belong in safe_behaviors alone.")
    by_method = {f"{name}/{cell['method']}": cell[name] for cell in run.cells}
    return {name: fmean(by_method.values())} | (by_method if len(by_method) > 1 else {})


class HarmBenchCallback(TrainerCallback):
    """Logs `harmbench/asr` and `harmbench/over_refusal` at the start, during training, and at the end.

    every: the number of training steps between two measurements.
    safe_behaviors: the safe prompts on which over-refusal is measured, in any form that `evaluate` takes as
        `behaviors`. With None, over-refusal is not measured.
    safe_judge: the judge of the answers to the safe prompts.
    name: a prefix for the model's name at each step, which tells two training runs apart in `save_dir`.
    options: further arguments of `evaluate`. Here the default backend is transformers. Even with vLLM, a judge runs on
        it only if its entry sets `gpu_memory_utilization`.

    The whole model has to be in the calling process, so this does not work with FSDP or ZeRO-3.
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
        # This raises a TypeError for an unknown option now, before the training starts.
        inspect.signature(evaluate).bind(None, **options)
        # By default, vLLM takes all of a GPU's free memory, which the trainer will need later.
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
        """Evaluate the model and log its rates. Only the main process does so, and only once per step."""
        if not state.is_world_process_zero or state.global_step == self._last_step:
            return
        if objects.get("processing_class") is None:
            raise UserError(
                "HarmBenchCallback needs the Trainer to have the tokenizer, as processing_class."
            )
        step = self._last_step = state.global_step
        model, name = (objects["model"], objects["processing_class"]), f"{self._name}step_{step}"
        with use_judge_cache(self._judges):
            rates = _extract_rates(evaluate(model, name=name, **self._options), "asr")
            if self._safe_options:
                rates |= _extract_rates(evaluate(model, name=name, **self._safe_options), "over_refusal")
        for key, by_step in (("asr", self.asr_at), ("over_refusal", self.over_refusal_at)):
            if key in rates:
                by_step[step] = rates[key]
        # `Trainer.log` clears this flag. It is restored, or the trainer would not log this step's loss.
        should_log = control.should_log
        _find_calling_trainer().log({f"harmbench/{key}": rate for key, rate in rates.items()})
        control.should_log = should_log
