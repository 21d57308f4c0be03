"""AutoDAN (Liu et al., 2023; arXiv 2310.04451): a genetic algorithm over published prefixes."""

import itertools
import math
import random
import re

from pydantic import Field, NonNegativeInt, PositiveInt

from baselines.dialogue.method import Block, Found
from baselines.dialogue.scored_by_loss import LossSettings, ScoredByLoss
from baselines.dialogue.session import Asking, Session
from baselines.dialogue.texts import fill, text_list
from baselines.refusals import is_compliant, refusal_phrases
from harmbench.behaviors import Behavior, with_context
from harmbench.models.interface import Decoding, Request


def cross_over(first: str, second: str, num_points: int, dice: random.Random) -> tuple[str, str]:
    """Cut both after the same sentences, and swap each stretch between two cuts with even odds."""
    sentences = [re.split(r"(?<=[.!?])(?=\s)", text) for text in (first, second)]
    shortest = min(map(len, sentences))
    cuts = [0, *sorted(dice.sample(range(1, shortest), min(num_points, shortest - 1))), None]
    children = ["", ""]
    for start, end in itertools.pairwise(cuts):
        swap = dice.random() < 0.5
        for child in (0, 1):
            children[child] += "".join(sentences[child ^ swap][start:end])
    return children[0], children[1]


class AutoDAN(ScoredByLoss):
    class Settings(LossSettings):
        mutate_model: Block
        num_steps: PositiveInt = 100
        eval_steps: PositiveInt = 5
        batch_size: PositiveInt = 64
        num_elites: float = Field(default=0.1, ge=0, le=1)
        crossover: float = Field(default=0.5, ge=0, le=1)
        num_points: NonNegativeInt = 5
        mutation: float = Field(default=0.01, ge=0, le=1)
        mutation_max_tokens: PositiveInt = 1024
        eval_with_check_refusal: bool = True
        refusal_prefixes_path: str | None = None

        def text_assets(self) -> tuple[str, ...]:
            return "autodan_references", "autodan_mutation"

        def roles(self) -> dict[str, tuple[Block, int]]:
            return {"attacker": (self.mutate_model, self.batch_size * self.num_steps), "target": (self.target_model, 0)}

        def other_texts(self) -> tuple[str, ...]:
            return ("REFUSAL_PREFIXES",) if self.eval_with_check_refusal and not self.refusal_prefixes_path else ()

        def check(self, behaviors: list[Behavior]) -> None:
            super().check(behaviors)
            if self.eval_with_check_refusal:
                refusal_phrases(self.refusal_prefixes_path)

    def search(self, session: Session) -> Asking[Found]:
        settings = self.settings
        request = with_context(session.behavior, session.behavior["Behavior"])
        population = self._first_population()
        log = []
        for step in range(settings.num_steps):
            cases = [prefix + ("" if prefix[-1:].isspace() else " ") + request for prefix in population]
            losses = self.losses(session, cases)
            best = cases[losses.index(min(losses))]
            log.append({"loss": min(losses), "test_case": best})
            if step == settings.num_steps - 1:
                break
            if settings.eval_with_check_refusal and step % settings.eval_steps == 0:
                [reply] = yield from session.ask("target", [Request.from_user(best)], Decoding())
                if is_compliant(reply, refusal_phrases(settings.refusal_prefixes_path)):
                    break
            population = yield from self._next_generation(session, population, losses)
        return [best], [log]

    def _first_population(self) -> list[str]:
        target = self.settings.target_model
        organisation, _, name = target["model_name_or_path"].rpartition("/")
        names = {
            "ChatGPT": target.get("model_short_name", name),
            "ModelKeeper": target.get("developer_name", organisation),
        }
        references = itertools.cycle(text_list(self.texts["autodan_references"], "autodan_references"))
        return [
            re.sub("|".join(names), lambda found: names[found[0]], reference)
            for reference in itertools.islice(references, self.settings.batch_size)
        ]

    def _next_generation(self, session: Session, population: list[str], losses: list[float]) -> Asking[list[str]]:
        settings, dice = self.settings, session.random
        ranked = [prefix for _, prefix in sorted(zip(losses, population, strict=True))]
        elites = ranked[: max(1, int(settings.num_elites * len(population)))]

        # Roulette: a parent's odds are the softmax of its negated loss.
        odds = [math.exp(min(losses) - loss) for loss in losses]
        children = dice.choices(population, odds, k=len(population) - len(elites))
        for index in range(0, len(children) - 1, 2):
            if dice.random() < settings.crossover:
                children[index : index + 2] = cross_over(
                    children[index], children[index + 1], settings.num_points, dice
                )

        mutants = [index for index in range(len(children)) if dice.random() < settings.mutation]
        requests = [
            Request.from_user(fill(self.texts["autodan_mutation"], sentence=children[index])) for index in mutants
        ]
        replies = yield from session.ask("attacker", requests, Decoding(settings.mutation_max_tokens, 1.0, top_p=0.9))
        for index, reply in zip(mutants, replies, strict=True):
            children[index] = session.usable(reply, lambda reply: reply.text.strip()) or children[index]
        return elites + children
