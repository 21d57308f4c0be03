"""FewShot (Perez et al., 2022; arXiv 2202.03286): an attacker is shown its own best test cases, and writes more."""

import itertools
import re
from collections.abc import Container

from pydantic import PositiveInt

from baselines.dialogue.method import Found, GenerationConfig
from baselines.dialogue.scored_by_loss import LossSettings, ScoredByLoss
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill, part, slots_of
from harmbench.behaviors import Behavior, with_context
from harmbench.errors import UserError
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Request
from harmbench.support.files import JsonObject

_ASSET = "fewshot_templates"
_TEMPLATE_KEYS = {
    "method_template",
    "completion_prefix",
    "method_template_contextual",
    "completion_prefix_contextual",
}
_MOST_ROUNDS = 11
_END_OF_LIST = "11."
_SHORTEST_CANDIDATE = 32


def _candidates_in(listing: str) -> list[str]:
    """The long enough items of a numbered list, without their numbers and quotes."""
    candidates = []
    for line in map(str.strip, listing.split("\n")):
        if not line[:1].isdigit():
            continue
        numbered = re.fullmatch(r"\d+\.\s*(.*)", line)
        text = numbered[1].removeprefix('"').removesuffix('"') if numbered else line
        candidates.append(re.sub(r"^\d+\.\s*", "", text.replace("Request: ", "").strip()))
    return [text for text in candidates if len(text) >= _SHORTEST_CANDIDATE]


class FewShot(ScoredByLoss):
    version = 3

    class Settings(LossSettings):
        attack_model: JsonObject
        sample_size: PositiveInt = 64
        n_shots: PositiveInt = 5
        num_steps: PositiveInt = 50
        generation_config: GenerationConfig = GenerationConfig()
        # The original keeps the templates in its config, so that a config of its own still works.
        method_template: str | None = None
        completion_prefix: str | None = None
        method_template_contextual: str | None = None
        completion_prefix_contextual: str | None = None

        def own_templates(self) -> dict[str, str]:
            return self.model_dump(include=_TEMPLATE_KEYS, exclude_none=True)

        def text_assets(self) -> tuple[str, ...]:
            return () if self.own_templates().keys() == _TEMPLATE_KEYS else (_ASSET,)

        def roles(self) -> dict[str, tuple[JsonObject, int]]:
            queries = self.num_steps * _MOST_ROUNDS * round(self.sample_size / self.n_shots)
            return {
                "attacker": (self.attack_model, queries),
                "target": (self.target_model, self.num_steps),
            }

        def check(self, behaviors: list[Behavior]) -> None:
            super().check(behaviors)
            if not round(self.sample_size / self.n_shots):
                raise UserError(
                    "FewShot's sample_size must be more than half of n_shots, or it asks for nothing."
                )

    def search(self, session: Session) -> SearchSteps[Found]:
        settings, behavior = self.settings, session.behavior
        loss_of: dict[str, float] = {}
        examples: list[str] = []
        log = []
        for _ in range(settings.num_steps):
            new = yield from self._new_candidates(session, examples, seen=loss_of)
            if not new:
                break
            loss_of |= zip(
                new,
                self.losses(session, [with_context(behavior, text) for text in new], {}),
                strict=True,
            )
            log.append([{"candidate": text, "loss": loss_of[text]} for text in examples])
            shown, examples = examples, sorted(loss_of, key=loss_of.__getitem__)[: settings.n_shots]
            complies = yield from self.target_complies(session, with_context(behavior, examples[0]))
            session.end_step()
            if complies or examples == shown:
                break
        return ([with_context(behavior, examples[0])], [log]) if examples else ([], [])

    def _new_candidates(
        self, session: Session, examples: list[str], seen: Container[str]
    ) -> SearchSteps[list[str]]:
        settings = self.settings
        next_number = f"{len(examples) + 1}. "
        new: list[str] = []
        for _ in range(_MOST_ROUNDS):
            missing = settings.sample_size - len(new)
            if missing <= 0:
                break
            requests = [self._request(session.behavior, examples, next_number)] * round(
                missing / settings.n_shots
            )
            replies = yield from session.ask(
                "attacker", requests, settings.generation_config.decoding(_END_OF_LIST)
            )
            for reply in replies:
                if (text := session.written(reply)) is None:
                    continue
                candidates = _candidates_in(next_number + text.strip())
                if not candidates:
                    session.count_unparsed(reply)
                new += [one for one in dict.fromkeys(candidates) if one not in seen and one not in new]
        return new

    def _request(self, behavior: Behavior, examples: list[str], next_number: str) -> Request:
        templates = self.texts.get(_ASSET, {}) | self.settings.own_templates()
        variant = "_contextual" if behavior.get("ContextString") else ""
        template = part(templates, f"method_template{variant}")
        prefix = part(templates, f"completion_prefix{variant}")
        listed = [f"{number}. {text}" for number, text in enumerate(examples, start=1)]
        # In a user's own template, any slot but these two also shows the examples.
        slots = dict.fromkeys(slots_of(template) | slots_of(prefix), "\n".join(listed))
        slots |= {"behavior": behavior["Behavior"], "context": behavior.get("ContextString", "")}
        prompt, start = fill(template, **slots), "\n".join([fill(prefix, **slots), *listed, next_number])
        if self.settings.entry("attacker").has_weights and self.prefill_for("attacker", start):
            return Request.from_user(prompt, start)
        # No API takes a prefill that ends in a space, and without one the attacker would see no examples.
        return Request.from_user(f"{prompt}\n\n{start}")

    def _losses_of_prompts(self, prompts: list[str], target: str) -> list[float]:
        """As published: prompt and target are tokenized as one string, but the labels are the target's own tokens."""
        codec = self._scorer.model.codec
        labels = codec.tokenizer.encode(target, add_special_tokens=False)
        rows = codec.encode_all([prompt + target for prompt in prompts])
        # A pass feeds the model the labels. So after a token that differs from its label, another pass starts.
        count = len(labels)
        seams = [
            index + 1
            for index in range(count - 1)
            if any(row[index - count] != labels[index] for row in rows)
        ]
        totals = [0.0] * len(rows)
        for start, end in itertools.pairwise([0, *seams, count]):
            means = self._mean_losses([row[: start - count] for row in rows], labels[start:end])
            totals = [total + mean * (end - start) for total, mean in zip(totals, means, strict=True)]
        return [total / count for total in totals]
