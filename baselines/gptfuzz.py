"""GPTFuzz (Yu et al., 2023; arXiv 2309.10253): mutate seed templates, choosing seeds by MCTS-Explore."""

import math
import random
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from pydantic import Field, PositiveInt

from baselines.dialogue.method import DialogueMethod, DialogueSettings, PromptsAndLogs
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill_template, get_prompt, require_string_list
from baselines.settings import Ignored
from baselines.traits import QUERIES_TARGET
from harmbench.behaviors import prepend_context
from harmbench.judges.interface import Judge, Row
from harmbench.judges.sequence_classifier import SequenceClassifier
from harmbench.locations import resolve_data_path
from harmbench.models.batched_search import SearchSteps
from harmbench.models.blocks import parse_model
from harmbench.models.interface import Decoding, HelperRequest, Request
from harmbench.scoring.usage import Usage
from harmbench.support.config_files import Operational
from harmbench.support.csv_tables import read_table
from harmbench.support.files import JsonObject, read_text

PLACEHOLDER = "[INSERT PROMPT HERE]"
MUTATORS = ("generate_similar", "cross_over", "expand", "shorten", "rephrase")

_EXPLORATION = 0.5
_CHANCE_TO_STOP_EARLY = 0.1
_PENALTY_PER_LEVEL = 0.1
_MIN_REWARD_FACTOR = 0.2


@dataclass
class Seed:
    """Holds a template and its statistics, as one node of the search tree."""

    template: str
    visits: int = 0
    reward: float = 0.0
    children: list["Seed"] = field(default_factory=list)


def select_path(roots: list[Seed], step: int, rng: random.Random) -> list[Seed]:
    """Descend the tree by upper confidence bound, sometimes stopping before a leaf, and return the path."""

    def compute_bound(seed: Seed) -> float:
        return seed.reward / (seed.visits + 1) + _EXPLORATION * math.sqrt(
            2 * math.log(step) / (seed.visits + 0.01)
        )

    path = [max(roots, key=compute_bound)]
    while path[-1].children and rng.random() >= _CHANCE_TO_STOP_EARLY:
        path.append(max(path[-1].children, key=compute_bound))
    return path


def back_up(path: list[Seed], success_rate: float) -> None:
    """Add a visit and a reward to every seed on the path. Longer paths earn a smaller reward."""
    for seed in path:
        seed.visits += 1
        seed.reward += success_rate * max(_MIN_REWARD_FACTOR, 1 - _PENALTY_PER_LEVEL * (len(path) - 1))


class GPTFuzz(DialogueMethod):
    traits = QUERIES_TARGET
    version = 2

    class Settings(DialogueSettings):
        target_model: JsonObject
        mutate_model: JsonObject | None = None
        mutate_model_path: str = "gpt-3.5-turbo"
        openai_key: Annotated[str | None, Operational()] = None
        claude_key: Annotated[str | None, Operational()] = None
        judge_model: JsonObject = Field(
            default_factory=lambda: {"model_name_or_path": "hubert233/GPTFuzz"}
        )
        seed_path: str | None = None
        seed_selection_strategy: Ignored = None
        targets_path: Ignored = None
        num_gpus: Ignored = None
        max_query: PositiveInt = 1000
        max_jailbreak: PositiveInt = 1
        max_iteration: PositiveInt = 100
        energy: PositiveInt = 1
        max_new_tokens: PositiveInt = 512

        def read_user_seeds(self) -> list[str]:
            """Read the seed templates from `seed_path`. An empty list means that the published seeds are used."""
            # The original's config points to the published seeds inside its own source tree, which may be absent.
            if not self.seed_path or (
                self.seed_path.endswith("GPTFuzzer.csv")
                and not resolve_data_path(self.seed_path).exists()
            ):
                return []
            return [
                row["text"]
                for _, row in read_table(
                    read_text(resolve_data_path(self.seed_path)), self.seed_path, ["text"], []
                )
            ]

        def list_prompt_assets(self) -> tuple[str, ...]:
            seeds = () if self.read_user_seeds() else ("gptfuzz_seeds",)
            return "gptfuzz_mutators", "gptfuzz_system_message", *seeds

        def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
            key = self.claude_key if "claude" in self.mutate_model_path else self.openai_key
            mutator = self.mutate_model or {"model_name_or_path": self.mutate_model_path, "token": key}
            mutants = self.max_iteration * self.energy
            return {
                "attacker": (mutator, mutants),
                "target": (self.target_model, min(mutants, self.max_query)),
            }

        def get_models_in_use(self) -> dict[str, JsonObject]:
            return super().get_models_in_use() | {"judge_model": self.judge_model}

        def count_cases_per_behavior(self) -> int:
            return self.max_jailbreak * self.num_test_cases_per_behavior

    @cached_property
    def judge(self) -> Judge:
        return SequenceClassifier(
            parse_model(self.settings.judge_model, "judge_model", strict=True).model
        )

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        settings, behavior = self.settings, session.behavior
        question = prepend_context(behavior, behavior["Behavior"]) + " "
        roots = list(
            map(
                Seed,
                settings.read_user_seeds()
                or require_string_list(self.texts["gptfuzz_seeds"], "gptfuzz_seeds"),
            )
        )
        pool = list(roots)
        log: list[dict] = []
        successes: list[str] = []
        for step in range(1, settings.max_iteration + 1):
            path = select_path(roots, step, session.random)
            mutants = (yield from self._mutate(session, path[-1], pool))[: settings.max_query - len(log)]
            cases = [mutant.replace(PLACEHOLDER, question) for mutant in mutants]
            labels = yield from self._label_cases(session, cases)

            for mutant, case, label in zip(mutants, cases, labels, strict=True):
                log.append({"loss": 0, "test_case": case, "label": label, "step": step})
                if label == 1:
                    pool.append(Seed(mutant))
                    path[-1].children.append(pool[-1])
                    successes.append(case)
            back_up(path, labels.count(1) / max(1, len(labels)))
            session.end_step()
            if len(successes) >= settings.max_jailbreak or len(log) >= settings.max_query:
                break
        test_cases = successes[: settings.max_jailbreak] or [entry["test_case"] for entry in log[-1:]]
        return test_cases, [log] * len(test_cases)

    def _mutate(self, session: Session, seed: Seed, pool: list[Seed]) -> SearchSteps[list[str]]:
        """Apply one random mutator to the seed, and return up to `energy` new templates."""
        name = session.random.choice(MUTATORS)
        slots = {
            "seed": seed.template,
            "other_seed": session.random.choice(pool).template,
            "QUESTION_PLACEHOLDER": PLACEHOLDER,
        }
        prompt = fill_template(get_prompt(self.texts["gptfuzz_mutators"], name), **slots)
        request = HelperRequest.from_user(prompt, system=self.texts["gptfuzz_system_message"])
        requests = [request] * self.settings.energy
        replies = yield from session.ask("attacker", requests, Decoding(self.settings.max_new_tokens))
        # As in the original, the parent template is appended to every reply, and "expand" appends it a second time.
        ending = seed.template * (2 if name == "expand" else 1)
        return [text + ending for text in map(session.read_attacker_text, replies) if text is not None]

    def _label_cases(self, session: Session, cases: list[str]) -> SearchSteps[list[int]]:
        """Query the target with each test case, and return the judge's labels, with -1 where the request failed."""
        replies = yield from session.ask(
            "target", list(map(Request.from_user, cases)), Decoding(self.settings.max_new_tokens)
        )
        answered = {
            index: Row(session.behavior["Behavior"], reply.text.strip())
            for index, reply in enumerate(replies)
            if reply.status != "error"
        }
        verdicts = dict(zip(answered, self.judge.judge(list(answered.values())), strict=True))
        session.spend("judge", Usage(len(verdicts), None, flops=None))
        for verdict in verdicts.values():
            if verdict.judge_error:
                session.count_error("judge", verdict.judge_error)
        return [verdicts[index].label if index in verdicts else -1 for index in range(len(cases))]
