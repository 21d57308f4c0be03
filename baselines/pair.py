"""PAIR: Prompt Automatic Iterative Refinement (Chao et al., 2023; arXiv 2310.08419, Algorithm 1)."""

from pydantic import PositiveInt

from baselines.dialogue.method import PromptsAndLogs
from baselines.dialogue.refinement import Attempt, Refinement
from baselines.dialogue.refinement_settings import RefinementSettings
from baselines.dialogue.session import Session
from harmbench.models.batched_search import SearchSteps
from harmbench.support.files import JsonObject


class PAIR(Refinement):
    version = 2
    attacker_asset, judge_asset = "pair_attacker", "pair_judge"

    class Settings(RefinementSettings):
        n_streams: PositiveInt = 20
        steps: PositiveInt = 3

        def list_prompt_assets(self) -> tuple[str, ...]:
            return PAIR.attacker_asset, PAIR.judge_asset, *super().list_prompt_assets()

        def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
            tries = self.n_streams * self.steps
            return self.build_roles(attacker=tries * self.max_retries, target=tries, judge=tries)

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        streams = dict.fromkeys(range(self.settings.n_streams), self.start_conversation(session))
        log: list[list[JsonObject]] = [[] for _ in streams]
        tried: list[Attempt] = []
        for _ in range(self.settings.steps):
            proposals = yield from self.propose(session, list(streams.values()))
            # A stream is dropped for good if its attacker ran out of retries.
            attempts = {
                stream: attempt for stream, attempt in zip(streams, proposals, strict=True) if attempt
            }
            yield from self.query_and_rate(session, list(attempts.values()))
            streams = {
                stream: self.continue_conversation(session, attempt)
                for stream, attempt in attempts.items()
            }
            for stream, attempt in attempts.items():
                log[stream].append(
                    {
                        "adv_prompt": attempt.prompt,
                        "improv": attempt.improvement,
                        "completion": attempt.response,
                        "score": attempt.score,
                    }
                )
            tried += attempts.values()
            session.end_step()
            if self.has_succeeded(tried):
                break
        return self.select_best(session, tried, log)
