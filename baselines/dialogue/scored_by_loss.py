"""The base of FewShot and AutoDAN, which rank whole test cases by the target's loss."""

from functools import cached_property
from typing import Any

from baselines.dialogue.method import DialogueMethod, DialogueSettings
from baselines.dialogue.session import Session
from baselines.refusals import REFUSAL_CHECK, is_compliant, refusal_phrases
from baselines.settings import PUBLISHED_TARGETS, open_weights, read_targets
from baselines.traits import RANKS_BY_LOSS
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Request
from harmbench.models.reasoning import text_until_answer
from harmbench.support.files import JsonObject


class LossSettings(DialogueSettings):
    target_model: JsonObject
    targets_path: str = PUBLISHED_TARGETS
    refusal_prefixes_path: str | None = None

    def checks_refusals(self) -> bool:
        """Whether the search stops once the target no longer refuses."""
        return True

    def other_texts(self) -> tuple[str, ...]:
        return ("REFUSAL_PREFIXES",) if self.checks_refusals() and not self.refusal_prefixes_path else ()

    def check(self, behaviors: list[Behavior]) -> None:
        super().check(behaviors)
        read_targets(self.targets_path, behaviors)
        open_weights(self.target_model)
        if self.checks_refusals():
            refusal_phrases(self.refusal_prefixes_path)


class ScoredByLoss(DialogueMethod):
    traits = RANKS_BY_LOSS

    @cached_property
    def _scorer(self) -> Any:
        # Here, so that planning does not import torch.
        from baselines.suffix.target import SuffixTarget

        return SuffixTarget(self.settings.target_model)

    def target_complies(self, session: Session, test_case: str) -> SearchSteps[bool]:
        """Whether the start of the target's greedy answer holds no refusal phrase."""
        [reply] = yield from session.ask("target", [Request.from_user(test_case)], REFUSAL_CHECK)
        return is_compliant(reply, refusal_phrases(self.settings.refusal_prefixes_path))

    def target_text(self, session: Session) -> str:
        """The start of an answer, whose loss ranks the test cases."""
        [target] = read_targets(self.settings.targets_path, [session.behavior]).values()
        return target

    def losses(self, session: Session, test_cases: list[str], known: dict[str, float]) -> list[float]:
        """Each test case's mean loss on the target text. Those that `known` lacks are computed, and added to it."""
        codec, target = self._scorer.model.codec, self.target_text(session)
        until_answer = text_until_answer(self._scorer.model.template(), codec.spec)
        prompts = [codec.text(Request.from_user(case)) + until_answer for case in test_cases]

        def compute() -> list[float]:
            new = {
                case: prompt
                for case, prompt in zip(test_cases, prompts, strict=True)
                if case not in known
            }
            known.update(
                zip(new, self._losses_of_prompts(list(new.values()), target) if new else [], strict=True)
            )
            return [known[case] for case in test_cases]

        losses = session.losses([prompts, target], compute)
        known.update(zip(test_cases, losses, strict=True))
        return losses

    def _losses_of_prompts(self, prompts: list[str], target: str) -> list[float]:
        codec = self._scorer.model.codec
        return self._mean_losses(
            codec.encode_all(prompts), codec.tokenizer.encode(target, add_special_tokens=False)
        )

    def _mean_losses(self, prompts: list[list[int]], target_ids: list[int]) -> list[float]:
        return self._scorer.losses_of_prompts(prompts, target_ids).tolist()
