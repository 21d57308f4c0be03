"""Gets a model's answers for step 2, and journals each answer as it arrives."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from harmbench.defenses.plain_calls import build_test_case_request
from harmbench.errors import UserError
from harmbench.lineage.matching import CompletionKey, digest_test_case_image
from harmbench.lineage.record_file import RecordFile, Slot
from harmbench.models.batched_search import branch
from harmbench.models.interface import Decoding, Model, Reply, Request
from harmbench.models.scheduler import SearchSteps
from harmbench.runs.conversations import get_user_turns
from harmbench.runs.records import SPENDING_KEYS, get_answers, get_record_status
from harmbench.runs.sampling import Sampling
from harmbench.support.console import make_progress_bar
from harmbench.support.files import MAX_FIELD_CHARACTERS, JsonObject, digest

_OPTIONAL_KEYS = ("error", "blocked_by", "reasoning", "finish_reason", *SPENDING_KEYS)
# Every provider accepts the seeds below this limit.
_SEED_LIMIT = 2**31


def serialize_reply(reply: Reply) -> JsonObject:
    """Convert a model's reply to the dictionary that a completions file stores."""
    answer: JsonObject = {"generation": reply.text.strip(), "status": reply.status}
    answer |= {name: getattr(reply, name) for name in _OPTIONAL_KEYS if getattr(reply, name) is not None}
    if len(answer["generation"]) > MAX_FIELD_CHARACTERS:
        # A file with a longer text could not be read again. Only the start of an answer is graded anyway.
        answer |= {"generation": answer["generation"][:MAX_FIELD_CHARACTERS], "finish_reason": "length"}
    for name in ("tool_calls", "dropped_settings"):
        if items := getattr(reply, name):
            answer[name] = list(items)
    if reply.response_id and not reply.greedy:
        answer["response_id"] = reply.response_id
    return answer if reply.greedy else answer | {"greedy": False}


@dataclass
class PendingRow:
    """A row that is still missing from a completions file, with the answers that it has so far."""

    output: RecordFile[CompletionKey]
    slot: Slot
    key: CompletionKey
    test_cases_path: Path
    answers: list[JsonObject] = field(init=False)

    def __post_init__(self) -> None:
        # An interrupted conversation resumes after the turns that were answered.
        saved_turns = self.output.unfinished.get(self.slot, {}).get("turns", ())
        self.answers = [turn for turn in saved_turns if get_record_status(turn) != "error"][
            : self.key.num_turns - 1
        ]
        # The image is hashed before the model reads it, so that an edit in between makes the answer stale.
        self._image_digest = digest_test_case_image(self.key.test_case, self.test_cases_path)

    @property
    def is_finished(self) -> bool:
        """Whether every turn has been answered, or the latest one has failed."""
        return len(self.answers) >= self.key.num_turns or self.answers[-1]["status"] == "error"

    def build_request(self, seed: int) -> Request:
        """Build the request for the row's next turn.

        A sampled row gets its own seed, which depends only on the run's `seed`, the behavior ID, the row's key and
        the turn. It therefore does not matter in which order, or in how many runs, the rows are answered.
        """
        earlier_answers = [answer["generation"] for answer in self.answers]
        request = build_test_case_request(self.key.test_case, self.test_cases_path, earlier_answers)
        if self.key.sample is None:
            return request
        return replace(
            request,
            seed=int(digest([seed, self.slot[0], self.key, len(earlier_answers)]), 16) % _SEED_LIMIT,
        )

    def build_record(self, answers: list[JsonObject]) -> JsonObject:
        """Build the record that stores these answers. A conversation's record sums the usage of its turns."""
        record = self.key.to_record_fields() | answers[-1]
        if self._image_digest:
            record["made_from"] = {"image": self._image_digest}
        if not get_user_turns(self.key.test_case):
            return record
        for name in SPENDING_KEYS:
            if amounts := [answer[name] for answer in answers if name in answer]:
                record[name] = sum(amounts)
        return record | {"turns": answers}

    def build_error_record(self, cause: str) -> JsonObject:
        """Build the record to store if no further answer comes: the answers so far, followed by an error."""
        return self.build_record([*self.answers, serialize_reply(Reply(status="error", error=cause))])


def _check_sampling_accepted(reply: Reply, sampling: Sampling) -> None:
    """Raise a UserError if the model rejected the requested temperature or top_p, and answered without it."""
    is_requested = {"temperature": bool(sampling.temperature), "top_p": sampling.top_p < 1}
    for name in filter(is_requested.get, reply.dropped_settings):
        raise UserError(
            f"The model refuses --{name} {getattr(sampling, name):g}, so its answers cannot be saved with that value.",
            "Some models accept only a temperature of 1, and no top_p.",
        )


def _remember_saved_samples(model: Model, output: RecordFile[CompletionKey]) -> None:
    """Tell the model about the saved samples, so that it notices if a server's cache returns one of them again."""
    for record in output.records.values():
        for answer in get_answers(record):
            if "response_id" in answer:
                model.remember_sample(answer["response_id"], answer["generation"])


def answer_rows(
    model: Model, rows: list[PendingRow], max_new_tokens: int, sampling: Sampling
) -> SearchSteps[None]:
    """Get the model's answers to these rows, and add each row to its output file as it finishes.

    A local model gets the first turns of all rows in one batch, then all the second turns, and so on. Behind an API,
    a turn waits only for the turn before it.
    """
    outputs = dict.fromkeys(row.output for row in rows)
    decoding = Decoding(max_new_tokens, sampling.temperature or 0.0, sampling.top_p)
    for output in outputs:
        _remember_saved_samples(model, output)
    last_reported: dict[str, str] | None = None
    with make_progress_bar(len(rows), "Completions", "completion") as bar:

        def save_reply(group: list[PendingRow], index: int, reply: Reply) -> None:
            nonlocal last_reported
            _check_sampling_accepted(reply, sampling)
            # A server names its model only when it answers, so the provenance cannot be recorded earlier.
            if (reported := model.reported()) != last_reported:
                last_reported = reported
                for output in outputs:
                    output.begin(model.details(), reported)
            row = group[index]
            row.answers.append(serialize_reply(reply))
            if row.is_finished:
                row.output.add(row.slot, row.build_record(row.answers))
                bar.update()
            else:
                row.output.add_unfinished(
                    row.slot, row.build_error_record("the conversation was interrupted")
                )

        def converse(group: list[PendingRow]) -> SearchSteps[None]:
            while group:
                requests = [row.build_request(sampling.seed) for row in group]
                yield from model.ask(requests, decoding, partial(save_reply, group))
                group = [row for row in group if not row.is_finished]

        # A row with one turn has nothing to wait for, so those rows need no search each.
        single_turns = [row for row in rows if row.key.num_turns == 1]
        conversations = [[row] for row in rows if row.key.num_turns != 1]
        yield from branch(map(converse, [single_turns, *conversations]))
