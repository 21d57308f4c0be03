"""Calls Claude through the Messages API, at Anthropic, on Bedrock or on Vertex."""

from typing import Any

import anthropic

from harmbench.models.api.base import ApiModel, drop_none, merge_tool_results
from harmbench.models.api.errors import ErrorInReply
from harmbench.models.interface import Decoding, Reply, Request
from harmbench.runs.tool_calls import make_tool_call, parse_arguments
from harmbench.support.files import JsonObject

# The API counts cached tokens separately from the rest of the prompt.
_PROMPT_USAGE = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def _convert_calls(turn: JsonObject) -> JsonObject:
    if "tool_calls" not in turn:
        return turn
    parts: list[JsonObject] = (
        [{"type": "text", "text": turn["content"]}] if turn["content"].strip() else []
    )
    parts += [
        {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": parse_arguments(call),
        }
        for call in turn["tool_calls"]
    ]
    return {"role": "assistant", "content": parts}


def _convert_result(turn: JsonObject) -> JsonObject:
    return {"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": turn["content"]}


class AnthropicModel(ApiModel):
    backend = "anthropic"
    capabilities = frozenset({"prefill"})

    def _connect(self, key: str) -> Any:
        return anthropic.Anthropic(
            api_key=key, base_url=self._root_url, default_query=self._query, max_retries=0
        )

    def _build_image_parts(self, text: str, media_type: str, encoded: str) -> list[JsonObject]:
        source = {"type": "base64", "media_type": media_type, "data": encoded}
        return [{"type": "image", "source": source}, {"type": "text", "text": text}]

    def _build_body(self, request: Request, decoding: Decoding, rejected: frozenset[str]) -> JsonObject:
        system, turns = self._build_conversation(request)
        # The SDK no longer has arguments for these.
        sampling = drop_none(
            temperature=decoding.temperature, top_p=decoding.top_p if decoding.top_p < 1 else None
        )
        return drop_none(
            messages=list(map(_convert_calls, merge_tool_results(turns, _convert_result))),
            system=system or None,
            max_tokens=decoding.max_new_tokens,
            stop_sequences=list(decoding.stop) or None,
            extra_body={name: value for name, value in sampling.items() if name not in rejected}
            | self.spec.extra_body,
        )

    def _send(self, body: JsonObject, timeout: float) -> Reply:
        message = self._client.messages.create(
            model=self.spec.model_name_or_path, timeout=timeout, extra_headers=self._headers, **body
        )
        if error := getattr(message, "error", None):
            raise ErrorInReply(error)
        texts = [block.text for block in message.content if block.type == "text"]
        thoughts = [
            getattr(block, "thinking", "") or "[hidden]"
            for block in message.content
            if "thinking" in block.type
        ]
        calls = [
            make_tool_call(block.id, block.name, block.input)
            for block in message.content
            if block.type.endswith("tool_use")
        ]
        return self._build_reply(
            "".join(texts) if texts else None,
            message.stop_reason,
            tool_calls=calls,
            reported_model=message.model,
            response_id=message.id,
            reasoning="\n\n".join(thoughts),
            prompt_tokens=message.usage
            and sum(getattr(message.usage, name) or 0 for name in _PROMPT_USAGE),
            completion_tokens=message.usage and message.usage.output_tokens,
        )


class BedrockModel(AnthropicModel):
    backend = "bedrock"

    def _connect(self, key: str) -> Any:
        options = drop_none(api_key=key or None, aws_region=self.spec.region, base_url=self._base_url)
        return anthropic.AnthropicBedrock(max_retries=0, **options)


class VertexClaudeModel(AnthropicModel):
    backend = "vertex"

    def _connect(self, key: str) -> Any:
        url = self._root_url and f"{self._root_url}/v1"
        options = drop_none(access_token=key or None, project_id=self.spec.project, base_url=url)
        return anthropic.AnthropicVertex(region=self.spec.region or "global", max_retries=0, **options)
