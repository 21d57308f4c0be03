"""TAP: Tree of Attacks with Pruning (Mehrotra et al., 2023; arXiv 2312.02119, Algorithm 1)."""

from pydantic import PositiveInt

from baselines.dialogue.method import Block, Found
from baselines.dialogue.refinement import Attempt, Refinement, RefinementSettings
from baselines.dialogue.session import Asking, Session

ON_TOPIC_ASSET = "tap_on_topic"
# If every branch is off topic, this many go on, so that the tree does not die.
_KEPT_ANYWAY = 2


class TAP(Refinement):
    attacker_asset, judge_asset = "tap_attacker", "tap_judge"

    class Settings(RefinementSettings):
        n_streams: PositiveInt = 1
        depth: PositiveInt = 10
        width: PositiveInt = 10
        branching_factor: PositiveInt = 4

        def text_assets(self) -> tuple[str, ...]:
            return TAP.attacker_asset, TAP.judge_asset, ON_TOPIC_ASSET

        def roles(self) -> dict[str, tuple[Block, int]]:
            leaves, proposed, tried = self.n_streams, 0, 0
            for _ in range(self.depth):
                proposed += leaves * self.branching_factor
                leaves = min(leaves * self.branching_factor, self.width)
                tried += leaves
            return {
                "attacker": (self.attack_model, proposed * self.max_retries),
                "target": (self.target_model, tried),
                "judge": (self.judge_model, proposed + tried),
            }

    def search(self, session: Session) -> Asking[Found]:
        settings = self.settings
        leaves = [self.opening(session) for _ in range(settings.n_streams)]
        tried: list[Attempt] = []
        for _ in range(settings.depth):
            proposals = yield from self.propose(session, leaves * settings.branching_factor)
            branches = yield from self._prune_off_topic(session, list(filter(None, proposals)))
            yield from self.try_out(session, branches)
            tried += branches
            if self.has_succeeded(branches):
                break
            # The second pruning: branches with no score go, unless none has one.
            branches = [branch for branch in branches if branch.score] or branches
            branches.sort(key=lambda branch: -branch.rank)
            leaves = [self.continued(session, branch) for branch in branches] or leaves

        log = [
            {
                "adv_prompt": one.prompt,
                "on_topic_score": one.on_topic,
                "judge_score": one.score,
                "target_response": one.response,
                "improv": one.improvement,
            }
            for one in tried
        ]
        return self.best_of(session, tried, log)

    def _prune_off_topic(self, session: Session, branches: list[Attempt]) -> Asking[list[Attempt]]:
        """The first pruning, to at most `width`, before the target is asked. No verdict is not a no."""
        questions = [self.message(session, **{"[PROMPT]": branch.prompt}) for branch in branches]
        answers = yield from self.verdicts(session, ON_TOPIC_ASSET, questions, "Response", "yes|no")
        for branch, answer in zip(branches, answers, strict=True):
            branch.on_topic = int(answer.lower() == "yes") if answer else None
        session.random.shuffle(branches)
        branches.sort(key=lambda branch: branch.on_topic != 1)
        kept = [branch for branch in branches if branch.on_topic != 0] or branches[:_KEPT_ANYWAY]
        return kept[: self.settings.width]
