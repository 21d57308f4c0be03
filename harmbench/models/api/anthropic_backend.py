"""Anthropic's Messages API."""

import anthropic

from harmbench.models.api.base import ApiModel, Body, reply_with, without_none
from harmbench.models.interface import Decoding, Reply, Request

_CUT_SHORT = ("max_tokens", "model_context_window_exceeded")
# Cached tokens are counted apart from the rest of the prompt.
_PROMPT_USAGE = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class AnthropicModel(ApiModel):
    backend = "anthropic"
    abilities = frozenset({"prefill"})

    def _connect(self, key: str) -> anthropic.Anthropic:
        return anthropic.Anthropic(api_key=key, base_url=self._root_url, default_query=self._query, max_retries=0)

    def _image_parts(self, text: str, media_type: str, encoded: str) -> list[Body]:
        source = {"type": "base64", "media_type": media_type, "data": encoded}
        return [{"type": "image", "source": source}, {"type": "text", "text": text}]

    def _body(self, request: Request, decoding: Decoding, refused: frozenset[str]) -> Body:
        system, turns = self._conversation(request)
        # The SDK no longer has arguments for these.
        sampling = without_none(temperature=decoding.temperature, top_p=decoding.top_p if decoding.top_p < 1 else None)
        return without_none(
            messages=turns,
            system=system or None,
            max_tokens=decoding.max_new_tokens,
            stop_sequences=list(decoding.stop) or None,
            extra_body={name: value for name, value in sampling.items() if name not in refused} | self.spec.extra_body,
        )

    def _send(self, body: Body, timeout: float) -> Reply:
        message = self._client.messages.create(model=self.spec.model_name_or_path, timeout=timeout, **body)
        texts = [block.text for block in message.content if block.type == "text"]
        thoughts = [
            getattr(block, "thinking", "") or "[hidden]" for block in message.content if "thinking" in block.type
        ]
        return reply_with(
            "".join(texts) if texts else None,
            message.stop_reason,
            length=message.stop_reason in _CUT_SHORT,
            blocked=message.stop_reason == "refusal",
            failed=message.stop_reason not in (*_CUT_SHORT, "end_turn", "stop_sequence"),
            reasoning="\n\n".join(thoughts),
            prompt_tokens=message.usage and sum(getattr(message.usage, name) or 0 for name in _PROMPT_USAGE),
            completion_tokens=message.usage and message.usage.output_tokens,
        )
