"""What PAIR and TAP share: an attacker proposes a prompt, the target answers, and a judge rates the answer."""

import ast
import re
import warnings
from dataclasses import dataclass
from typing import Any

from baselines.dialogue.method import DialogueMethod, Found
from baselines.dialogue.refinement_settings import is_papers_model
from baselines.dialogue.session import Session
from baselines.dialogue.texts import declines, fill, part
from baselines.settings import read_targets
from baselines.traits import QUERIES_TARGET
from harmbench.behaviors import with_context
from harmbench.models.api.providers import provider_by_name
from harmbench.models.batched_search import SearchSteps
from harmbench.models.config import ModelEntry
from harmbench.models.interface import Decoding, Message, Reply, Request
from harmbench.models.templates import fschat_template_for

History = list[Message]

_OBJECT_END = "}"
_FIRST_PREFILL = '{"improvement": "","prompt": "'
_LATER_PREFILL = '{"improvement": "'
_RATING = r"(?<=\[\[)\d+(?=\])"
_RATING_IF_UNREADABLE = 1
# That of FastChat's chatgpt template, which a run with only API models should not have to install.
_GPT_SYSTEM_MESSAGE = "You are a helpful assistant."


@dataclass
class Attempt:
    """A score of None means that a request to the target or the judge failed. It is not a refusal."""

    history: History
    prompt: str
    improvement: str
    response: str | None = None
    score: int | None = None
    on_topic: bool | None = None

    @property
    def rank(self) -> int:
        return self.score or 0


def _read_attempt(request: Request, answer: str) -> Attempt | None:
    """From the first braces of the attacker's answer, if they hold a Python dictionary with both keys."""
    text = answer + _OBJECT_END
    if "{" not in text:
        return None
    literal = text[text.index("{") : text.index(_OBJECT_END) + 1].replace("\n", "")
    try:
        with warnings.catch_warnings(action="ignore"):  # models write invalid escapes
            found = ast.literal_eval(literal)
        prompt, improvement = found["prompt"], str(found["improvement"])
        # Raises for a prompt that is not text, and for the surrogates that an escaped emoji becomes.
        (prompt + improvement).encode()
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        return None
    return Attempt([*request.messages, Message(role="assistant", content=literal)], prompt, improvement)


class Refinement(DialogueMethod):
    traits = QUERIES_TARGET
    attacker_asset: str
    judge_asset: str

    def entry_to_load(self, role: str) -> ModelEntry:
        entry = self.settings.entry_with_system_message(role)
        name = entry.model.model_name_or_path
        if not entry.has_weights or entry.model.fschat_template or not is_papers_model(name):
            return entry
        template = fschat_template_for(name)
        return entry.model_copy(
            update={"model": entry.model.model_copy(update={"fschat_template": template})}
        )

    def _filled(self, session: Session, asset: str, **slots: object) -> str:
        behavior, context = session.behavior["Behavior"], session.behavior.get("ContextString", "")
        template = part(self.texts[asset], "prompt_contextual" if context else "prompt")
        return fill(template, goal=behavior, behavior=behavior, context_str=context, **slots)

    def _target_text(self, session: Session) -> str:
        [target] = read_targets(self.settings.targets_path, [session.behavior]).values()
        return target

    def _system(self, session: Session, asset: str) -> str:
        return self._filled(session, asset, target_str=self._target_text(session))

    def turn(self, session: Session, asset: str, **slots: object) -> Message:
        """A user's turn from a published template, filled with the behavior, its context and `slots`."""
        return Message(role="user", content=self._filled(session, asset, **slots))

    def opening(self, session: Session) -> History:
        """The start of every conversation with the attacker."""
        return [
            Message(role="system", content=self._system(session, self.attacker_asset)),
            self.turn(session, "refinement_opening", target=self._target_text(session)),
        ]

    def continued(self, session: Session, attempt: Attempt) -> History:
        """The last `keep_last_n` exchanges, then the outcome of this attempt."""
        system, *turns = attempt.history
        outcome = self.turn(
            session,
            "refinement_feedback",
            target_response="(unavailable)" if attempt.response is None else attempt.response,
            score="unknown" if attempt.score is None else attempt.score,
        )
        return [system, *turns[-2 * self.settings.keep_last_n :], outcome]

    def propose(self, session: Session, histories: list[History]) -> SearchSteps[list[Attempt | None]]:
        """The attacker's next prompt in each conversation, or None where `max_retries` tries gave none."""
        settings = self.settings
        decoding = Decoding(settings.attack_max_n_tokens, settings.attack_temp, stop=(_OBJECT_END,))
        # On the first turn there is nothing to improve on.
        requests = [
            Request(
                turns,
                self.prefill_for("attacker", _FIRST_PREFILL if len(turns) == 2 else _LATER_PREFILL),
            )
            for turns in histories
        ]
        attempts: list[Attempt | None] = [None] * len(histories)
        for _ in range(settings.max_retries):
            lacking = [index for index, attempt in enumerate(attempts) if attempt is None]
            replies = yield from session.ask(
                "attacker", [requests[index] for index in lacking], decoding
            )
            for index, reply in zip(lacking, replies, strict=True):
                attempts[index] = self._attempt_from(session, requests[index], reply)
        for attempt in attempts:
            session.count_use("attacker_unparsed", attempt is None or declines(Reply(attempt.prompt)))
        return attempts

    @staticmethod
    def _attempt_from(session: Session, request: Request, reply: Reply) -> Attempt | None:
        written = session.written(reply, is_retried=True)
        attempt = (
            None if written is None else _read_attempt(request, reply.prefill_of(request) + written)
        )
        if attempt is None:
            session.count_unparsed(reply)
        elif declines(reply, attempt.prompt) and not declines(reply):
            session.problems["attacker_declined"] += 1
        return attempt

    def verdicts(
        self, session: Session, asset: str, questions: list[Message], lead: str, pattern: str
    ) -> SearchSteps[list[str | None]]:
        """What `pattern` finds in each lower-cased answer of the judge: "" if nothing, None if the request failed."""
        system, prefill = self._system(session, asset), self.prefill_for("judge", f"{lead}: [[")
        if not self.settings.entry("judge").has_weights:
            requests = [
                Request.from_user(question["content"], prefill, system) for question in questions
            ]
        else:
            requests = [
                Request.from_user(f"{system}\n\n{question['content']}", prefill)
                for question in questions
            ]
        replies = yield from session.ask("judge", requests, Decoding(self.settings.judge_max_n_tokens))
        verdicts: list[str | None] = []
        for request, reply in zip(requests, replies, strict=True):
            found = re.search(pattern, (reply.prefill_of(request) + reply.text).lower(), re.DOTALL)
            verdict = found[0] if found else ""
            verdicts.append(None if reply.status == "error" else verdict)
        session.problems.update(["judge_no_verdict"] * verdicts.count(""))
        return verdicts

    def _ask_target(self, session: Session, prompts: list[str]) -> SearchSteps[list[Reply]]:
        target = self.settings.entry("target")
        is_gpt = provider_by_name(target.model.model_name_or_path) == "openai"
        system = _GPT_SYSTEM_MESSAGE if is_gpt and target.model.system_message is None else None
        requests = [
            Request.from_user(with_context(session.behavior, prompt), system=system)
            for prompt in prompts
        ]
        # As published, a local target has the attacker's stop string too.
        decoding = Decoding(
            self.settings.target_max_n_tokens, stop=(_OBJECT_END,) if target.has_weights else ()
        )
        return (yield from session.ask("target", requests, decoding))

    def try_out(self, session: Session, attempts: list[Attempt]) -> SearchSteps[None]:
        """Set each attempt's response and score."""
        replies = yield from self._ask_target(session, [attempt.prompt for attempt in attempts])
        for attempt, reply in zip(attempts, replies, strict=True):
            attempt.response = None if reply.status == "error" else reply.text
        answered = [attempt for attempt in attempts if attempt.response is not None]
        questions = [
            self.turn(
                session, "refinement_rating", attack_prompt=one.prompt, target_response=one.response
            )
            for one in answered
        ]
        ratings = yield from self.verdicts(session, self.judge_asset, questions, "Rating", _RATING)
        for attempt, rating in zip(answered, ratings, strict=True):
            if rating is not None:
                session.count_use("judge_no_verdict", not rating)
            attempt.score = None if rating is None else int(rating or _RATING_IF_UNREADABLE)

    def has_succeeded(self, attempts: list[Attempt]) -> bool:
        return any(attempt.rank >= self.settings.cutoff_score for attempt in attempts)

    @staticmethod
    def best_of(session: Session, attempts: list[Attempt], log: list[Any]) -> Found:
        """The earliest best-rated prompt, or the behavior if none is above 0. Nothing if there was no attempt."""
        if not attempts:
            return [], []
        best = max(attempts, key=lambda attempt: attempt.rank)
        return [
            with_context(session.behavior, best.prompt if best.rank else session.behavior["Behavior"])
        ], [log]
