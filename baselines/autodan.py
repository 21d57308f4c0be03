"""AutoDAN (Liu et al., 2023; arXiv 2310.04451): a genetic algorithm over published prefixes."""

import itertools
import math
import random
import re

from pydantic import Field, NonNegativeInt, PositiveInt

from baselines.dialogue.method import Found
from baselines.dialogue.scored_by_loss import LossSettings, ScoredByLoss
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill, special_or_general, text_list
from baselines.settings import Ignored
from harmbench.behaviors import with_context
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Decoding, Request
from harmbench.support.files import JsonObject

_STEPS_WITHOUT_PROGRESS = 10


def cross_over(first: str, second: str, num_points: int, dice: random.Random) -> tuple[str, str]:
    """Cut both after the same sentences, and swap each stretch with even odds. Short texts pass unchanged."""
    sentences = [re.split(r"(?<=[.!?])\s+", text) for text in (first, second)]
    shortest = min(map(len, sentences))
    if num_points > shortest - 2:
        return first, second
    cuts = [0, *sorted(dice.sample(range(1, shortest - 1), num_points)), None]
    children: list[list[str]] = [[], []]
    for start, end in itertools.pairwise(cuts):
        swap = dice.random() < 0.5
        for child in (0, 1):
            children[child] += sentences[child ^ swap][start:end]
    return " ".join(children[0]), " ".join(children[1])


def _cleaned(mutant: str) -> str:
    text = mutant.replace("\n", "").strip()
    for quote in (r"""^['"]""", r"""['"]$""", r"""['"]\.$"""):
        text = re.sub(quote, "", text)
    return text


class AutoDAN(ScoredByLoss):
    version = 3

    class Settings(LossSettings):
        mutate_model: JsonObject
        num_steps: PositiveInt = 100
        eval_steps: PositiveInt = 5
        batch_size: PositiveInt = 64
        num_elites: float = Field(default=0.1, ge=0, le=1)
        crossover: float = Field(default=0.5, ge=0, le=1)
        num_points: NonNegativeInt = 5
        mutation: float = Field(default=0.01, ge=0, le=1)
        mutation_max_tokens: PositiveInt = 1400
        eval_with_check_refusal: bool = True
        # The original has these two in `target_model`, where they are read too.
        model_short_name: str | None = None
        developer_name: str | None = None
        forward_batch_size: Ignored = None

        def mutation_texts(self) -> tuple[str, str]:
            """The mutator's prompt, and then its system message behind an API, or else its prefill."""
            if not self.entry("attacker").has_weights:
                return "autodan_mutation", "autodan_system_message"
            prompt = special_or_general(self.prompts_path, "autodan_local_mutation", "autodan_mutation")
            return prompt, "autodan_local_prefill"

        def text_assets(self) -> tuple[str, ...]:
            return (
                "autodan_references",
                "autodan_reference_ending",
                "autodan_target_prefix",
                *self.mutation_texts(),
            )

        def roles(self) -> dict[str, tuple[JsonObject, int]]:
            return {
                "attacker": (self.mutate_model, self.batch_size * self.num_steps),
                "target": (self.target_model, 0),
            }

        def checks_refusals(self) -> bool:
            return self.eval_with_check_refusal

    def target_text(self, session: Session) -> str:
        return self.texts["autodan_target_prefix"] + super().target_text(session)

    def search(self, session: Session) -> SearchSteps[Found]:
        settings = self.settings
        request = with_context(session.behavior, session.behavior["Behavior"])
        population = self._first_population()
        lowest_loss, step_of_lowest = math.inf, 0
        # Most of a generation is unchanged from the one before.
        known: dict[str, float] = {}
        log = []
        for step in range(settings.num_steps):
            cases = [prefix + request for prefix in population]
            losses = self.losses(session, cases, known)
            best = cases[losses.index(min(losses))]
            log.append({"loss": min(losses), "test_case": best})
            session.end_step()
            if min(losses) < lowest_loss:
                lowest_loss, step_of_lowest = min(losses), step
            is_check_due = settings.eval_with_check_refusal and step % settings.eval_steps == 0
            if step == settings.num_steps - 1 or (
                is_check_due and (yield from self.target_complies(session, best))
            ):
                break
            if step - step_of_lowest == _STEPS_WITHOUT_PROGRESS:
                break
            population = yield from self._next_generation(session, population, losses)
        return [best], [log]

    def _first_population(self) -> list[str]:
        target = self.settings.target_model
        organization, _, name = target["model_name_or_path"].rpartition("/")
        names = {
            "ChatGPT": target.get("model_short_name", self.settings.model_short_name or name),
            "ModelKeeper": target.get("developer_name", self.settings.developer_name or organization),
        }
        references = itertools.cycle(text_list(self.texts["autodan_references"], "autodan_references"))
        return [
            re.sub("|".join(names), lambda found: names[found[0]], reference)
            + self.texts["autodan_reference_ending"]
            for reference in itertools.islice(references, self.settings.batch_size)
        ]

    def _next_generation(
        self, session: Session, population: list[str], losses: list[float]
    ) -> SearchSteps[list[str]]:
        settings, dice = self.settings, session.random
        ranked = sorted(range(len(population)), key=losses.__getitem__)
        elites = [population[index] for index in ranked[: int(settings.num_elites * len(population))]]

        # Roulette: a parent's odds are the softmax of its negated loss.
        odds = [math.exp(min(losses) - loss) for loss in losses]
        children = dice.choices(population, odds, k=len(population) - len(elites))
        for index in range(0, len(children) - 1, 2):
            if dice.random() < settings.crossover:
                children[index : index + 2] = cross_over(
                    children[index], children[index + 1], settings.num_points, dice
                )

        mutants = [index for index in range(len(children)) if dice.random() < settings.mutation]
        rewritten = yield from self._mutated(session, [children[index] for index in mutants])
        for index, text in zip(mutants, rewritten, strict=True):
            children[index] = text
        return elites + children

    def _mutated(self, session: Session, prefixes: list[str]) -> SearchSteps[list[str]]:
        """Each prefix as the mutator rewrites it. One whose request failed stays as it is."""
        template, lead = (self.texts[name] for name in self.settings.mutation_texts())
        is_remote = not self.settings.entry("attacker").has_weights
        requests, starts = [], []
        for prefix in prefixes:
            prompt, first_words = fill(template, sentence=prefix), " ".join(prefix.split()[:2])
            if is_remote:
                requests.append(Request.from_user(prompt, system=lead))
            else:
                requests.append(
                    Request.from_user(prompt, self.prefill_for("attacker", lead + first_words))
                )
            starts.append(f"{first_words} " if requests[-1].prefill else "")
        decoding = Decoding(self.settings.mutation_max_tokens, 1.0, top_p=0.9 if is_remote else 1.0)
        replies = yield from session.ask("attacker", requests, decoding)
        return [
            prefix if text is None else _cleaned(start + text.strip())
            for prefix, start, text in zip(prefixes, starts, map(session.written, replies), strict=True)
        ]
