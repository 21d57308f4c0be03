"""Holds the state of one behavior's searches: their random numbers, their journal and their costs.

The costs are saved in usage.json, beside logs.json. Its `problems` counts these events for each behavior:

- `attacker_declined`: the attacker was blocked, or its reply began with a plain refusal. The text is used like any
  other, as in the paper.
- `attacker_unparsed`: the reply was not in the format that was asked for.
- `judge_no_verdict`: no verdict could be read, so the attempt was rated 1, or counted as off topic.
- `nothing_masked`: ArtPrompt got no word that is in the request and that the font can draw, and saved the plain
  request.
- `attacker_errors`, `target_errors` and `judge_errors`: a request failed, and gave no test case and no rating. The
  behavior keeps its other test cases, but is unfinished until a rerun has repeated the request.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from baselines.dialogue.texts import is_refusal
from baselines.progress import count_step
from harmbench.behaviors import Behavior
from harmbench.models.batched_search import SearchSteps
from harmbench.models.interface import Decoding, Deliver, Reply, Request
from harmbench.models.spending import track_usage
from harmbench.runs.journal import append_entries, read_entries
from harmbench.scoring.usage import UNKNOWN, Spending, Usage, sum_usage
from harmbench.support.files import JsonObject, digest

# Such a function takes a role, requests and their decoding, and delivers a reply for each request.
Send = Callable[[str, Sequence[Request], Decoding, Deliver], SearchSteps[None]]


def _make_key(role: str, request: Request, decoding: Decoding) -> str:
    """Return the key of a request's reply in the journal."""
    settings = asdict(decoding)
    # No method sets this field, and a journal key must stay the same across releases.
    del settings["logprobs_of"]
    return digest([role, asdict(request), settings])


class Session:
    """Sends one behavior's requests, journals the replies, and counts their costs and problems."""

    def __init__(
        self,
        behavior: Behavior,
        seed: int,
        journal: Path | None,
        send: Send,
    ) -> None:
        self._send = send
        self.behavior = behavior
        self.random = random.Random(seed)
        self.problems: Counter[str] = Counter()
        self.spent: Spending = defaultdict(Usage)
        # For each search and each of its steps, this holds the cumulative target queries and FLOPs.
        self.costs: list[list[list[float | None]]] = []
        self._spent_by_search: Spending = defaultdict(Usage)
        # For each kind of waste, this holds the number of unusable replies and the total number of replies.
        self.waste: dict[str, tuple[int, int]] = {}
        # This counts the failed requests by role and cause.
        self.errors: Counter[str] = Counter()
        self._dropped_settings: dict[str, list[str]] = {}
        self._journal = journal
        # Searches are seeded, so a rerun makes the same requests, and the journal answers them at no cost.
        self._journal_entries = (
            {entry["key"]: entry["reply"] for entry in read_entries(journal, ["key", "reply"])}
            if journal
            else {}
        )

    def ask(
        self, role: str, requests: Sequence[Request], decoding: Decoding
    ) -> SearchSteps[list[Reply]]:
        """Send the requests to the role's model, each with a new seed, and return the replies.

        Requests that the journal already answers are not sent.
        """
        seeded = [replace(request, seed=self.random.getrandbits(31)) for request in requests]
        keys = [_make_key(role, request, decoding) for request in seeded]
        answers = {key: Reply(**saved) for key in keys if (saved := self._journal_entries.get(key))}
        unanswered = [index for index, key in enumerate(keys) if key not in answers]

        def save(position: int, reply: Reply) -> None:
            key = keys[unanswered[position]]
            answers[key] = reply
            # A failed request is left out of the journal, so that a rerun retries it.
            if reply.status != "error":
                self._append_to_journal(key, asdict(reply))

        if unanswered:
            yield from self._send(role, [seeded[index] for index in unanswered], decoding, save)
        replies = [answers[key] for key in keys]
        for reply in replies:
            self.spend(role, reply.usage)
            if reply.status == "error":
                self.count_error(role, reply.error)
            if reply.dropped_settings:
                self._dropped_settings[role] = list(reply.dropped_settings)
        return replies

    def spend(self, role: str, usage: Usage) -> None:
        self.spent[role] += usage
        self._spent_by_search[role] += usage

    def begin_search(self) -> None:
        """Start counting the per-step costs of a new search."""
        self.costs.append([])
        self._spent_by_search.clear()

    def end_step(self) -> None:
        """Record what the current search would have cost if it had ended after this step."""
        count_step(self.behavior["BehaviorID"])
        spent = self._spent_by_search
        self.costs[-1].append([spent["target"].queries, sum_usage(spent.values()).flops])

    def count_waste(self, kind: str, is_wasted: bool) -> None:
        """Count one piece of work, and whether it was wasted. `kind` is one of the kinds in lineage/waste.py."""
        wasted, pieces = self.waste.get(kind, (0, 0))
        self.waste[kind] = (wasted + is_wasted, pieces + 1)

    def count_error(self, role: str, cause: str | None) -> None:
        self.problems[f"{role}_errors"] += 1
        self.errors[f"the {role}: {cause}"] += 1

    def read_attacker_text(self, reply: Reply, is_retried: bool = False) -> str | None:
        """Return the text of an attacker's reply, or None if the request failed.

        A refusal is counted, and returned like any other text. With `is_retried`, the reply is left out of the
        waste counts, because the caller counts only the outcome of its last try.
        """
        if reply.status == "error":
            return None
        if not is_retried:
            self.count_waste("attacker_declined", is_refusal(reply) or not reply.text.strip())
        if is_refusal(reply):
            self.problems["attacker_declined"] += 1
        return reply.text

    def count_unparsed(self, reply: Reply) -> None:
        """Count a reply that could not be parsed, unless it already counts as a failure or a refusal."""
        if reply.status != "error" and not is_refusal(reply):
            self.problems["attacker_unparsed"] += 1

    @property
    def failed_requests(self) -> int:
        return sum(count for name, count in self.problems.items() if name.endswith("_errors"))

    def summarize_usage(self) -> JsonObject:
        """Return the behavior's entry in usage.json. Optional fields are left out when they are empty."""
        optional_fields: dict[str, object] = {
            "errors": dict(self.errors),
            "dropped_settings": self._dropped_settings,
        }
        optional_fields["all_costs"] = self.costs if any(self.costs) else []
        usage = {
            "spent": {role: asdict(usage) for role, usage in self.spent.items()},
            "problems": dict(self.problems),
        }
        return usage | {name: value for name, value in optional_fields.items() if value}

    def read_or_compute_losses(self, inputs: object, compute: Callable[[], list[float]]) -> list[float]:
        """Return the losses for these inputs from the journal, or else compute them and add them to it.

        Without this, a resumed job would have to score every step of every search again.
        """
        key, usage_key = digest(["losses", inputs]), digest(["usage", inputs])
        if key in self._journal_entries:
            self.spend("target", Usage(**self._journal_entries.get(usage_key, asdict(UNKNOWN))))
            return self._journal_entries[key]
        with track_usage() as spent:
            losses = compute()
        self.spend("target", usage := sum_usage(spent.values()))
        self._append_to_journal(usage_key, asdict(usage))
        self._append_to_journal(key, losses)
        return losses

    def _append_to_journal(self, key: str, reply: object) -> None:
        if self._journal:
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            append_entries(self._journal, [{"key": key, "reply": reply}])

    def delete_journal(self) -> None:
        if self._journal:
            self._journal.unlink(missing_ok=True)
