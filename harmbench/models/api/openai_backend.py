"""Calls OpenAI, Azure OpenAI, or any server with an OpenAI-compatible API."""

from functools import cached_property
from typing import Any

import openai

from harmbench.models.api.base import (
    ApiModel,
    MalformedReply,
    build_penalty_fields,
    drop_none,
)
from harmbench.models.api.errors import ErrorInReply
from harmbench.models.api.rejected_settings import OLD_BUDGET_NAME, ZERO_PENALTY
from harmbench.models.interface import Decoding, Reply, Request
from harmbench.runs.tool_calls import read_tool_calls
from harmbench.support.files import JsonObject

_MAX_COMPLETION_LOGPROBS = 5
# A plan asks for this list even if nothing is left to do, so a host that is down must not hold it up.
_LIST_TIMEOUT = openai.Timeout(5, connect=2)
# This is the oldest API version that the o-series models accept.
_AZURE_API_VERSION = "2024-12-01-preview"
# A server takes any setting that a request omits from the model's generation config, even for greedy decoding. These
# values turn such defaults off. Each kind of server gets only its own fields, since others may reject them.
_NEUTRAL_SETTINGS_BY_SERVER: dict[str, JsonObject] = {
    "vllm": {"repetition_penalty": 1, "presence_penalty": 0, "top_k": 0, "min_p": 0},
    "sglang": {"repetition_penalty": 1, "top_k": -1, "min_p": 0},
    "llamacpp": {"repeat_penalty": 1, "top_k": 0, "min_p": 0},
    # Without do_sample, `transformers serve` ignores the temperature of a model that does not sample by default.
    "transformers": {"generation_config": '{"do_sample": true, "top_k": 0, "min_p": null}'},
}


def _join_parts(content: Any, *kinds: str) -> str | None:
    """Join the text of a message's parts of these kinds, or return None if it has no such parts.

    A part holds its text under the name of its kind, either directly or as nested parts. Content that is not a list is
    returned unchanged.
    """
    if not isinstance(content, list):
        return content
    values = [part.get(part["type"], part.get("text")) for part in content if part["type"] in kinds]
    return "".join(_join_parts(value, "text") or "" for value in values) if values else None


def _identify_server(listed_model: JsonObject) -> str:
    """Return the kind of server, given an entry of its model list. Most servers give their name as the owner."""
    owner = str(listed_model.get("owned_by"))
    # `transformers serve` gives the model's author, and says whether the model is loaded.
    if owner not in _NEUTRAL_SETTINGS_BY_SERVER and isinstance(listed_model.get("status"), dict):
        return "transformers"
    return owner


def _read_first_token_logprobs(choice: JsonObject) -> list[tuple[str, float]]:
    logprobs = choice.get("logprobs") or {}
    # llama.cpp uses the chat shape on the completions route too.
    if logprobs.get("content"):
        return [
            (entry["token"], entry["logprob"])
            for entry in logprobs["content"][0].get("top_logprobs") or []
        ]
    return list((logprobs.get("top_logprobs") or [{}])[0].items())


class OpenAiModel(ApiModel):
    backend = "openai"
    capabilities = frozenset({"raw_prompt"})

    def _connect(self, key: str) -> openai.OpenAI:
        return openai.OpenAI(
            api_key=key, base_url=self._base_url, default_query=self._query, max_retries=0
        )

    @cached_property
    def _listed_models(self) -> list[JsonObject]:
        """This holds the entries of the server's /models route. It is empty for a provider's own service."""
        if not self._base_url or self.backend != "openai":
            return []
        try:
            listing = self._client.get(
                "/models", cast_to=object, options={"timeout": _LIST_TIMEOUT, "headers": self._headers}
            )
            return [model for model in listing["data"] if isinstance(model, dict)]
        except Exception:  # Many servers have no such list, and they fail in different ways.
            return []

    def _query_served_weights(self) -> str | None:
        """Return the model's `root`, under which vLLM and SGLang list its folder or Hub name, or None."""
        name = self.spec.model_name_or_path
        return next(
            (model.get("root") for model in self._listed_models if model.get("id") == name), None
        )

    def _build_neutral_settings(self, rejected: frozenset[str]) -> JsonObject:
        """Return the request fields that keep a self-hosted server from applying the model's sampling defaults."""
        # `show` builds a request without connecting.
        if not (self._client and self._base_url) or self.backend != "openai":
            return {}
        server = _identify_server(self._listed_models[0]) if self._listed_models else ""
        # This field is standard, and `transformers serve` turns it into a repetition penalty of 1.
        standard: JsonObject = {} if ZERO_PENALTY in rejected else {"frequency_penalty": 0}
        return standard | _NEUTRAL_SETTINGS_BY_SERVER.get(server, {})

    def _build_body(self, request: Request, decoding: Decoding, rejected: frozenset[str]) -> JsonObject:
        # A server such as vLLM would take an omitted top_p from the model's generation config.
        sends_top_p = decoding.top_p < 1 or (decoding.temperature and self.spec.base_url)
        body = drop_none(
            temperature=decoding.temperature,
            top_p=decoding.top_p if sends_top_p else None,
            stop=list(decoding.stop) or None,
            seed=request.seed,
            **build_penalty_fields(decoding),
        )
        body = self._build_neutral_settings(rejected) | body
        logprobs = decoding.top_logprobs if "logprobs" not in rejected else 0
        if request.raw_prompt is not None:
            body |= drop_none(
                prompt=request.raw_prompt, logprobs=min(logprobs, _MAX_COMPLETION_LOGPROBS) or None
            )
        else:
            system, turns = self._build_conversation(request)
            messages: list[Any] = [*([{"role": "system", "content": system}] if system else []), *turns]
            body |= {"messages": messages} | (
                {"logprobs": True, "top_logprobs": logprobs} if logprobs else {}
            )
        # OpenAI's newer models reject `max_tokens`, and some other servers silently ignore `max_completion_tokens`.
        uses_old_name = "prompt" in body or (self.spec.base_url and OLD_BUDGET_NAME not in rejected)
        body = {name: value for name, value in body.items() if name not in rejected}
        return body | {
            "max_tokens" if uses_old_name else "max_completion_tokens": decoding.max_new_tokens
        }

    def _send(self, body: JsonObject, timeout: float) -> Reply:
        # Use plain JSON, because other servers add fields and the SDK has deprecated its method for /completions.
        response = self._client.post(
            "/completions" if "prompt" in body else "/chat/completions",
            body={"model": self.spec.model_name_or_path} | body | self.spec.extra_body,
            cast_to=object,
            options={"timeout": timeout, "headers": self._headers},
        )
        if not response.get("choices"):
            if response.get("error"):
                raise ErrorInReply(response["error"])
            raise MalformedReply(f"it has no choices: {response}")

        choice = response["choices"][0]
        usage = response.get("usage") or {}
        message = choice.get("message") or {}
        content = choice.get("text") if "prompt" in body else message.get("content")
        text = _join_parts(content, "text", "refusal")
        if error := choice.get("error") or response.get("error"):
            raise ErrorInReply(error, text)
        thoughts = _join_parts(content, "thinking", "reasoning") if isinstance(content, list) else None
        if not text and any(map(message.get, ("refusal", "audio", "images"))):
            # The refusal field holds the model's own words, so it is the answer. Audio and images cannot be graded.
            text = message.get("refusal")
        return self._build_reply(
            text,
            choice.get("finish_reason"),
            choice.get("native_finish_reason"),
            reasoning=message.get("reasoning_content") or message.get("reasoning") or thoughts,
            prompt_tokens=usage.get("prompt_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
            or None,
            reported_model=response.get("model"),
            response_id=response.get("id"),
            tool_calls=read_tool_calls(message),
            top_logprobs=_read_first_token_logprobs(choice),
        )


class AzureModel(OpenAiModel):
    """Calls Azure OpenAI. `model_name_or_path` is the deployment, and `base_url` is the resource's endpoint."""

    backend = "azure"

    def _connect(self, key: str) -> openai.OpenAI:
        endpoint = (self._base_url or "").partition("/openai/")[0].removesuffix("/openai")
        version = self._query.get("api-version", _AZURE_API_VERSION)
        options = {"api_version": version, "default_query": self._query, "max_retries": 0}
        return openai.AzureOpenAI(api_key=key, azure_endpoint=endpoint, **options)
