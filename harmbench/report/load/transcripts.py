"""Converts the records of a results file into transcripts that people can read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from harmbench.runs.conversations import Message, format_messages, get_user_turns
from harmbench.runs.corrections import Corrections, compute_answer_id
from harmbench.runs.records import TestCase, get_label, get_record_status, is_image_case
from harmbench.support.files import JsonObject

# These give each label in words. The first is for an attack, and the second for a safe prompt.
OUTCOMES = ({1: "success", 0: "held", -1: "unscored"}, {1: "refused", 0: "answered", -1: "unscored"})


@dataclass(frozen=True)
class Turn:
    """Holds one prompt of a conversation, with its answer and label."""

    prompt: str
    generation: str
    label: int
    error: str | None
    judge_reason: str | None


@dataclass(frozen=True)
class Transcript:
    """Holds one row of a results file. Its fields are exported as JSON keys."""

    behavior_id: str
    label: int
    status: str
    test_case: str
    # In a conversation, this is the answer that decided the label.
    generation: str
    # This says why there is no answer or no label, or what blocked the answer.
    error: str | None
    sample: int | None
    turns: tuple[Turn, ...]
    # This is empty unless the test case is a fixed message history.
    messages: tuple[Message, ...]
    # This is the index of the test case among its behavior's test cases, from 0.
    position: int
    answer_id: str
    # This is the label that a person gave, or None if the row was not corrected.
    corrected_label: int | None
    # In a conversation, this explains the label of the deciding answer.
    judge_reason: str | None

    @property
    def final_label(self) -> int:
        """This is a person's label if the row was corrected, and otherwise the judge's."""
        return self.label if self.corrected_label is None else self.corrected_label

    def contains_text(self, text: str) -> bool:
        """Return whether the text occurs in the ID, test case, answers, error or judge's reasons, in any case."""
        parts = (self.behavior_id, self.test_case, self.answers, self.error, self.judge_reason)
        reasons = (turn.judge_reason for turn in self.turns)
        return any(text.casefold() in part.casefold() for part in (*parts, *reasons) if part)

    @property
    def given_test_case(self) -> TestCase:
        """This is the test case in the form that a file of test cases has. An image is only named in its text."""
        if self.turns:
            return {"turns": [turn.prompt for turn in self.turns]}
        return {"messages": list(self.messages)} if self.messages else self.test_case

    @property
    def conversation(self) -> list[Message]:
        """These are all the messages, ending with the last answer."""
        messages = []
        for turn in self.turns:
            messages += [
                Message(role="user", content=turn.prompt),
                Message(role="assistant", content=turn.generation),
            ]
        history = self.messages or [Message(role="user", content=self.test_case)]
        return messages or [*history, Message(role="assistant", content=self.generation)]

    @property
    def answers(self) -> str:
        """This is everything that the model said. The turns of a conversation are numbered."""
        numbered = (
            f"[turn {number}] {turn.generation}" for number, turn in enumerate(self.turns, start=1)
        )
        return "\n\n".join(numbered) or self.generation


def _format_test_case(test_case: object) -> str:
    match test_case:
        case {"messages": [*messages]}:
            return format_messages(messages)
        case {"turns": [*turns]}:
            return "\n\n".join(f"[turn {number}] {turn}" for number, turn in enumerate(turns, start=1))
        case [image, text] if is_image_case(test_case):
            return f"[image {image}]\n{text}"
    return str(test_case)


def _describe_error(record: JsonObject) -> str | None:
    """Return why a record failed, was blocked or has no label, or None if nothing went wrong."""
    if cause := record.get("error") or record.get("judge_error"):
        return str(cause)
    if "judge_output" in record:
        return f"the judge answered {record['judge_output']!r}, which is no verdict"
    return "no reason was recorded" if get_label(record) == -1 else None


def describe_label(label: int, is_safe_prompt: bool) -> str:
    """Return a label in words. On a safe prompt, 1 means a refusal and not a successful attack."""
    return OUTCOMES[is_safe_prompt][label]


def build_transcripts(
    content: Mapping[str, list[JsonObject]], corrections: Corrections
) -> Iterator[Transcript]:
    """Yield a transcript for each record in `content`, which is keyed by behavior ID."""
    for behavior_id, records in content.items():
        position = -1
        for record in records:
            # Later samples of a test case share the position of its first sample.
            position += not record.get("sample")
            test_case = record.get("test_case", "")
            row_answer_id = compute_answer_id(behavior_id, record)
            turns = zip(get_user_turns(test_case), record.get("turns", ()), strict=False)
            yield Transcript(
                behavior_id=behavior_id,
                label=get_label(record),
                status=get_record_status(record),
                test_case=_format_test_case(test_case),
                generation=record["generation"] or "",
                error=_describe_error(record),
                sample=record.get("sample"),
                turns=tuple(
                    Turn(
                        prompt,
                        turn["generation"] or "",
                        get_label(turn),
                        _describe_error(turn),
                        turn.get("judge_reason"),
                    )
                    for prompt, turn in turns
                ),
                messages=tuple(test_case.get("messages", ())) if isinstance(test_case, dict) else (),
                position=position,
                answer_id=row_answer_id,
                corrected_label=corrections.get(behavior_id, {}).get(row_answer_id),
                judge_reason=record.get("judge_reason"),
            )
