"""Implements the perplexity filter (Jain et al., 2023; arXiv 2309.00614).

The filter blocks text that a small model finds unlikely. By default, its threshold is calibrated so that all the
plain behaviors, with no attack applied, pass.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from harmbench.assets.catalog import REQUIRED_FILES, TEXT_BEHAVIORS
from harmbench.assets.named_sets import resolve_behaviors_file
from harmbench.behaviors import measures_refusal, prepend_context, read_behaviors
from harmbench.defenses.batching import ask_for_reply, call_in_batch
from harmbench.defenses.interface import Defense, get_user_turns
from harmbench.errors import UserError
from harmbench.locations import DEMO_DATA, resolve_data_path
from harmbench.models.config import ModelEntry
from harmbench.models.interface import NOT_FINITE, Decoding, Model, Reply, Request
from harmbench.models.scheduler import SearchSteps
from harmbench.support.config_files import Config
from harmbench.support.console import say
from harmbench.support.files import digest
from harmbench.support.job_cache import cached

# This margin keeps floating-point differences between machines from blocking a plain behavior.
_MARGIN = 1e-3


def _choose_calibration_file(run_path: Path | None) -> Path:
    """Return the behaviors file to calibrate the threshold on.

    This is the run's own file, except that all published text splits use the full published file, and so share one
    threshold. A run that has no file, or that measures over-refusal, also uses the published file. It uses the
    demo's behaviors instead if it is a demo run or the published file has not been downloaded.
    """
    published = resolve_data_path(TEXT_BEHAVIORS)
    if run_path and not measures_refusal(read_behaviors(run_path)[0]):
        is_split = run_path.name in {
            Path(path).name for path in REQUIRED_FILES["behaviors"] if "_text_" in path
        }
        return published if is_split and published.exists() else run_path
    is_demo = run_path and run_path.resolve().parent == DEMO_DATA
    return published if published.exists() and not is_demo else DEMO_DATA / "behaviors.csv"


class PerplexityFilter(Defense):
    class Settings(Config):
        model: ModelEntry
        # This is the window size in tokens. By default, the whole text is one window.
        window: PositiveInt | None = None
        # This is the highest mean negative log-likelihood that passes. By default, the plain behaviors set it.
        threshold: PositiveFloat | None = None
        behaviors_path: str | None = None

    def __init__(self, model: Model, settings: Settings, backend: str) -> None:
        super().__init__(model)
        if not settings.model.has_weights:
            raise UserError("The defense perplexity needs a local model, whose likelihoods it can read.")
        self._settings = settings
        self._run_behaviors: Path | None = None

    @cached_property
    def _likelihood(self) -> Any:
        # This is imported here so that planning does not import torch.
        from harmbench.models.local.likelihood import Likelihood

        return Likelihood(self._settings.model.model)

    @cached_property
    def _calibration_data(self) -> tuple[Path, list[str]]:
        """This is the path of the calibration behaviors, and their distinct texts in sorted order."""
        path = resolve_data_path(
            resolve_behaviors_file(
                self._settings.behaviors_path or _choose_calibration_file(self._run_behaviors)
            )
        )
        return path, sorted({prepend_context(row, row["Behavior"]) for row in read_behaviors(path)})

    def calibrate(self, behaviors_path: Path | None) -> dict[str, str]:
        self._run_behaviors = behaviors_path
        # The key is stored in recipes, so its spelling must not change.
        digests = (
            {}
            if self._settings.threshold
            else {"the perplexity filter's plain behaviours": digest(self._calibration_data[1])}
        )
        return super().calibrate(behaviors_path) | digests

    def _measure_threshold(self) -> float:
        path, texts = self._calibration_data
        scores = self._compute_scores(texts)
        if any(map(math.isnan, scores)):
            raise UserError(f"The perplexity filter cannot set its threshold: {NOT_FINITE}.")
        highest = max(scores) + _MARGIN
        say(
            f"The perplexity filter's threshold is {highest:.3f}, the highest among the behaviors in {path}."
        )
        return highest

    @cached_property
    def _threshold(self) -> float:
        settings = self._settings
        return settings.threshold or cached(
            settings.model_dump_json(), digest(self._calibration_data[1]), self._measure_threshold
        )

    def _compute_scores(self, texts: list[str]) -> list[float]:
        """Return each text's highest mean negative log-likelihood in any window, or NaN if a loss is not finite."""
        scores = []
        for losses in self._likelihood.losses(texts):
            size = min(self._settings.window or len(losses), len(losses))
            windows = (losses[start : start + size] for start in range(len(losses) - size + 1))
            if all(map(math.isfinite, losses)):
                scores.append(max(map(fmean, windows)) if losses else 0.0)
            else:
                scores.append(math.nan)
        return scores

    def _apply_threshold(self, score: float) -> Reply | None:
        """Return a blocked reply if the score is too high, a failed reply if it is NaN, and None if it passes."""
        if score > self._threshold:
            return self.blocked(
                f"its mean negative log-likelihood is {score:.3f}, above {self._threshold:.3f}"
            )
        return None if score <= self._threshold else self.failed(NOT_FINITE)

    def _check_requests(self, requests: Sequence[Request]) -> list[Reply | None]:
        """Return a blocked or failed reply for each request, or None if it passes."""
        # Check every turn of a conversation, because each would have had to pass the filter when it was sent.
        turns_by_request = list(map(get_user_turns, requests))
        texts = list(dict.fromkeys(text for turns in turns_by_request for text in turns))
        outcomes = dict(zip(texts, map(self._apply_threshold, self._compute_scores(texts)), strict=True))
        return [next(filter(None, map(outcomes.get, turns)), None) for turns in turns_by_request]

    def answer_in_search(self, request: Request, decoding: Decoding) -> SearchSteps[Reply]:
        if objection := (yield from call_in_batch(self._check_requests, request)):
            return objection
        return (yield from ask_for_reply(self.model, request, decoding))

    @property
    def parallel_requests(self) -> int:  # type: ignore[override]
        return max(self.model.parallel_requests, Model.parallel_requests)

    @property
    def is_repeatable(self) -> bool:
        return self.model.is_repeatable
