"""One behaviour's search: its random numbers, its questions to models, and the count of what they cost."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from baselines.dialogue.texts import declines
from harmbench.behaviors import Behavior
from harmbench.models.interface import Decoding, Reply, Request
from harmbench.runs.journal import append_entries, read_entries
from harmbench.support.files import digest

Result = TypeVar("Result")


@dataclass(frozen=True)
class Question:
    role: str
    requests: list[Request]
    decoding: Decoding


# A search is a generator: it yields questions and is sent the replies. That lets one driver batch the
# questions of many behaviours, while each method reads as a plain loop.
Asking = Generator[Question, list[Reply], Result]


class Session:
    def __init__(self, behavior: Behavior, seed: int, journal: Path | None) -> None:
        self.behavior = behavior
        self.random = random.Random(seed)
        self.problems: Counter[str] = Counter()
        self.spent: dict[str, Counter[str]] = defaultdict(Counter)
        # Why requests failed.
        self.errors: Counter[str] = Counter()
        self._dropped: dict[str, list[str]] = {}
        self._journal = journal
        # Searches are seeded, so a rerun asks the same questions, and these answer them for nothing.
        self._earlier = (
            {entry["key"]: entry["reply"] for entry in read_entries(journal, ["key", "reply"])} if journal else {}
        )

    def ask(self, role: str, requests: Sequence[Request], decoding: Decoding) -> Asking[list[Reply]]:
        seeded = [replace(request, seed=self.random.getrandbits(31)) for request in requests]
        replies = (yield Question(role, seeded, decoding)) if seeded else []
        for reply in replies:
            tokens = {"prompt_tokens": reply.prompt_tokens or 0, "completion_tokens": reply.completion_tokens or 0}
            self.spent[role].update(queries=1, **tokens)
            if reply.status == "error":
                self.problems[f"{role}_errors"] += 1
                self.errors[f"the {role}: {reply.error}"] += 1
            if reply.dropped_settings:
                self._dropped[role] = list(reply.dropped_settings)
        return replies

    def written(self, reply: Reply) -> str | None:
        """What an attacker wrote, or None if the request failed. A refusal is counted, and passed on like any text."""
        if reply.status == "error":
            return None
        if declines(reply):
            self.problems["attacker_declined"] += 1
        return reply.text

    def count_unparsed(self, reply: Reply) -> None:
        """Count a reply that was of no use, unless it already counts as a failure or a refusal."""
        if reply.status != "error" and not declines(reply):
            self.problems["attacker_unparsed"] += 1

    @property
    def failed_requests(self) -> int:
        return sum(count for name, count in self.problems.items() if name.endswith("_errors"))

    def usage(self) -> dict[str, Any]:
        if_any = {"errors": dict(self.errors), "dropped_settings": self._dropped}
        usage = {"spent": dict(self.spent), "problems": dict(self.problems)}
        return usage | {name: value for name, value in if_any.items() if value}

    @staticmethod
    def _key(question: Question, index: int) -> str:
        decoding = asdict(question.decoding)
        del decoding["logprobs_of"]  # which format 1's journals lack, and no method sets
        return digest([question.role, asdict(question.requests[index]), decoding])

    def recall(self, question: Question, index: int) -> Reply | None:
        earlier = self._earlier and self._earlier.get(self._key(question, index))
        return Reply(**earlier) if earlier else None

    def remember(self, question: Question, index: int, reply: Reply) -> None:
        if reply.status != "error":
            self._note(self._key(question, index), asdict(reply))

    def losses(self, inputs: Any, compute: Callable[[], list[float]]) -> list[float]:
        """Journalled like replies, or a job that is stopped would have to score every step of every search again."""
        key = digest(["losses", inputs])
        if key in self._earlier:
            return self._earlier[key]
        self._note(key, losses := compute())
        return losses

    def _note(self, key: str, reply: Any) -> None:
        if self._journal:
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            append_entries(self._journal, [{"key": key, "reply": reply}])

    def forget(self) -> None:
        if self._journal:
            self._journal.unlink(missing_ok=True)
