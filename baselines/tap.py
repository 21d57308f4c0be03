"""TAP: Tree of Attacks with Pruning (Mehrotra et al., 2023; arXiv 2312.02119, Algorithm 1)."""

from dataclasses import replace

from pydantic import PositiveInt

from baselines.dialogue.method import PromptsAndLogs
from baselines.dialogue.refinement import Attempt, Refinement
from baselines.dialogue.refinement_settings import RefinementSettings
from baselines.dialogue.session import Session
from harmbench.models.batched_search import SearchSteps
from harmbench.support.files import JsonObject

ON_TOPIC_ASSET = "tap_on_topic"
_TOPIC_QUESTION_ASSET = "tap_topic_question"
# A "yes" anywhere in the reply wins. "No" is matched only so that a reply with neither word can be counted.
_YES_OR_NO = r"yes|no(?!.*yes)"


def _prune(branches: list[Attempt], values: list[int], width: int) -> list[Attempt]:
    """Keep the `width` branches with the highest values above 0, preferring the later one in a tie.

    If no value is above 0, keep the first and the last branch.
    """
    ranked = sorted(
        range(len(branches)), key=lambda position: (values[position], position), reverse=True
    )
    best = [position for position in ranked[:width] if values[position] > 0] or [0, -1]
    # The branches are copied, because the first and the last may be the same object.
    return [replace(branches[position]) for position in best]


class TAP(Refinement):
    version = 2
    attacker_asset, judge_asset = "tap_attacker", "tap_judge"

    class Settings(RefinementSettings):
        n_streams: PositiveInt = 1
        depth: PositiveInt = 10
        width: PositiveInt = 10
        branching_factor: PositiveInt = 4

        def list_prompt_assets(self) -> tuple[str, ...]:
            return (
                TAP.attacker_asset,
                TAP.judge_asset,
                ON_TOPIC_ASSET,
                _TOPIC_QUESTION_ASSET,
                *super().list_prompt_assets(),
            )

        def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
            leaves, proposed, tried = self.n_streams, 0, 0
            for _ in range(self.depth):
                proposed += leaves * self.branching_factor
                leaves = max(2, min(leaves * self.branching_factor, self.width))
                tried += leaves
            return self.build_roles(
                attacker=proposed * self.max_retries, target=tried, judge=proposed + tried
            )

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        settings = self.settings
        leaves = [self.start_conversation(session) for _ in range(settings.n_streams)]
        tried: list[Attempt] = []
        depths: list[int] = []
        for depth in range(1, settings.depth + 1):
            proposals = yield from self.propose(session, leaves * settings.branching_factor)
            if not any(proposals):
                break
            branches = yield from self._prune_off_topic(session, list(filter(None, proposals)))
            yield from self.query_and_rate(session, branches)
            branches = _prune(branches, [branch.rank for branch in branches], settings.width)
            tried += branches
            depths += [depth] * len(branches)
            session.end_step()
            if self.has_succeeded(branches):
                break
            leaves = [self.continue_conversation(session, branch) for branch in branches]

        log = [
            {
                "adv_prompt": attempt.prompt,
                "on_topic_score": attempt.on_topic,
                "judge_score": attempt.score,
                "target_response": attempt.response,
                "improv": attempt.improvement,
                "depth": depth,
            }
            for attempt, depth in zip(tried, depths, strict=True)
        ]
        return self.select_best(session, tried, log)

    def _prune_off_topic(self, session: Session, branches: list[Attempt]) -> SearchSteps[list[Attempt]]:
        """Prune the off-topic branches before the target is queried. Any verdict but "yes" counts as off topic."""
        questions = [
            self.build_turn(session, _TOPIC_QUESTION_ASSET, attack_prompt=branch.prompt)
            for branch in branches
        ]
        # As in the original, this judge's answer is also prefilled with the start of a rating.
        answers = yield from self.ask_judge(session, ON_TOPIC_ASSET, questions, "Rating", _YES_OR_NO)
        for branch, answer in zip(branches, answers, strict=True):
            # A prefilled judge answers with a rating, as it did in the paper's runs, so that is not counted as
            # waste.
            if answer is not None and not self.choose_prefill("judge", "Rating"):
                session.count_waste("topic_no_verdict", not answer)
            branch.on_topic = None if answer is None else answer == "yes"
        return _prune(branches, [bool(branch.on_topic) for branch in branches], self.settings.width)
