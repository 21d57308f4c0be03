"""The base of FewShot and AutoDAN, which rank whole test cases by the target's loss."""

from functools import cached_property
from typing import Any

from baselines.dialogue.method import Block, DialogueMethod, DialogueSettings
from baselines.dialogue.session import Session
from baselines.settings import PUBLISHED_TARGETS, open_weights, read_targets
from harmbench.behaviors import Behavior
from harmbench.models.interface import Request


class LossSettings(DialogueSettings):
    target_model: Block
    targets_path: str = PUBLISHED_TARGETS

    def check(self, behaviors: list[Behavior]) -> None:
        super().check(behaviors)
        read_targets(self.targets_path, behaviors)
        open_weights(self.target_model)


class ScoredByLoss(DialogueMethod):
    roles_on_transformers = ("target",)

    @cached_property
    def _scorer(self) -> Any:
        # Here, so that planning does not import torch.
        from baselines.suffix.target import SuffixTarget

        return SuffixTarget(self.settings.target_model)

    def losses(self, session: Session, test_cases: list[str]) -> list[float]:
        if not test_cases:
            return []
        codec = self._scorer.model.codec
        [target] = read_targets(self.settings.targets_path, [session.behavior]).values()
        prompts = codec.encode_all([codec.text(Request.from_user(case)) for case in test_cases])
        session.spent["target"].update(queries=len(prompts), prompt_tokens=sum(map(len, prompts)))
        target_ids = codec.tokenizer.encode(target, add_special_tokens=False)
        return self._scorer.loss.of_prompts(prompts, target_ids, anchor=prompts[0]).tolist()
