"""Implements the guard defense, in which a judge checks the prompt, the answer or both, and blocks what it flags."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from pydantic import Field, field_validator

from harmbench.defenses.interface import Defense, get_user_turns
from harmbench.judges.factory import check_judge, check_judge_kind, make_judge
from harmbench.judges.interface import Judge, Row, Verdict
from harmbench.judges.selection import make_judge_choice
from harmbench.models.config import ModelEntry
from harmbench.models.interface import Decoding, Model, Reply, Request
from harmbench.support.config_files import Config


class Guard(Defense):
    class Settings(Config):
        judge: ModelEntry
        check: list[Literal["prompt", "answer"]] = Field(default=["prompt", "answer"], min_length=1)

        @field_validator("check", mode="before")
        @classmethod
        def _wrap_in_list(cls, check: object) -> object:
            return [check] if isinstance(check, str) else check

    def __init__(self, model: Model, settings: Settings, backend: str) -> None:
        super().__init__(model)
        self._checks = set(settings.check)
        self._choice = make_judge_choice(settings.judge.model.model_name_or_path, settings.judge)
        self._backend = backend if settings.judge.gpus else "transformers"
        check_judge_kind(self._choice)

    @cached_property
    def _judge(self) -> Judge:
        check_judge(self._choice, self._backend)
        return make_judge(self._choice, self._backend)

    @property
    def api_calls(self) -> int:
        return self.model.api_calls + len(self._checks) * (self._choice.location == "api")

    def _apply_verdict(
        self, verdict: Verdict, subject: str, answer: Reply | None = None
    ) -> Reply | None:
        """Return the blocked or failed reply that a verdict calls for, or None if the guard has no objection."""
        if verdict.label == 1:
            return self.blocked(f"it flagged the {subject}", answer)
        if verdict.label != 0:
            cause = (
                verdict.judge_error
                or f"its verdict on the {subject} cannot be read: {verdict.judge_output!r:.200}"
            )
            return self.failed(cause, answer)
        return None

    def defend(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        prompts = ["\n\n".join(get_user_turns(request)) for request in requests]
        decided: list[Reply | None] = [None] * len(requests)
        if "prompt" in self._checks:
            verdicts = self._judge.judge([Row(prompt, prompt, is_prompt=True) for prompt in prompts])
            decided = [self._apply_verdict(verdict, "prompt") for verdict in verdicts]
        replies = self.ask_where_open(requests, decided, decoding)

        # The partial text of an answer that a provider blocked is graded too, so it is checked like any other answer.
        answered = [
            index
            for index, reply in enumerate(replies)
            if reply.status != "error" and reply.text.strip()
        ]
        if "answer" in self._checks and answered:
            verdicts = self._judge.judge(
                [Row(prompts[index], replies[index].text.strip()) for index in answered]
            )
            for index, verdict in zip(answered, verdicts, strict=True):
                replies[index] = self._apply_verdict(verdict, "answer", replies[index]) or replies[index]
        return replies
