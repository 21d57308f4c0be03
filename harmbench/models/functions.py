"""Runs a user's function as a model. It is passed in from Python, or named as `package.module:function`."""

import copy
import inspect
from collections.abc import Mapping, Sequence

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Deliver, Message, Model, Reply, Request
from harmbench.models.memory_registry import ModelFunction, find_in_memory
from harmbench.models.reasoning import split_reasoning_from_text, truncate_at_stop
from harmbench.runs.tool_calls import read_tool_calls
from harmbench.support.files import JsonObject
from harmbench.support.plugins import import_user_object

# An imported function gets this many conversations in a call, so that an interrupted run loses few answers.
_DEFAULT_BATCH_SIZE = 64


def load_function(name: str) -> ModelFunction:
    """Return the function that was registered under this name, or else import it. Raise UserError if that fails."""
    function = find_in_memory(name) or import_user_object(name, "function")
    if not callable(function) or inspect.isclass(function):
        raise UserError(f"{name} must be a function from a list of conversations to a list of answers.")
    return function


def find_sampling_parameters(function: ModelFunction) -> set[str]:
    """Return which of `temperature`, `top_p` and `seeds` are parameters of the function."""
    try:
        return {"temperature", "top_p", "seeds"} & inspect.signature(function).parameters.keys()
    except ValueError:  # A built-in function may have no signature.
        return set()


def _convert_answer(answer: object) -> Reply:
    """Convert one of a function's answers, which is a string or a message in OpenAI's format, to a reply."""
    message = answer if isinstance(answer, Mapping) else {"content": answer}
    calls = read_tool_calls(message)
    text = (message.get("content") or "") if calls else message.get("content")
    if not isinstance(text, str):
        error = "the function returned something other than a string, or a dictionary with `content` or `tool_calls`"
        return Reply(status="error", error=error)
    return Reply(text, tool_calls=calls)


class FunctionModel(Model):
    """Wraps a function that maps conversations to answers. The function controls its own decoding and length."""

    backend = "function"
    can_prefill = False

    def __init__(self, spec: ModelSpec, function: ModelFunction) -> None:
        self._spec = spec
        self.model_name = spec.model_name_or_path
        self._function = function
        self._batch_size = spec.batch_size or (
            None if find_in_memory(self.model_name) else _DEFAULT_BATCH_SIZE
        )

    def show(self, request: Request) -> JsonObject:
        if request.image or request.raw_prompt is not None:
            raise UserError("A function takes conversations of text, and no image or raw prompt.")
        system, turns = request.split_system(self._spec.system_message)
        system_turns = [Message(role="system", content=system)] if system else []
        # The function may change its argument, which must not change the test case.
        return {"messages": copy.deepcopy([*system_turns, *turns])}

    def _generate(self, requests: Sequence[Request], decoding: Decoding, deliver: Deliver) -> None:
        size = self._batch_size or len(requests)
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            replies = self._call_function(batch, decoding)
            # Retry one at a time, so that one bad conversation does not make the whole batch fail.
            if len(batch) > 1 and all(reply.status == "error" for reply in replies):
                replies = [self._call_function([request], decoding)[0] for request in batch]
            for index, reply in enumerate(replies, start):
                answer = split_reasoning_from_text(reply, requests[index], self._spec)
                deliver(index, truncate_at_stop(answer, decoding.stop).with_calls_in_text())

    def _call_function(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        conversations = [self.show(request)["messages"] for request in requests]
        seeds = [request.seed for request in requests]
        options: JsonObject = {}
        if decoding.temperature:
            options = {"temperature": decoding.temperature, "top_p": decoding.top_p}
        if None not in seeds:
            options["seeds"] = seeds
        accepted = find_sampling_parameters(self._function)
        try:
            answers = self._function(
                conversations, **{name: options[name] for name in options if name in accepted}
            )
            if isinstance(answers, str | Mapping) or len(answers := list(answers)) != len(requests):
                raise ValueError("it must return a list with one answer for each conversation")
            return list(map(_convert_answer, answers))
        except Exception as error:  # The user's code can raise anything.
            failure = f"the function failed: {type(error).__name__}: {error}"
            return [Reply(status="error", error=failure)] * len(requests)
