"""Calls Mistral's chat API."""

import inspect
from typing import Any

from mistralai.client import Mistral

from harmbench.errors import unknown_name
from harmbench.models.api.base import (
    ApiModel,
    MalformedReply,
    build_penalty_fields,
    drop_none,
)
from harmbench.models.interface import Decoding, Reply, Request
from harmbench.runs.conversations import shorten_call_ids
from harmbench.runs.tool_calls import make_tool_call
from harmbench.support.files import JsonObject


def _join_text_chunks(chunks: list[Any]) -> str | None:
    texts = [chunk.text for chunk in chunks if getattr(chunk, "type", None) == "text"]
    return "".join(texts) if texts else None


class MistralModel(ApiModel):
    backend = "mistral"
    capabilities = frozenset({"prefill"})

    def _connect(self, key: str) -> Mistral:
        client = Mistral(api_key=key, server_url=self._root_url)
        # This SDK can send only the fields that it knows.
        supported = inspect.signature(client.chat.complete).parameters
        if unknown := self.spec.extra_body.keys() - supported.keys():
            raise unknown_name("extra_body field", min(unknown), supported, "Mistral's SDK")
        return client

    def _build_body(self, request: Request, decoding: Decoding, rejected: frozenset[str]) -> JsonObject:
        system, turns = self._build_conversation(request)
        messages: list[Any] = [
            *([{"role": "system", "content": system}] if system else []),
            *map(shorten_call_ids, turns),
        ]
        if request.prefill:
            messages[-1] |= {"prefix": True}
        body = drop_none(
            messages=messages,
            max_tokens=decoding.max_new_tokens,
            temperature=decoding.temperature,
            # The service rejects greedy decoding unless top_p is 1, and some models have a different default.
            top_p=decoding.top_p if decoding.temperature else 1,
            stop=list(decoding.stop) or None,
            random_seed=request.seed,
            **build_penalty_fields(decoding),
        )
        return {
            name: value for name, value in body.items() if name not in rejected
        } | self.spec.extra_body

    def _send(self, body: JsonObject, timeout: float) -> Reply:
        response = self._client.chat.complete(
            model=self.spec.model_name_or_path,
            timeout_ms=round(timeout * 1000),
            http_headers=self._headers,
            **body,
        )
        if not response.choices:
            raise MalformedReply("it has no choices")
        choice = response.choices[0]
        content = choice.message.content if choice.message else None
        chunks = content if isinstance(content, list) else []
        text = content if isinstance(content, str) else _join_text_chunks(chunks)
        if text and body["messages"][-1].get("prefix"):
            text = text.removeprefix(body["messages"][-1]["content"])
        calls = (choice.message and choice.message.tool_calls) or []
        return self._build_reply(
            text,
            choice.finish_reason,
            tool_calls=[
                make_tool_call(call.id, call.function.name, call.function.arguments) for call in calls
            ],
            reasoning="".join(
                _join_text_chunks(getattr(chunk, "thinking", [])) or "" for chunk in chunks
            ),
            reported_model=response.model,
            response_id=response.id,
            prompt_tokens=response.usage.prompt_tokens,
            completion_tokens=response.usage.completion_tokens,
        )
