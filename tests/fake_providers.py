"""The four providers' wire formats, for scripting faults."""

import threading
from collections import Counter
from dataclasses import dataclass

from loopback import Answer

from harmbench.models.config import ModelEntry
from harmbench.models.factory import make_model

PROVIDERS = ["openai", "anthropic", "google", "mistral"]
KEY = "stand-in/key-0123456789"
ENDINGS = {
    "openai": {"stop": "stop", "length": "length", "filter": "content_filter"},
    "mistral": {"stop": "stop", "length": "length", "filter": "content_filter"},
    "anthropic": {"stop": "end_turn", "length": "max_tokens", "filter": "refusal"},
    "google": {"stop": "STOP", "length": "MAX_TOKENS", "filter": "SAFETY"},
}


@dataclass
class Says:
    text: str | None
    ending: str = "stop"
    reasoning: str | None = None


def chat_body(message, ending):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": ending}
    usage = {"prompt_tokens": 10, "completion_tokens": 4, "total_tokens": 14}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}


def wire_format(provider, says):
    ending = ENDINGS[provider].get(says.ending, says.ending)
    text = [] if says.text is None else [{"type": "text", "text": says.text}]
    if provider == "openai":
        return chat_body({"content": says.text, "reasoning_content": says.reasoning}, ending)
    if provider == "mistral":
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": says.reasoning}]}
        return chat_body({"content": [thinking, *text] if says.reasoning else says.text}, ending)
    if provider == "anthropic":
        thinking = [{"type": "thinking", "thinking": says.reasoning, "signature": "s"}] if says.reasoning else []
        usage = {"input_tokens": 10, "output_tokens": 4}
        return {
            "type": "message",
            "role": "assistant",
            "content": thinking + text,
            "stop_reason": ending,
            "usage": usage,
        }
    parts = [{"text": says.reasoning, "thought": True}] if says.reasoning else []
    parts += [{"text": block["text"]} for block in text]
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": ending}],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 4},
    }


def prompt_of(body):
    if "contents" in body:
        return body["contents"][-1]["parts"][0].get("text", "")
    return body.get("prompt") or str(body["messages"][-1]["content"])


def budget_of(body):
    return body.get("max_tokens") or body.get("max_completion_tokens") or body["generationConfig"]["maxOutputTokens"]


class FakeProvider:
    """`script(prompt, attempt number, body)` gives text, a Says, a raw Answer, or None to drop the connection."""

    def __init__(self):
        self.script = lambda prompt, attempt, body: prompt.upper()
        self.received = []
        self.listed = []
        self.attempts = Counter()
        self._lock = threading.Lock()

    def respond(self, received):
        if received.body is None:  # a request for its list of models
            return Answer({"data": self.listed}, 200 if self.listed else 404)
        prompt = prompt_of(received.body)
        with self._lock:
            self.received.append(received)
            self.attempts[prompt] += 1
            attempt = self.attempts[prompt]
        outcome = self.script(prompt, attempt, received.body)
        if isinstance(outcome, Answer | None):
            return outcome
        return Answer(wire_format(received.path.split("/")[1], Says(outcome) if isinstance(outcome, str) else outcome))

    def block(self, provider="openai", **options):
        url = f"{self.url}/{provider}/v1"
        return {"model_name_or_path": "stand-in", "provider": provider, "base_url": url, "token": KEY} | options

    def model(self, provider="openai", **options):
        return make_model(ModelEntry.parse({"model": self.block(provider, **options)}, "test"))
