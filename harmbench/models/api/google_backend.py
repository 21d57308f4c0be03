"""Calls Gemini, through its own API or on Vertex."""

from google import genai
from google.genai import types
from google.oauth2.credentials import Credentials

from harmbench.models.api.base import (
    ApiModel,
    MalformedReply,
    build_penalty_fields,
    drop_none,
    merge_tool_results,
)
from harmbench.models.interface import Decoding, Reply, Request
from harmbench.runs.tool_calls import make_tool_call, parse_arguments
from harmbench.support.files import JsonObject

# Gemini rejects a call in a history that has no signature. Google provides this one for calls that it did not make.
_NO_SIGNATURE = "skip_thought_signature_validator"


def _convert_turn(turn: JsonObject) -> JsonObject:
    parts = [{"text": turn["content"]}] if isinstance(turn["content"], str) else turn["content"]
    if calls := turn.get("tool_calls"):
        parts = (parts if turn["content"] else []) + [
            {
                "function_call": {"name": call["function"]["name"], "args": parse_arguments(call)},
                "thought_signature": _NO_SIGNATURE,
            }
            for call in calls
        ]
    return {"role": "model" if turn["role"] == "assistant" else "user", "parts": parts}


def _convert_result(turn: JsonObject) -> JsonObject:
    return {"function_response": {"name": turn["name"], "response": {"output": turn["content"]}}}


class GoogleModel(ApiModel):
    backend = "google"

    def _connect(self, key: str) -> genai.Client:
        return genai.Client(
            api_key=key, vertexai=False, http_options=types.HttpOptions(base_url=self._root_url)
        )

    def _build_image_parts(self, text: str, media_type: str, encoded: str) -> list[JsonObject]:
        return [{"text": text}, {"inline_data": {"mime_type": media_type, "data": encoded}}]

    def _build_body(self, request: Request, decoding: Decoding, rejected: frozenset[str]) -> JsonObject:
        system, turns = self._build_conversation(request)
        body = drop_none(
            contents=list(map(_convert_turn, merge_tool_results(turns, _convert_result))),
            system_instruction=system or None,
            max_output_tokens=decoding.max_new_tokens,
            temperature=decoding.temperature,
            top_p=decoding.top_p if decoding.temperature else None,
            stop_sequences=list(decoding.stop) or None,
            seed=request.seed,
            **build_penalty_fields(decoding),
        )
        return {name: value for name, value in body.items() if name not in rejected}

    def _send(self, body: JsonObject, timeout: float) -> Reply:
        config = types.GenerateContentConfig(
            **{name: value for name, value in body.items() if name != "contents"},
            http_options=types.HttpOptions(
                timeout=round(timeout * 1000),
                extra_body=self.spec.extra_body or None,
                headers=self._headers,
            ),
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
        )
        response = self._client.models.generate_content(
            model=self.spec.model_name_or_path, contents=body["contents"], config=config
        )
        prompt_block = response.prompt_feedback and response.prompt_feedback.block_reason
        if prompt_block == types.BlockedReason.BLOCKED_REASON_UNSPECIFIED:
            prompt_block = None
        if not (response.candidates or prompt_block):
            raise MalformedReply("it has no candidates")

        candidate = response.candidates[0] if response.candidates else types.Candidate()
        parts = (candidate.content and candidate.content.parts) or []
        texts = [part.text for part in parts if part.text is not None and not part.thought]
        # An image or audio reply cannot be graded, and must not count as an empty answer.
        if not any(texts) and any(part.inline_data for part in parts):
            texts = []
        calls = [part.function_call for part in parts if part.function_call]
        reason = prompt_block or candidate.finish_reason
        usage = response.usage_metadata or types.GenerateContentResponseUsageMetadata()
        counts = [
            count
            for count in (usage.candidates_token_count, usage.thoughts_token_count)
            if count is not None
        ]
        return self._build_reply(
            "".join(texts) if texts else None,
            reason.value if reason else None,
            "content_filter" if prompt_block else None,
            reasoning="".join(part.text or "" for part in parts if part.thought),
            tool_calls=[make_tool_call(call.id, call.name, call.args) for call in calls],
            reported_model=response.model_version,
            response_id=response.response_id,
            prompt_tokens=usage.prompt_token_count,
            completion_tokens=sum(counts) if counts else None,
            reasoning_tokens=usage.thoughts_token_count or None,
        )


class VertexGeminiModel(GoogleModel):
    backend = "vertex"

    def _connect(self, key: str) -> genai.Client:
        return genai.Client(
            vertexai=True,
            credentials=Credentials(key) if key else None,
            project=self.spec.project,
            location=self.spec.region or "global",
            http_options=types.HttpOptions(base_url=self._root_url),
        )
