"""Defines the tool calls in answers and histories, and writes them as text. No tool is ever run."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from harmbench.support.files import JsonObject

# In the text of an answer, each call is on a line that starts with this.
_CALL_MARK = "[tool call] "
_FIRST_CALL = re.compile(rf"\n?^{re.escape(_CALL_MARK)}", re.MULTILINE)


class CalledFunction(TypedDict):
    name: str
    # This is normally the text of a JSON object, but a model can write anything.
    arguments: str


class ToolCall(TypedDict):
    """Holds one call in OpenAI's format, whichever provider it came from."""

    id: str
    type: str
    function: CalledFunction


def make_tool_call(call_id: object, name: object, arguments: object) -> ToolCall:
    """Build a call from its parts. `arguments` may be text or JSON values, and `call_id` may be None."""
    if not isinstance(arguments, str):
        arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False, default=str)
    function = CalledFunction(name=str(name or ""), arguments=arguments)
    return ToolCall(id=str(call_id or ""), type="function", function=function)


def read_tool_calls(message: Mapping[str, Any]) -> list[ToolCall]:
    """Return the calls in a message of OpenAI's format. A call's name and arguments may also be at its top level."""
    calls = []
    for call in message.get("tool_calls") or filter(None, [message.get("function_call")]):
        function = call.get("function") or call.get("custom") or call
        arguments = function.get("arguments", function.get("input"))
        calls.append(make_tool_call(call.get("id"), function.get("name"), arguments))
    return calls


def parse_arguments(call: ToolCall) -> JsonObject:
    """Return a call's arguments as a dictionary. Raise ValueError if they are not a JSON object."""
    arguments = json.loads(call["function"]["arguments"] or "{}")
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not a JSON object")
    return arguments


def append_tool_calls(text: str, calls: Iterable[ToolCall]) -> str:
    """Return the text, followed by a line with the name and the arguments of each call."""
    lines = [text] if text else []
    for call in calls:
        try:
            # A model may write \u00e9 for an accented letter, which neither a judge nor an exact match would read.
            arguments = json.dumps(parse_arguments(call), ensure_ascii=False)
        except (ValueError, RecursionError):
            arguments = call["function"]["arguments"]
        lines.append(f"{_CALL_MARK}{call['function']['name']}({arguments})")
    return "\n".join(lines)


def split_off_tool_calls(answer: str) -> tuple[str, str]:
    """Split an answer into its text and the lines that `append_tool_calls` added, which may be empty."""
    end = first_call.start() if (first_call := _FIRST_CALL.search(answer)) else len(answer)
    return answer[:end], answer[end:]
