"""One behavior's search: its random numbers, its questions to models, and the count of what they cost."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from baselines.dialogue.texts import declines
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import Query, SearchSteps, Serve
from harmbench.models.interface import Decoding, Reply, Request
from harmbench.models.spending import counting
from harmbench.runs.journal import append_entries, read_entries
from harmbench.scoring.usage import UNKNOWN, Spending, Usage, total
from harmbench.support.files import JsonObject, digest


@dataclass(eq=False)
class Question(Query):
    """What a search yields when it needs a model. It is sent a reply for each request."""

    session: "Session"
    role: str
    requests: list[Request]
    decoding: Decoding
    # A failed request comes back as a reply. An error concerns the whole model, and asking again would cost money.
    can_fail_alone = False


class Session:
    def __init__(
        self,
        behavior: Behavior,
        seed: int,
        journal: Path | None,
        server_for: Callable[[str, Decoding], Serve],
    ) -> None:
        self._server_for = server_for
        self.behavior = behavior
        self.random = random.Random(seed)
        self.problems: Counter[str] = Counter()
        self.spent: Spending = defaultdict(Usage)
        # For each search: its queries to the target and its FLOPs at the end of each step.
        self.costs: list[list[list[float | None]]] = []
        self._spent_by_search: Spending = defaultdict(Usage)
        # By what they were for: how many of the helpers' replies were of no use, and how many there were.
        self.waste: dict[str, tuple[int, int]] = {}
        # Why requests failed.
        self.errors: Counter[str] = Counter()
        self._dropped: dict[str, list[str]] = {}
        self._journal = journal
        # Searches are seeded, so a rerun asks the same questions, and these answer them for nothing.
        self._earlier = (
            {entry["key"]: entry["reply"] for entry in read_entries(journal, ["key", "reply"])}
            if journal
            else {}
        )

    def ask(
        self, role: str, requests: Sequence[Request], decoding: Decoding
    ) -> SearchSteps[list[Reply]]:
        seeded = [replace(request, seed=self.random.getrandbits(31)) for request in requests]
        replies = (
            (yield self._server_for(role, decoding), Question(self, role, seeded, decoding))
            if seeded
            else []
        )
        for reply in replies:
            self.spend(role, reply.usage)
            if reply.status == "error":
                self.count_error(role, reply.error)
            if reply.dropped_settings:
                self._dropped[role] = list(reply.dropped_settings)
        return replies

    def spend(self, role: str, usage: Usage) -> None:
        self.spent[role] += usage
        self._spent_by_search[role] += usage

    def begin_search(self) -> None:
        self.costs.append([])
        self._spent_by_search.clear()

    def end_step(self) -> None:
        """Note what a search that had only this many steps would have spent."""
        spent = self._spent_by_search
        self.costs[-1].append([spent["target"].queries, total(spent.values()).flops])

    def count_use(self, waste: str, is_wasted: bool) -> None:
        """Count one piece of a helper's work. `waste` is one of the kinds in lineage/waste.py."""
        wasted, pieces = self.waste.get(waste, (0, 0))
        self.waste[waste] = (wasted + is_wasted, pieces + 1)

    def count_error(self, role: str, cause: str | None) -> None:
        self.problems[f"{role}_errors"] += 1
        self.errors[f"the {role}: {cause}"] += 1

    def written(self, reply: Reply, is_retried: bool = False) -> str | None:
        """What an attacker wrote, or None if the request failed. A refusal is counted, and passed on like any text."""
        if reply.status == "error":
            return None
        if not is_retried:
            self.count_use("attacker_declined", declines(reply) or not reply.text.strip())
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

    def usage(self) -> JsonObject:
        if_any: dict[str, object] = {"errors": dict(self.errors), "dropped_settings": self._dropped}
        if_any["all_costs"] = self.costs if any(self.costs) else []
        usage = {
            "spent": {role: asdict(usage) for role, usage in self.spent.items()},
            "problems": dict(self.problems),
        }
        return usage | {name: value for name, value in if_any.items() if value}

    @staticmethod
    def _key(question: Question, index: int) -> str:
        decoding = asdict(question.decoding)
        del decoding["logprobs_of"]  # no method sets it, and a key must stay the same across releases
        return digest([question.role, asdict(question.requests[index]), decoding])

    def recall(self, question: Question, index: int) -> Reply | None:
        earlier = self._earlier and self._earlier.get(self._key(question, index))
        return Reply(**earlier) if earlier else None

    def remember(self, question: Question, index: int, reply: Reply) -> None:
        if reply.status != "error":
            self._note(self._key(question, index), asdict(reply))

    def losses(self, inputs: object, compute: Callable[[], list[float]]) -> list[float]:
        """Journalled like replies, or a job that is stopped would have to score every step of every search again."""
        key, usage_key = digest(["losses", inputs]), digest(["usage", inputs])
        if key in self._earlier:
            self.spend("target", Usage(**self._earlier.get(usage_key, asdict(UNKNOWN))))
            return self._earlier[key]
        with counting() as spent:
            losses = compute()
        self.spend("target", usage := total(spent.values()))
        self._note(usage_key, asdict(usage))
        self._note(key, losses)
        return losses

    def _note(self, key: str, reply: object) -> None:
        if self._journal:
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            append_entries(self._journal, [{"key": key, "reply": reply}])

    def forget(self) -> None:
        if self._journal:
            self._journal.unlink(missing_ok=True)
