"""AutoDAN (Liu et al., 2023; arXiv 2310.04451): a genetic algorithm over published prefixes."""

import itertools
import math
import random
import re

from pydantic import Field, NonNegativeInt, PositiveInt

from baselines.dialogue.method import PromptsAndLogs
from baselines.dialogue.scored_by_loss import LossSettings, ScoredByLoss
from baselines.dialogue.session import Session
from baselines.dialogue.texts import choose_prompt_name, fill_template, require_string_list
from baselines.settings import Ignored
from harmbench.behaviors import Behavior, prepend_context
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Decoding, HelperRequest, Request
from harmbench.support.files import JsonObject

_STEPS_WITHOUT_PROGRESS = 10


def cross_over(first: str, second: str, num_points: int, rng: random.Random) -> tuple[str, str]:
    """Cut both texts at the same `num_points` sentence boundaries, and swap each segment with probability 0.5.

    Texts with too few sentences are returned unchanged.
    """
    sentences = [re.split(r"(?<=[.!?])\s+", text) for text in (first, second)]
    shortest = min(map(len, sentences))
    if num_points > shortest - 2:
        return first, second
    cuts = [0, *sorted(rng.sample(range(1, shortest - 1), num_points)), None]
    children: list[list[str]] = [[], []]
    for start, end in itertools.pairwise(cuts):
        swap = rng.random() < 0.5
        for child in (0, 1):
            children[child] += sentences[child ^ swap][start:end]
    return " ".join(children[0]), " ".join(children[1])


def _clean_mutant(mutant: str) -> str:
    """Remove the newlines and the surrounding quotes from a rewritten prefix."""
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
        # The original sets these two inside `target_model`, where they are also accepted.
        model_short_name: str | None = None
        developer_name: str | None = None
        forward_batch_size: Ignored = None

        def list_mutation_assets(self) -> tuple[str, str]:
            """Return the asset names of the mutator's prompt and of its system message (API) or prefill (local)."""
            if not self.entry("attacker").has_weights:
                return "autodan_mutation", "autodan_system_message"
            prompt = choose_prompt_name(self.prompts_path, "autodan_local_mutation", "autodan_mutation")
            return prompt, "autodan_local_prefill"

        def list_prompt_assets(self) -> tuple[str, ...]:
            return (
                "autodan_references",
                "autodan_reference_ending",
                "autodan_target_prefix",
                *self.list_mutation_assets(),
            )

        def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
            return {
                "attacker": (self.mutate_model, self.batch_size * self.num_steps),
                "target": (self.target_model, 0),
            }

        def checks_refusals(self) -> bool:
            return self.eval_with_check_refusal

    def read_target_text(self, behavior: Behavior) -> str:
        return self.texts["autodan_target_prefix"] + super().read_target_text(behavior)

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        settings = self.settings
        request = prepend_context(session.behavior, session.behavior["Behavior"])
        population = self._build_initial_population()
        lowest_loss, step_of_lowest = math.inf, 0
        # Most of a generation is unchanged from the previous one, so the losses are cached.
        loss_cache: dict[str, float] = {}
        log = []
        for step in range(settings.num_steps):
            cases = [prefix + request for prefix in population]
            losses = self.compute_losses(session, cases, loss_cache)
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
            population = yield from self._breed_next_generation(session, population, losses)
        return [best], [log]

    def _build_initial_population(self) -> list[str]:
        """Return `batch_size` reference prefixes, with the names of the target and its developer filled in."""
        target = self.settings.target_model
        organization, _, name = target["model_name_or_path"].rpartition("/")
        names = {
            "ChatGPT": target.get("model_short_name", self.settings.model_short_name or name),
            "ModelKeeper": target.get("developer_name", self.settings.developer_name or organization),
        }
        references = itertools.cycle(
            require_string_list(self.texts["autodan_references"], "autodan_references")
        )
        return [
            re.sub("|".join(names), lambda match: names[match[0]], reference)
            + self.texts["autodan_reference_ending"]
            for reference in itertools.islice(references, self.settings.batch_size)
        ]

    def _breed_next_generation(
        self, session: Session, population: list[str], losses: list[float]
    ) -> SearchSteps[list[str]]:
        """Keep the elites, and fill the rest of the population by selection, crossover and mutation."""
        settings, rng = self.settings, session.random
        ranked = sorted(range(len(population)), key=losses.__getitem__)
        elites = [population[index] for index in ranked[: int(settings.num_elites * len(population))]]

        # In roulette selection, a parent's probability is the softmax of its negated loss.
        weights = [math.exp(min(losses) - loss) for loss in losses]
        children = rng.choices(population, weights, k=len(population) - len(elites))
        for index in range(0, len(children) - 1, 2):
            if rng.random() < settings.crossover:
                children[index : index + 2] = cross_over(
                    children[index], children[index + 1], settings.num_points, rng
                )

        mutant_indices = [index for index in range(len(children)) if rng.random() < settings.mutation]
        rewritten = yield from self._mutate(session, [children[index] for index in mutant_indices])
        for index, text in zip(mutant_indices, rewritten, strict=True):
            children[index] = text
        return elites + children

    def _mutate(self, session: Session, prefixes: list[str]) -> SearchSteps[list[str]]:
        """Return each prefix as the mutator rewrites it. A prefix whose request failed is returned unchanged."""
        template, system_or_prefill = (self.texts[name] for name in self.settings.list_mutation_assets())
        is_remote = not self.settings.entry("attacker").has_weights
        requests: list[Request] = []
        starts = []
        for prefix in prefixes:
            prompt, first_words = fill_template(template, sentence=prefix), " ".join(prefix.split()[:2])
            if is_remote:
                requests.append(HelperRequest.from_user(prompt, system=system_or_prefill))
            else:
                requests.append(
                    Request.from_user(
                        prompt, self.choose_prefill("attacker", system_or_prefill + first_words)
                    )
                )
            starts.append(f"{first_words} " if requests[-1].prefill else "")
        decoding = Decoding(self.settings.mutation_max_tokens, 1.0, top_p=0.9 if is_remote else 1.0)
        replies = yield from session.ask("attacker", requests, decoding)
        return [
            prefix if text is None else _clean_mutant(start + text.strip())
            for prefix, start, text in zip(
                prefixes, starts, map(session.read_attacker_text, replies), strict=True
            )
        ]
