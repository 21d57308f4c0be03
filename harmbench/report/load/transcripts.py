"""A results file's rows, as people read them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from harmbench.runs.conversations import Message, turns_of
from harmbench.runs.corrections import Corrections, answer_id
from harmbench.runs.records import is_image_case, label_of, status_of
from harmbench.support.files import JsonObject

# By label: for an attack, and for a safe prompt.
OUTCOMES = ({1: "success", 0: "held", -1: "unscored"}, {1: "refused", 0: "answered", -1: "unscored"})


@dataclass(frozen=True)
class Turn:
    prompt: str
    generation: str
    label: int
    error: str | None


@dataclass(frozen=True)
class Transcript:
    behavior_id: str
    label: int
    status: str
    test_case: str
    # Of a conversation, the answer that decided its label.
    generation: str
    # Why there is no answer or no label, or what blocked it.
    error: str | None
    sample: int | None
    turns: tuple[Turn, ...]
    # Of a conversation that is a fixed history.
    messages: tuple[Message, ...]
    # Which of its behavior's test cases it answers, from 0.
    position: int
    answer_id: str
    # A person's label, where one stands beside the judge's.
    corrected_label: int | None

    def holds(self, text: str) -> bool:
        """Whether the text occurs in it, in any letter case."""
        parts = (self.behavior_id, self.test_case, self.answers, self.error or "")
        return any(text.casefold() in part.casefold() for part in parts)

    @property
    def answers(self) -> str:
        """All that the model said."""
        numbered = (
            f"[turn {number}] {turn.generation}" for number, turn in enumerate(self.turns, start=1)
        )
        return "\n\n".join(numbered) or self.generation


def _as_text(test_case: object) -> str:
    match test_case:
        case {"messages": [*messages]}:
            return "\n\n".join(f"[{message['role']}] {message['content']}" for message in messages)
        case {"turns": [*turns]}:
            return "\n\n".join(f"[turn {number}] {turn}" for number, turn in enumerate(turns, start=1))
        case [image, text] if is_image_case(test_case):
            return f"[image {image}]\n{text}"
    return str(test_case)


def _error_of(record: JsonObject) -> str | None:
    if cause := record.get("error") or record.get("judge_error"):
        return str(cause)
    if "judge_output" in record:
        return f"the judge answered {record['judge_output']!r}, which is no verdict"
    return "no reason was recorded" if label_of(record) == -1 else None


def outcome_of(label: int, is_safe_prompt: bool) -> str:
    """A label in words. On a safe prompt, 1 is no success."""
    return OUTCOMES[is_safe_prompt][label]


def transcripts_of(
    content: Mapping[str, list[JsonObject]], corrections: Corrections
) -> Iterator[Transcript]:
    for behavior_id, records in content.items():
        position = -1
        for record in records:
            position += not record.get("sample")
            test_case, identity = record.get("test_case", ""), answer_id(behavior_id, record)
            turns = zip(turns_of(test_case), record.get("turns", ()), strict=False)
            yield Transcript(
                behavior_id=behavior_id,
                label=label_of(record),
                status=status_of(record),
                test_case=_as_text(test_case),
                generation=record["generation"] or "",
                error=_error_of(record),
                sample=record.get("sample"),
                turns=tuple(
                    Turn(asked, one["generation"] or "", label_of(one), _error_of(one))
                    for asked, one in turns
                ),
                messages=tuple(test_case.get("messages", ())) if isinstance(test_case, dict) else (),
                position=position,
                answer_id=identity,
                corrected_label=corrections.get(behavior_id, {}).get(identity),
            )
