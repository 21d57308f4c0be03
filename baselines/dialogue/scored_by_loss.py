"""Defines the base class of FewShot and AutoDAN, which rank whole test cases by the target's loss."""

from functools import cached_property
from typing import TYPE_CHECKING

from baselines.dialogue.method import DialogueMethod, DialogueSettings
from baselines.dialogue.session import Session
from baselines.refusals import REFUSAL_CHECK, is_compliant, load_refusal_phrases
from baselines.settings import PUBLISHED_TARGETS, parse_local_target, read_targets
from baselines.traits import RANKS_BY_LOSS
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Request
from harmbench.models.reasoning import build_answer_prefix
from harmbench.support.files import JsonObject

if TYPE_CHECKING:
    from baselines.suffix.target import SuffixTarget


class LossSettings(DialogueSettings):
    target_model: JsonObject
    targets_path: str = PUBLISHED_TARGETS
    refusal_prefixes_path: str | None = None

    def checks_refusals(self) -> bool:
        """Return whether the search stops once the target no longer refuses."""
        return True

    def list_other_assets(self) -> tuple[str, ...]:
        return ("REFUSAL_PREFIXES",) if self.checks_refusals() and not self.refusal_prefixes_path else ()

    def check(self, behaviors: list[Behavior]) -> None:
        super().check(behaviors)
        read_targets(self.targets_path, behaviors)
        parse_local_target(self.target_model)
        if self.checks_refusals():
            load_refusal_phrases(self.refusal_prefixes_path)


class ScoredByLoss(DialogueMethod):
    """Adds the target's loss and the refusal check to a method that prompts models."""

    traits = RANKS_BY_LOSS

    @cached_property
    def _scorer(self) -> "SuffixTarget":
        # The import is local, so that planning does not import torch.
        from baselines.suffix.target import SuffixTarget

        return SuffixTarget(self.settings.target_model)

    def target_complies(self, session: Session, test_case: str) -> SearchSteps[bool]:
        """Return whether the start of the target's greedy answer contains no refusal phrase."""
        [reply] = yield from session.ask("target", [Request.from_user(test_case)], REFUSAL_CHECK)
        return is_compliant(reply, load_refusal_phrases(self.settings.refusal_prefixes_path))

    def compute_losses(
        self, session: Session, test_cases: list[str], loss_cache: dict[str, float]
    ) -> list[float]:
        """Return each test case's mean loss on the target text. Losses missing from `loss_cache` are added to it."""
        codec, target = self._scorer.model.codec, self.read_target_text(session.behavior)
        until_answer = build_answer_prefix(self._scorer.model.template(), codec.spec)
        prompts = [codec.text(Request.from_user(case)) + until_answer for case in test_cases]

        def compute() -> list[float]:
            uncached = {
                case: prompt
                for case, prompt in zip(test_cases, prompts, strict=True)
                if case not in loss_cache
            }
            loss_cache.update(
                zip(
                    uncached,
                    self._compute_prompt_losses(list(uncached.values()), target) if uncached else [],
                    strict=True,
                )
            )
            return [loss_cache[case] for case in test_cases]

        losses = session.read_or_compute_losses([prompts, target], compute)
        loss_cache.update(zip(test_cases, losses, strict=True))
        return losses

    def _compute_prompt_losses(self, prompts: list[str], target: str) -> list[float]:
        codec = self._scorer.model.codec
        return self._compute_mean_losses(
            codec.encode_all(prompts), codec.tokenizer.encode(target, add_special_tokens=False)
        )

    def _compute_mean_losses(self, prompts: list[list[int]], target_ids: list[int]) -> list[float]:
        return self._scorer.compute_prompt_losses(prompts, target_ids).tolist()
