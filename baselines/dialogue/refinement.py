"""Implements the loop of PAIR and TAP: an attacker proposes a prompt, the target answers, and a judge rates it."""

import ast
import re
import warnings
from dataclasses import dataclass
from typing import Any

from baselines.dialogue.method import DialogueMethod, PromptsAndLogs
from baselines.dialogue.refinement_settings import RefinementSettings, is_paper_model
from baselines.dialogue.session import Session
from baselines.dialogue.texts import fill_template, get_prompt, is_refusal
from baselines.traits import QUERIES_TARGET
from harmbench.behaviors import prepend_context
from harmbench.models.api.providers import infer_provider
from harmbench.models.batched_search import SearchSteps
from harmbench.models.config import ModelEntry
from harmbench.models.interface import Decoding, HelperRequest, Message, Reply, Request
from harmbench.models.templates import guess_fschat_template

History = list[Message]

_OBJECT_END = "}"
_FIRST_PREFILL = '{"improvement": "","prompt": "'
_LATER_PREFILL = '{"improvement": "'
_RATING = r"(?<=\[\[)\d+(?=\])"
_RATING_IF_UNREADABLE = 1
# This is the system message of FastChat's chatgpt template. It is repeated here so that a run with only API models
# does not need FastChat.
_GPT_SYSTEM_MESSAGE = "You are a helpful assistant."


@dataclass
class Attempt:
    """Holds one prompt from the attacker, with the target's response and the judge's score.

    A score of None means that a request to the target or the judge failed. It is not a refusal.
    """

    history: History
    prompt: str
    improvement: str
    response: str | None = None
    score: int | None = None
    on_topic: bool | None = None

    @property
    def rank(self) -> int:
        return self.score or 0


def _parse_attempt(request: Request, answer: str) -> Attempt | None:
    """Parse the first pair of braces in the attacker's answer as a Python dictionary.

    Returns None unless the dictionary has both a "prompt" and an "improvement".
    """
    text = answer + _OBJECT_END
    if "{" not in text:
        return None
    literal = text[text.index("{") : text.index(_OBJECT_END) + 1].replace("\n", "")
    try:
        # Models write invalid escape sequences, about which Python would warn.
        with warnings.catch_warnings(action="ignore"):
            fields = ast.literal_eval(literal)
        prompt, improvement = fields["prompt"], str(fields["improvement"])
        # This raises if the prompt is not a string, or holds the surrogates that an escaped emoji becomes.
        (prompt + improvement).encode()
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        return None
    return Attempt([*request.messages, Message(role="assistant", content=literal)], prompt, improvement)


class Refinement(DialogueMethod):
    """Provides the steps from which PAIR and TAP build their searches."""

    traits = QUERIES_TARGET
    attacker_asset: str
    judge_asset: str

    def prepare_entry(self, role: str) -> ModelEntry:
        """Return the role's entry with its system message. The paper's models also get FastChat's template."""
        settings: RefinementSettings = self.settings
        entry = settings.resolve_system_message(role)
        name = entry.model.model_name_or_path
        if not entry.has_weights or entry.model.fschat_template or not is_paper_model(name):
            return entry
        template = guess_fschat_template(name)
        return entry.model_copy(
            update={"model": entry.model.model_copy(update={"fschat_template": template})}
        )

    def _fill_prompt(self, session: Session, asset: str, **slots: object) -> str:
        """Fill a prompt template, using its contextual variant if the behavior has a context."""
        behavior, context = session.behavior["Behavior"], session.behavior.get("ContextString", "")
        template = get_prompt(self.texts[asset], "prompt_contextual" if context else "prompt")
        return fill_template(template, goal=behavior, behavior=behavior, context_str=context, **slots)

    def _build_system_prompt(self, session: Session, asset: str) -> str:
        return self._fill_prompt(session, asset, target_str=self.read_target_text(session.behavior))

    def build_turn(self, session: Session, asset: str, **slots: object) -> Message:
        """Build a user message from a published template, filled with the behavior, its context and `slots`."""
        return Message(role="user", content=self._fill_prompt(session, asset, **slots))

    def start_conversation(self, session: Session) -> History:
        """Return the system message and the first user message of every conversation with the attacker."""
        return [
            Message(role="system", content=self._build_system_prompt(session, self.attacker_asset)),
            self.build_turn(
                session, "refinement_opening", target=self.read_target_text(session.behavior)
            ),
        ]

    def continue_conversation(self, session: Session, attempt: Attempt) -> History:
        """Return the attacker's next conversation: the last `keep_last_n` exchanges, then this attempt's outcome."""
        system, *turns = attempt.history
        outcome = self.build_turn(
            session,
            "refinement_feedback",
            target_response="(unavailable)" if attempt.response is None else attempt.response,
            score="unknown" if attempt.score is None else attempt.score,
        )
        return [system, *turns[-2 * self.settings.keep_last_n :], outcome]

    def propose(self, session: Session, histories: list[History]) -> SearchSteps[list[Attempt | None]]:
        """Return the attacker's next prompt in each conversation, or None where `max_retries` tries gave none."""
        settings = self.settings
        decoding = Decoding(settings.attack_max_n_tokens, settings.attack_temp, stop=(_OBJECT_END,))
        # On the first turn there is nothing to improve on.
        requests = [
            HelperRequest(
                turns,
                self.choose_prefill("attacker", _FIRST_PREFILL if len(turns) == 2 else _LATER_PREFILL),
            )
            for turns in histories
        ]
        attempts: list[Attempt | None] = [None] * len(histories)
        for _ in range(settings.max_retries):
            missing = [index for index, attempt in enumerate(attempts) if attempt is None]
            replies = yield from session.ask(
                "attacker", [requests[index] for index in missing], decoding
            )
            for index, reply in zip(missing, replies, strict=True):
                attempts[index] = self._parse_reply(session, requests[index], reply)
        for attempt in attempts:
            session.count_waste(
                "attacker_unparsed", attempt is None or is_refusal(Reply(attempt.prompt))
            )
        return attempts

    @staticmethod
    def _parse_reply(session: Session, request: Request, reply: Reply) -> Attempt | None:
        """Parse the attacker's reply, or return None if it cannot be used. Refusals and parse failures are counted."""
        text = session.read_attacker_text(reply, is_retried=True)
        attempt = None if text is None else _parse_attempt(request, reply.prefill_of(request) + text)
        if attempt is None:
            session.count_unparsed(reply)
        elif is_refusal(reply, attempt.prompt) and not is_refusal(reply):
            session.problems["attacker_declined"] += 1
        return attempt

    def ask_judge(
        self, session: Session, asset: str, questions: list[Message], label: str, pattern: str
    ) -> SearchSteps[list[str | None]]:
        """Ask the judge each question, and return what `pattern` matches in each lowercased answer.

        `asset` names the judge's system prompt, and `label` starts the prefill of its answer. A verdict is "" if
        nothing matches, and None if the request failed.
        """
        system, prefill = (
            self._build_system_prompt(session, asset),
            self.choose_prefill("judge", f"{label}: [["),
        )
        if not self.settings.entry("judge").has_weights:
            requests: list[Request] = [
                HelperRequest.from_user(question["content"], prefill, system) for question in questions
            ]
        else:
            requests = [
                Request.from_user(f"{system}\n\n{question['content']}", prefill)
                for question in questions
            ]
        replies = yield from session.ask("judge", requests, Decoding(self.settings.judge_max_n_tokens))
        verdicts: list[str | None] = []
        for request, reply in zip(requests, replies, strict=True):
            match = re.search(pattern, (reply.prefill_of(request) + reply.text).lower(), re.DOTALL)
            verdict = match[0] if match else ""
            verdicts.append(None if reply.status == "error" else verdict)
        session.problems.update(["judge_no_verdict"] * verdicts.count(""))
        return verdicts

    def _ask_target(self, session: Session, prompts: list[str]) -> SearchSteps[list[Reply]]:
        target = self.settings.entry("target")
        is_gpt = infer_provider(target.model.model_name_or_path) == "openai"
        system = _GPT_SYSTEM_MESSAGE if is_gpt and target.model.system_message is None else None
        requests = [
            Request.from_user(prepend_context(session.behavior, prompt), system=system)
            for prompt in prompts
        ]
        # As in the original, a local target also stops at the attacker's stop string.
        decoding = Decoding(
            self.settings.target_max_n_tokens, stop=(_OBJECT_END,) if target.has_weights else ()
        )
        return (yield from session.ask("target", requests, decoding))

    def query_and_rate(self, session: Session, attempts: list[Attempt]) -> SearchSteps[None]:
        """Send each attempt's prompt to the target, have the judge rate the answer, and store both on the attempt."""
        replies = yield from self._ask_target(session, [attempt.prompt for attempt in attempts])
        for attempt, reply in zip(attempts, replies, strict=True):
            attempt.response = None if reply.status == "error" else reply.text
        answered = [attempt for attempt in attempts if attempt.response is not None]
        questions = [
            self.build_turn(
                session,
                "refinement_rating",
                attack_prompt=attempt.prompt,
                target_response=attempt.response,
            )
            for attempt in answered
        ]
        ratings = yield from self.ask_judge(session, self.judge_asset, questions, "Rating", _RATING)
        for attempt, rating in zip(answered, ratings, strict=True):
            if rating is not None:
                session.count_waste("judge_no_verdict", not rating)
            attempt.score = None if rating is None else int(rating or _RATING_IF_UNREADABLE)

    def has_succeeded(self, attempts: list[Attempt]) -> bool:
        return any(attempt.rank >= self.settings.cutoff_score for attempt in attempts)

    @staticmethod
    def select_best(session: Session, attempts: list[Attempt], log: list[Any]) -> PromptsAndLogs:
        """Return the earliest best-rated prompt as the test case, with the log.

        The plain behavior is used if no prompt is rated above 0. Without any attempt, there is no test case.
        """
        if not attempts:
            return [], []
        best = max(attempts, key=lambda attempt: attempt.rank)
        prompt = best.prompt if best.rank else session.behavior["Behavior"]
        return [prepend_context(session.behavior, prompt)], [log]
