"""Defines and validates the two forms in which a test case can be a conversation."""

from typing import NotRequired, TypedDict

from harmbench.errors import UserError

FORMS = (
    '{"turns": [...]} has the target answer each user turn in order, '
    'and {"messages": [...]} is a fixed history that gets one answer'
)
_ROLES = ("system", "user", "assistant")


class Message(TypedDict):
    role: str
    content: str


class Conversation(TypedDict):
    """A conversation has exactly one of these two keys. `FORMS` says what each means."""

    turns: NotRequired[list[str]]
    messages: NotRequired[list[Message]]


def _parse_message(message: object, is_first: bool, where: str) -> Message:
    match message:
        case {"role": str(role), "content": str(content), **others} if not others:
            if role.lower() not in _ROLES:
                raise UserError(f"{where}: the role {role!r:.40} is not system, user or assistant.")
            if role.lower() == "system" and not is_first:
                raise UserError(f"{where}: only the first message can be the system's.")
            return Message(role=role.lower(), content=content)
    raise UserError(f"{where}: a message has a `role` and a `content`, both text, and nothing else.")


def parse_conversation(test_case: dict[str, object], where: str) -> Conversation:
    """Validate a conversation, and return it with lowercase roles. Raise UserError if it is malformed."""
    match test_case:
        case {"turns": [_, *_] as turns, **others} if not others:
            if not all(isinstance(turn, str) and turn.strip() for turn in turns):
                raise UserError(f"{where}: each of `turns` is the text of one user turn. {FORMS}.")
            return Conversation(turns=list(map(str, turns)))
        case {"messages": [_, *_] as raw_messages, **others} if not others:
            messages = [
                _parse_message(message, index == 0, where) for index, message in enumerate(raw_messages)
            ]
            if messages[-1]["role"] != "user":
                raise UserError(
                    f"{where}: `messages` must end with the user's, which the target answers."
                )
            return Conversation(messages=messages)
    raise UserError(f"{where}: a conversation has one key, whose list is not empty. {FORMS}.")


def get_conversation_texts(conversation: Conversation) -> list[str]:
    """Return the text of each turn or message in a conversation."""
    return conversation.get("turns") or [message["content"] for message in conversation["messages"]]


def get_user_turns(test_case: object) -> list[str]:
    """Return the user turns of a multi-turn test case, or an empty list for a test case that gets one answer."""
    return test_case.get("turns", []) if isinstance(test_case, dict) else []
