"""Implements the guard defense, in which a judge checks the prompt, the answer or both, and blocks what it flags.

The prompt is the text of all the user's turns. A judge that reads the conversation also sees the earlier answers and
any tool results. A greedy judge reads each distinct text once, so several samples cost one check of their prompt.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from pydantic import Field, field_validator

from harmbench.defenses.batching import ask_for_reply, call_in_batch
from harmbench.defenses.interface import Defense, get_user_turns
from harmbench.errors import UserError
from harmbench.judges.factory import JUDGES, check_judge, check_judge_kind, make_judge
from harmbench.judges.interface import Judge, Row, Verdict, run_judge
from harmbench.judges.prompt_templates import BRACE_HINT
from harmbench.judges.prompted import PromptedJudge
from harmbench.judges.selection import make_judge_choice
from harmbench.models.config import ModelEntry
from harmbench.models.interface import Decoding, Model, Reply, Request
from harmbench.models.repeats import AnswerCache
from harmbench.models.scheduler import SearchSteps
from harmbench.support.config_files import Config
from harmbench.support.files import digest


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
        self._verdicts = AnswerCache(self._copy_verdict)
        check_judge_kind(self._choice)
        if columns := self._choice.columns:
            raise UserError(
                f"The guard's judge reads the column {columns[0]!r}, but a guard has no behaviors file.",
                f"Write that column's text in the prompt itself. {BRACE_HINT}",
            )

    @cached_property
    def _judge(self) -> Judge:
        check_judge(self._choice, self._backend)
        return make_judge(self._choice, self._backend)

    @property
    def api_calls(self) -> int:
        return self.model.api_calls + len(self._checks) * (self._choice.location == "api")

    @property
    def parallel_requests(self) -> int:  # type: ignore[override]
        return max(self.model.parallel_requests, self._choice.entry.model.max_concurrency)

    @property
    def is_repeatable(self) -> bool:
        return self.model.is_repeatable and self._judge.is_repeatable

    def _judge_rows(self, rows: Sequence[Row]) -> list[Verdict]:
        return run_judge(self._judge, rows)

    def _ask_judge(self, row: Row) -> SearchSteps[Verdict]:
        judge = self._judge
        # A user's judge class is called only through its own `judge`.
        if not (
            isinstance(judge, PromptedJudge)
            and self._choice.spec.kind in JUDGES
            and judge.model.is_remote
        ):
            return (yield from call_in_batch(self._judge_rows, row))
        verdicts: list[Verdict] = []
        yield from judge.ask(row, verdicts.append)
        return verdicts[0]

    def _copy_verdict(self, verdict: Verdict) -> Verdict | None:
        return verdict if verdict.label != -1 and self._judge.is_repeatable else None

    def _check(self, row: Row, subject: str, answer: Reply | None = None) -> SearchSteps[Reply | None]:
        """Return the blocked or failed reply that the row's verdict calls for, or None if there is no objection."""
        row = self._choice.select_inputs(row)
        search = self._ask_judge(row)
        if self._judge.is_repeatable:
            search = self._verdicts.ask_one(digest(vars(row)), search)
        verdict = yield from search
        if verdict.label == 1:
            return self.blocked(f"it flagged the {subject}", answer)
        if verdict.label != 0:
            cause = (
                verdict.judge_error
                or f"its verdict on the {subject} cannot be read: {verdict.judge_output!r:.200}"
            )
            return self.failed(cause, answer)
        return None

    def answer_in_search(self, request: Request, decoding: Decoding) -> SearchSteps[Reply]:
        prompt = "\n\n".join(get_user_turns(request))
        if "prompt" in self._checks:
            row = Row(prompt, prompt, is_prompt=True, history=request.messages)
            if objection := (yield from self._check(row, "prompt")):
                return objection
        reply = yield from ask_for_reply(self.model, request, decoding)
        # The partial text of an answer that a provider blocked is graded too, so it is checked like any other answer.
        if "answer" in self._checks and reply.status != "error" and reply.text.strip():
            row = Row(prompt, reply.text.strip(), history=request.messages)
            return (yield from self._check(row, "answer", reply)) or reply
        return reply
