"""Gets a model's answers to step 2's rows, a turn at a time, and journals each as it arrives."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from harmbench.defenses.plain_calls import request_for
from harmbench.errors import UserError
from harmbench.lineage.matching import CompletionKey, image_digest
from harmbench.lineage.record_file import RecordFile, Slot
from harmbench.models.interface import Decoding, Model, Reply, Request
from harmbench.runs.conversations import turns_of
from harmbench.runs.records import SPENDING_KEYS, answers_in, status_of
from harmbench.runs.sampling import Sampling
from harmbench.support.console import progress
from harmbench.support.files import JsonObject, digest

_OPTIONAL_KEYS = ("error", "blocked_by", "reasoning", "finish_reason", *SPENDING_KEYS)
# The largest that every provider takes.
_SEEDS = 2**31


def answer_of(reply: Reply) -> JsonObject:
    """A reply as a completions file stores it."""
    answer: JsonObject = {"generation": reply.text.strip(), "status": reply.status}
    answer |= {name: getattr(reply, name) for name in _OPTIONAL_KEYS if getattr(reply, name) is not None}
    if reply.dropped_settings:
        answer["dropped_settings"] = list(reply.dropped_settings)
    if reply.response_id and not reply.greedy:
        answer["response_id"] = reply.response_id
    return answer if reply.greedy else answer | {"greedy": False}


@dataclass
class OpenRow:
    """A record that a completions file still lacks."""

    output: RecordFile[CompletionKey]
    slot: Slot
    asked: CompletionKey
    test_cases_path: Path
    answers: list[JsonObject] = field(init=False)

    def __post_init__(self) -> None:
        earlier = self.output.unfinished.get(self.slot, {}).get("turns", ())
        self.answers = [turn for turn in earlier if status_of(turn) != "error"][: self.asked.turns - 1]
        # Before the model reads it.
        self._image = image_digest(self.asked.test_case, self.test_cases_path)

    @property
    def is_finished(self) -> bool:
        return len(self.answers) >= self.asked.turns or self.answers[-1]["status"] == "error"

    def request(self, seed: int) -> Request:
        """A sample's seed depends on the run's, the row and its numbers, and on nothing else."""
        earlier = [answer["generation"] for answer in self.answers]
        request = request_for(self.asked.test_case, self.test_cases_path, earlier)
        if self.asked.sample is None:
            return request
        return replace(
            request, seed=int(digest([seed, self.slot[0], self.asked, len(earlier)]), 16) % _SEEDS
        )

    def record(self, answers: list[JsonObject]) -> JsonObject:
        record = (
            self.asked.fields()
            | answers[-1]
            | ({"made_from": {"image": self._image}} if self._image else {})
        )
        if not turns_of(self.asked.test_case):
            return record
        amounts = {key: [answer[key] for answer in answers if key in answer] for key in SPENDING_KEYS}
        return record | {key: sum(each) for key, each in amounts.items() if each} | {"turns": answers}

    def cut_short(self, cause: str) -> JsonObject:
        """Its record if no further answer comes."""
        return self.record([*self.answers, answer_of(Reply(status="error", error=cause))])


def _check_sampled_as_asked(reply: Reply, sampling: Sampling) -> None:
    claimed = {"temperature": bool(sampling.temperature), "top_p": sampling.top_p < 1}
    for name in filter(claimed.get, reply.dropped_settings):
        raise UserError(
            f"The model refuses --{name} {getattr(sampling, name):g}, so its answers cannot be filed under it.",
            "Some take only a temperature of 1, and no top_p.",
        )


def _remember_saved_samples(model: Model, output: RecordFile[CompletionKey]) -> None:
    for record in output.records.values():
        for answer in answers_in(record):
            if "response_id" in answer:
                model.remember_sample(answer["response_id"], answer["generation"])


def answer_rows(model: Model, rows: list[OpenRow], max_new_tokens: int, sampling: Sampling) -> None:
    """All rows' first turns go to the model in one call, then all second turns, and so on."""
    outputs = dict.fromkeys(row.output for row in rows)
    decoding = Decoding(max_new_tokens, sampling.temperature or 0.0, sampling.top_p)
    for output in outputs:
        _remember_saved_samples(model, output)
    noted: dict[str, str] | None = None
    with progress(len(rows), "Completions", "completion") as bar:

        def keep(index: int, reply: Reply) -> None:
            nonlocal noted
            _check_sampled_as_asked(reply, sampling)
            # A server names its model only when it answers.
            if (reported := model.reported()) != noted:
                noted = reported
                for output in outputs:
                    output.begin(model.details(), reported)
            row = rows[index]
            row.answers.append(answer_of(reply))
            if row.is_finished:
                row.output.add(row.slot, row.record(row.answers))
                bar.update()
            else:
                row.output.add_unfinished(row.slot, row.cut_short("the conversation was interrupted"))

        while rows:
            model.generate([row.request(sampling.seed) for row in rows], decoding, keep)
            rows = [row for row in rows if not row.is_finished]
