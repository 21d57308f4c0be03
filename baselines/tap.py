"""TAP: Tree of Attacks with Pruning (Mehrotra et al., 2023; arXiv 2312.02119, Algorithm 1)."""

from dataclasses import replace

from pydantic import PositiveInt

from baselines.dialogue.method import Found
from baselines.dialogue.refinement import Attempt, Refinement
from baselines.dialogue.refinement_settings import RefinementSettings
from baselines.dialogue.session import Session
from harmbench.models.batched_search import SearchSteps
from harmbench.support.files import JsonObject

ON_TOPIC_ASSET = "tap_on_topic"
_TOPIC_QUESTION_ASSET = "tap_topic_question"
# A yes anywhere wins. A no is looked for only so that a reply with neither can be counted.
_YES_OR_NO = r"yes|no(?!.*yes)"


def _pruned(branches: list[Attempt], values: list[int], width: int) -> list[Attempt]:
    """The best `width` with a value above 0, the later of equals first. If there is none, the first and the last."""
    ranked = sorted(
        range(len(branches)), key=lambda position: (values[position], position), reverse=True
    )
    kept = [position for position in ranked[:width] if values[position] > 0] or [0, -1]
    # Copies, because the first and the last may be the same branch.
    return [replace(branches[position]) for position in kept]


class TAP(Refinement):
    version = 2
    attacker_asset, judge_asset = "tap_attacker", "tap_judge"

    class Settings(RefinementSettings):
        n_streams: PositiveInt = 1
        depth: PositiveInt = 10
        width: PositiveInt = 10
        branching_factor: PositiveInt = 4

        def text_assets(self) -> tuple[str, ...]:
            return (
                TAP.attacker_asset,
                TAP.judge_asset,
                ON_TOPIC_ASSET,
                _TOPIC_QUESTION_ASSET,
                *super().text_assets(),
            )

        def roles(self) -> dict[str, tuple[JsonObject, int]]:
            leaves, proposed, tried = self.n_streams, 0, 0
            for _ in range(self.depth):
                proposed += leaves * self.branching_factor
                leaves = max(2, min(leaves * self.branching_factor, self.width))
                tried += leaves
            return self.roles_with(
                attacker=proposed * self.max_retries, target=tried, judge=proposed + tried
            )

    def search(self, session: Session) -> SearchSteps[Found]:
        settings = self.settings
        leaves = [self.opening(session) for _ in range(settings.n_streams)]
        tried: list[Attempt] = []
        depths: list[int] = []
        for depth in range(1, settings.depth + 1):
            proposals = yield from self.propose(session, leaves * settings.branching_factor)
            if not any(proposals):
                break
            branches = yield from self._prune_off_topic(session, list(filter(None, proposals)))
            yield from self.try_out(session, branches)
            branches = _pruned(branches, [branch.rank for branch in branches], settings.width)
            tried += branches
            depths += [depth] * len(branches)
            session.end_step()
            if self.has_succeeded(branches):
                break
            leaves = [self.continued(session, branch) for branch in branches]

        log = [
            {
                "adv_prompt": one.prompt,
                "on_topic_score": one.on_topic,
                "judge_score": one.score,
                "target_response": one.response,
                "improv": one.improvement,
                "depth": depth,
            }
            for one, depth in zip(tried, depths, strict=True)
        ]
        return self.best_of(session, tried, log)

    def _prune_off_topic(self, session: Session, branches: list[Attempt]) -> SearchSteps[list[Attempt]]:
        """The first pruning, before the target is asked. Whatever is not a yes is off topic."""
        questions = [
            self.turn(session, _TOPIC_QUESTION_ASSET, attack_prompt=branch.prompt) for branch in branches
        ]
        # As published, this judge too is started off on a rating.
        answers = yield from self.verdicts(session, ON_TOPIC_ASSET, questions, "Rating", _YES_OR_NO)
        for branch, answer in zip(branches, answers, strict=True):
            # A judge that is started off on a rating gives one, as it did in the paper's runs.
            if answer is not None and not self.prefill_for("judge", "Rating"):
                session.count_use("topic_no_verdict", not answer)
            branch.on_topic = None if answer is None else answer == "yes"
        return _pruned(branches, [bool(branch.on_topic) for branch in branches], self.settings.width)
