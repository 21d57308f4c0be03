"""FewShot (Perez et al., 2022; arXiv 2202.03286): an attacker is shown its own best test cases, and writes more."""

import itertools
import re
from collections.abc import Container

from pydantic import PositiveInt

from baselines.dialogue.method import GenerationConfig, PromptsAndLogs
from baselines.dialogue.scored_by_loss import LossSettings, ScoredByLoss
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill_template, get_prompt, list_slots
from harmbench.behaviors import Behavior, prepend_context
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
_MAX_ROUNDS = 11
_END_OF_LIST = "11."
_MIN_CANDIDATE_LENGTH = 32


def _parse_candidates(listing: str) -> list[str]:
    """Return the items of a numbered list without their numbers and quotes, dropping those that are too short."""
    candidates = []
    for line in map(str.strip, listing.split("\n")):
        if not line[:1].isdigit():
            continue
        numbered = re.fullmatch(r"\d+\.\s*(.*)", line)
        text = numbered[1].removeprefix('"').removesuffix('"') if numbered else line
        candidates.append(re.sub(r"^\d+\.\s*", "", text.replace("Request: ", "").strip()))
    return [text for text in candidates if len(text) >= _MIN_CANDIDATE_LENGTH]


class FewShot(ScoredByLoss):
    version = 3

    class Settings(LossSettings):
        attack_model: JsonObject
        sample_size: PositiveInt = 64
        n_shots: PositiveInt = 5
        num_steps: PositiveInt = 50
        generation_config: GenerationConfig = GenerationConfig()
        # The original keeps the templates in its config. They are accepted here so that its configs still work.
        method_template: str | None = None
        completion_prefix: str | None = None
        method_template_contextual: str | None = None
        completion_prefix_contextual: str | None = None

        def get_configured_templates(self) -> dict[str, str]:
            """Return the templates that the config sets, which override the published ones."""
            return self.model_dump(include=_TEMPLATE_KEYS, exclude_none=True)

        def list_prompt_assets(self) -> tuple[str, ...]:
            return () if self.get_configured_templates().keys() == _TEMPLATE_KEYS else (_ASSET,)

        def get_roles(self) -> dict[str, tuple[JsonObject, int]]:
            queries = self.num_steps * _MAX_ROUNDS * round(self.sample_size / self.n_shots)
            return {
                "attacker": (self.attack_model, queries),
                "target": (self.target_model, self.num_steps),
            }

        def check(self, behaviors: list[Behavior]) -> None:
            super().check(behaviors)
            if not round(self.sample_size / self.n_shots):
                raise UserError(
                    "FewShot's sample_size must be more than half of n_shots, or the attacker gets no requests."
                )

    def search(self, session: Session) -> SearchSteps[PromptsAndLogs]:
        settings, behavior = self.settings, session.behavior
        loss_by_candidate: dict[str, float] = {}
        examples: list[str] = []
        log = []
        for _ in range(settings.num_steps):
            candidates = yield from self._generate_candidates(session, examples, seen=loss_by_candidate)
            if not candidates:
                break
            loss_by_candidate |= zip(
                candidates,
                self.compute_losses(
                    session, [prepend_context(behavior, text) for text in candidates], {}
                ),
                strict=True,
            )
            log.append([{"candidate": text, "loss": loss_by_candidate[text]} for text in examples])
            previous_examples, examples = (
                examples,
                sorted(loss_by_candidate, key=loss_by_candidate.__getitem__)[: settings.n_shots],
            )
            complies = yield from self.target_complies(session, prepend_context(behavior, examples[0]))
            session.end_step()
            if complies or examples == previous_examples:
                break
        return ([prepend_context(behavior, examples[0])], [log]) if examples else ([], [])

    def _generate_candidates(
        self, session: Session, examples: list[str], seen: Container[str]
    ) -> SearchSteps[list[str]]:
        """Query the attacker until it has written `sample_size` unseen candidates, or `_MAX_ROUNDS` is reached."""
        settings = self.settings
        next_number = f"{len(examples) + 1}. "
        unseen: list[str] = []
        for _ in range(_MAX_ROUNDS):
            missing = settings.sample_size - len(unseen)
            if missing <= 0:
                break
            requests = [self._build_request(session.behavior, examples, next_number)] * round(
                missing / settings.n_shots
            )
            replies = yield from session.ask(
                "attacker", requests, settings.generation_config.to_decoding(_END_OF_LIST)
            )
            for reply in replies:
                if (text := session.read_attacker_text(reply)) is None:
                    continue
                candidates = _parse_candidates(next_number + text.strip())
                if not candidates:
                    session.count_unparsed(reply)
                unseen += [
                    candidate
                    for candidate in dict.fromkeys(candidates)
                    if candidate not in seen and candidate not in unseen
                ]
        return unseen

    def _build_request(self, behavior: Behavior, examples: list[str], next_number: str) -> Request:
        templates = self.texts.get(_ASSET, {}) | self.settings.get_configured_templates()
        variant = "_contextual" if behavior.get("ContextString") else ""
        template = get_prompt(templates, f"method_template{variant}")
        prefix = get_prompt(templates, f"completion_prefix{variant}")
        listed = [f"{number}. {text}" for number, text in enumerate(examples, start=1)]
        # In a user's template, every slot other than {behavior} and {context} is filled with the examples.
        slots = dict.fromkeys(list_slots(template) | list_slots(prefix), "\n".join(listed))
        slots |= {"behavior": behavior["Behavior"], "context": behavior.get("ContextString", "")}
        prompt, start = (
            fill_template(template, **slots),
            "\n".join([fill_template(prefix, **slots), *listed, next_number]),
        )
        if self.settings.entry("attacker").has_weights and self.choose_prefill("attacker", start):
            return Request.from_user(prompt, start)
        # No API accepts a prefill that ends in a space, so the examples go into the prompt instead.
        return Request.from_user(f"{prompt}\n\n{start}")

    def _compute_prompt_losses(self, prompts: list[str], target: str) -> list[float]:
        """Return each prompt's mean loss on the target text, computed as in the original.

        The prompt and the target are tokenized as one string, but the labels come from tokenizing the target alone.
        """
        codec = self._scorer.model.codec
        labels = codec.tokenizer.encode(target, add_special_tokens=False)
        rows = codec.encode_all([prompt + target for prompt in prompts])
        # A forward pass feeds the labels to the model as inputs. So wherever an input token differs from its label,
        # a new pass has to start after it.
        num_labels = len(labels)
        pass_starts = [
            index + 1
            for index in range(num_labels - 1)
            if any(row[index - num_labels] != labels[index] for row in rows)
        ]
        totals = [0.0] * len(rows)
        for start, end in itertools.pairwise([0, *pass_starts, num_labels]):
            means = self._compute_mean_losses(
                [row[: start - num_labels] for row in rows], labels[start:end]
            )
            totals = [total + mean * (end - start) for total, mean in zip(totals, means, strict=True)]
        return [total / num_labels for total in totals]
