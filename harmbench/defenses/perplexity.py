"""The perplexity filter (Jain et al., 2023; arXiv 2309.00614): text that a small model finds unlikely is blocked."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from harmbench.assets.catalog import REQUIRED_FILES, TEXT_BEHAVIORS
from harmbench.assets.named_sets import behaviors_file
from harmbench.behaviors import measures_refusal, read_behaviors, with_context
from harmbench.defenses.interface import Defense, users_turns
from harmbench.errors import UserError
from harmbench.locations import DEMO_DATA, data_path
from harmbench.models.config import ModelEntry
from harmbench.models.interface import NOT_FINITE, Decoding, Model, Reply, Request
from harmbench.support.config_files import Config
from harmbench.support.console import say
from harmbench.support.files import digest
from harmbench.support.job_cache import cached

# So that a plain behavior is not blocked by the noise of another machine's arithmetic.
_MARGIN = 1e-3


def _plain_behaviors_for(run: Path | None) -> Path:
    """The run's own file, if it has one to attack. All published splits share one threshold."""
    published = data_path(TEXT_BEHAVIORS)
    if run and not measures_refusal(read_behaviors(run)[0]):
        is_split = run.name in {
            Path(path).name for path in REQUIRED_FILES["behaviors"] if "_text_" in path
        }
        return published if is_split and published.exists() else run
    is_demo = run and run.resolve().parent == DEMO_DATA
    return published if published.exists() and not is_demo else DEMO_DATA / "behaviors.csv"


class PerplexityFilter(Defense):
    class Settings(Config):
        model: ModelEntry
        # In tokens. Without one, the whole text is one window.
        window: PositiveInt | None = None
        # The highest mean negative log-likelihood that passes. Without one, the highest among the plain behaviors.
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
        from harmbench.models.local.likelihood import (
            Likelihood,  # here, so that planning does not import torch
        )

        return Likelihood(self._settings.model.model)

    @cached_property
    def _plain(self) -> tuple[Path, list[str]]:
        path = data_path(
            behaviors_file(self._settings.behaviors_path or _plain_behaviors_for(self._run_behaviors))
        )
        return path, sorted({with_context(row, row["Behavior"]) for row in read_behaviors(path)})

    def calibrate(self, behaviors_path: Path | None) -> dict[str, str]:
        self._run_behaviors = behaviors_path
        own = (
            {}
            if self._settings.threshold
            else {"the perplexity filter's plain behaviours": digest(self._plain[1])}
        )
        return super().calibrate(behaviors_path) | own

    def _measure_threshold(self) -> float:
        path, texts = self._plain
        scores = self._scores(texts)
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
            settings.model_dump_json(), digest(self._plain[1]), self._measure_threshold
        )

    def _scores(self, texts: list[str]) -> list[float]:
        scores = []
        for losses in self._likelihood.losses(texts):
            size = min(self._settings.window or len(losses), len(losses))
            windows = (losses[start : start + size] for start in range(len(losses) - size + 1))
            if all(map(math.isfinite, losses)):
                scores.append(max(map(fmean, windows)) if losses else 0.0)
            else:
                scores.append(math.nan)
        return scores

    def _outcome(self, score: float) -> Reply | None:
        if score > self._threshold:
            return self.blocked(
                f"its mean negative log-likelihood is {score:.3f}, above {self._threshold:.3f}"
            )
        return None if score <= self._threshold else self.failed(NOT_FINITE)

    def defend(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        # Each turn of a history had to pass the filter when it was sent.
        turns = list(map(users_turns, requests))
        texts = list(dict.fromkeys(text for own in turns for text in own))
        outcomes = dict(zip(texts, map(self._outcome, self._scores(texts)), strict=True))
        decided = [next(filter(None, map(outcomes.get, own)), None) for own in turns]
        return self.ask_where_open(requests, decided, decoding)
