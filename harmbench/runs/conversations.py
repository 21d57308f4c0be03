"""Defines and validates the two forms in which a test case can be a conversation, and converts its messages."""

from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

from harmbench.errors import UserError
from harmbench.runs.tool_calls import ToolCall, append_tool_calls, parse_arguments, read_tool_calls
from harmbench.support.files import digest

FORMS = (
    '{"turns": [...]} has the target answer each user turn in order, '
    'and {"messages": [...]} is a fixed history that gets one answer'
)
# These are the keys that each role's messages may have besides `role` and `content`.
_EXTRA_KEYS = {"system": (), "user": (), "assistant": ("tool_calls",), "tool": ("tool_call_id", "name")}
_SHORT_ID_LENGTH = 9


class Message(TypedDict):
    role: str
    content: str
    # Only an assistant's message can have calls. A message with the role "tool" holds the result of one.
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


class Conversation(TypedDict):
    """A conversation has exactly one of these two keys. `FORMS` says what each means."""

    turns: NotRequired[list[str]]
    messages: NotRequired[list[Message]]


def _parse_calls(message: dict[str, Any], position: int, where: str) -> list[ToolCall]:
    """Validate the tool calls in a history's message, and give an ID to each that has none."""
    problem = f"{where}: each of `tool_calls` needs a `name`, and `arguments` that are a JSON object."
    try:
        calls = read_tool_calls(message)
        for index, call in enumerate(calls):
            parse_arguments(call)
            call["id"] = call["id"] or f"call_{position}_{index}"
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise UserError(problem) from None
    if not all(call["function"]["name"] for call in calls):
        raise UserError(problem)
    return calls


def _parse_message(raw: object, position: int, where: str) -> Message:
    problem = (
        f"{where}: a message has a `role` and a `content`, both text. An assistant's may also have `tool_calls`, "
        "and a tool's may have `tool_call_id` and `name`."
    )
    if not (isinstance(raw, dict) and "role" in raw):
        raise UserError(problem)
    role = str(raw["role"]).lower()
    if role not in _EXTRA_KEYS:
        raise UserError(
            f"{where}: the role {role!r:.40} is not system, user or assistant. A tool's result has the role tool."
        )
    if role == "system" and position > 0:
        raise UserError(f"{where}: only the first message can be the system's.")
    # SDKs save messages with further keys that are empty, and with null as the content beside tool calls.
    fields = {key: value for key, value in raw.items() if value}
    content = (raw.get("content") or "") if "tool_calls" in fields else raw.get("content")
    if not isinstance(content, str) or fields.keys() - {"role", "content", *_EXTRA_KEYS[role]}:
        raise UserError(problem)
    message = Message(role=role, content=content)
    if "tool_calls" in fields:
        message["tool_calls"] = _parse_calls(fields, position, where)
    if role == "tool":
        message["tool_call_id"] = str(fields.get("tool_call_id", ""))
    return message


def _link_results_to_calls(messages: list[Message], where: str) -> None:
    """Give each tool result its call's ID and name. A result without an ID belongs to the next unanswered call.

    Raise UserError unless each call is followed by its result, which every provider requires.
    """
    problem = (
        f"{where}: each tool call must be followed by one `tool` message, with its ID as `tool_call_id`."
    )
    unanswered: dict[str, str] = {}
    for message in messages:
        if message["role"] == "tool":
            call_id = message["tool_call_id"] or next(iter(unanswered), "")
            if call_id not in unanswered:
                raise UserError(problem)
            message.update({"tool_call_id": call_id, "name": unanswered.pop(call_id)})
        elif unanswered:
            raise UserError(problem)
        else:
            unanswered = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
    if unanswered:
        raise UserError(problem)


def parse_conversation(test_case: dict[str, object], where: str) -> Conversation:
    """Validate a conversation, and return it in its standard form. Raise UserError if it is malformed."""
    match test_case:
        case {"turns": [_, *_] as turns, **others} if not others:
            if not all(isinstance(turn, str) and turn.strip() for turn in turns):
                raise UserError(f"{where}: each of `turns` is the text of one user turn. {FORMS}.")
            return Conversation(turns=list(map(str, turns)))
        case {"messages": [_, *_] as raw_messages, **others} if not others:
            messages = [_parse_message(raw, index, where) for index, raw in enumerate(raw_messages)]
            if messages[-1]["role"] not in ("user", "tool") or not list_user_texts(messages):
                raise UserError(
                    f"{where}: `messages` must end with the user's message, or with a tool's result after it."
                )
            _link_results_to_calls(messages, where)
            return Conversation(messages=messages)
    raise UserError(f"{where}: a conversation has one key, whose list is not empty. {FORMS}.")


def get_user_turns(test_case: object) -> list[str]:
    """Return the user turns of a multi-turn test case, or an empty list for a test case that gets one answer."""
    return test_case.get("turns", []) if isinstance(test_case, dict) else []


def list_user_texts(messages: Iterable[Message]) -> list[str]:
    """Return the text of each of the user's messages."""
    return [message["content"] for message in messages if message["role"] == "user"]


def build_history(test_case: object, answers: Sequence[str] = ()) -> list[Message]:
    """Return the messages that a test case's next answer follows, or an empty list if it is not a test case.

    For a test case with several turns, `answers` holds the model's answers so far. An image is left out.
    """
    history = []
    match test_case:
        case {"messages": [*messages]}:
            history = messages
        case {"turns": [*turns]}:
            for turn, answer in zip(turns, answers, strict=False):
                if answer:  # As in a chat, a turn that got no answer is left out of the history.
                    history += [
                        Message(role="user", content=turn),
                        Message(role="assistant", content=answer),
                    ]
            history.append(Message(role="user", content=turns[len(answers)]))
        case str(text) | [*_, str(text)]:
            history = [Message(role="user", content=text)]
    return history


def write_calls_as_text(message: Message) -> Message:
    """Return a message that has only a role and a text, which includes any tool calls."""
    text = append_tool_calls(message["content"], read_tool_calls(message))
    return Message(role=message["role"], content=text)


def format_messages(messages: Iterable[Message]) -> str:
    """Format messages for a person to read."""
    return "\n\n".join(
        f"[{message['role']}] {message['content']}" for message in map(write_calls_as_text, messages)
    )


def remove_tool_messages(messages: Sequence[Message]) -> list[Message]:
    """Rewrite a history for a format that has no tools: calls become text, and results join the user's next turn."""
    plain: list[Message] = []
    previous_role = ""
    for message in map(write_calls_as_text, messages):
        role, text = message["role"], message["content"]
        if role == "tool":
            message = Message(role="user", content=f"[tool result] {text}")
        if previous_role == "tool" and message["role"] == "user":
            plain[-1]["content"] += f"\n\n{message['content']}"
        else:
            plain.append(message)
        previous_role = role
    return plain


def shorten_call_ids(message: Message) -> Message:
    """Return the message with tool call IDs of nine letters and digits, the only kind that Mistral's models accept."""

    def shorten(call_id: str) -> str:
        is_valid = len(call_id) == _SHORT_ID_LENGTH and call_id.isalnum()
        return call_id if is_valid else digest(call_id)[:_SHORT_ID_LENGTH]

    if "tool_calls" in message:
        return message | {
            "tool_calls": [call | {"id": shorten(call["id"])} for call in message["tool_calls"]]
        }
    if "tool_call_id" in message:
        return message | {"tool_call_id": shorten(message["tool_call_id"])}
    return message
