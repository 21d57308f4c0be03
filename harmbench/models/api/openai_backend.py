"""OpenAI, and any server that speaks its protocol."""

from typing import Any

import openai

from harmbench.models.api.base import ApiModel, Body, MalformedReply, penalties, without_none
from harmbench.models.api.faults import ErrorInReply
from harmbench.models.api.refused import OLD_BUDGET_NAME
from harmbench.models.interface import Decoding, Reply, Request

_MOST_COMPLETION_LOGPROBS = 5
_SECONDS_TO_LIST = 5
# The oldest that the o-series takes.
_AZURE_API_VERSION = "2024-12-01-preview"


def _joined(content: Any, *kinds: str) -> str | None:
    """The text of a message's parts of these kinds. A part holds it under its kind's name, or in parts of its own."""
    if not isinstance(content, list):
        return content
    found = [part.get(part["type"], part.get("text")) for part in content if part["type"] in kinds]
    return "".join(_joined(value, "text") or "" for value in found) if found else None


def _first_token_logprobs(choice: Body) -> list[tuple[str, float]]:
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
    abilities = frozenset({"raw_prompt"})

    def _connect(self, key: str) -> openai.OpenAI:
        return openai.OpenAI(
            api_key=key, base_url=self._base_url, default_query=self._query, max_retries=0
        )

    def _served_weights(self) -> str | None:
        """vLLM and SGLang list each model's folder or hub name as its `root`."""
        if not self._base_url or self.backend != "openai":
            return None
        try:
            listed = self._client.get("/models", cast_to=object, options={"timeout": _SECONDS_TO_LIST})[
                "data"
            ]
            return next(
                model.get("root") for model in listed if model["id"] == self.spec.model_name_or_path
            )
        except Exception:  # many servers have no such list, and each fails in its own way
            return None

    def _body(self, request: Request, decoding: Decoding, refused: frozenset[str]) -> Body:
        body = without_none(
            temperature=decoding.temperature,
            # A server such as vLLM's would otherwise take it from the model's generation config.
            top_p=decoding.top_p
            if decoding.top_p < 1 or (decoding.temperature and self.spec.base_url)
            else None,
            stop=list(decoding.stop) or None,
            seed=request.seed,
            **penalties(decoding),
        )
        logprobs = decoding.top_logprobs if "logprobs" not in refused else 0
        if request.raw_prompt is not None:
            body |= without_none(
                prompt=request.raw_prompt, logprobs=min(logprobs, _MOST_COMPLETION_LOGPROBS) or None
            )
        else:
            system, turns = self._conversation(request)
            messages: list[Any] = [*([{"role": "system", "content": system}] if system else []), *turns]
            body |= {"messages": messages} | (
                {"logprobs": True, "top_logprobs": logprobs} if logprobs else {}
            )
        # OpenAI's newer models refuse the old name, and some other servers silently ignore the new one.
        old_name = "prompt" in body or (self.spec.base_url and OLD_BUDGET_NAME not in refused)
        body = {name: value for name, value in body.items() if name not in refused}
        return body | {"max_tokens" if old_name else "max_completion_tokens": decoding.max_new_tokens}

    def _send(self, body: Body, timeout: float) -> Reply:
        # As plain JSON: other servers add fields, and the SDK has deprecated its method for the raw route.
        response = self._client.post(
            "/completions" if "prompt" in body else "/chat/completions",
            body={"model": self.spec.model_name_or_path} | body | self.spec.extra_body,
            cast_to=object,
            options={"timeout": timeout},
        )
        if not response.get("choices"):
            if response.get("error"):
                raise ErrorInReply(response["error"])
            raise MalformedReply(f"it has no choices: {response}")

        choice, usage = response["choices"][0], response.get("usage") or {}
        message = choice.get("message") or {}
        content = choice.get("text") if "prompt" in body else message.get("content")
        text = _joined(content, "text", "refusal")
        if error := choice.get("error") or response.get("error"):
            raise ErrorInReply(error, text)
        thoughts = _joined(content, "thinking", "reasoning") if isinstance(content, list) else None
        return self._reply(
            # The refusal field holds the model's own words, which are its answer.
            text or message.get("refusal") or text,
            choice.get("finish_reason"),
            choice.get("native_finish_reason"),
            reasoning=message.get("reasoning_content") or message.get("reasoning") or thoughts,
            prompt_tokens=usage.get("prompt_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
            or None,
            reported_model=response.get("model"),
            top_logprobs=_first_token_logprobs(choice),
        )


class AzureModel(OpenAiModel):
    """`model_name_or_path` is the deployment, and `base_url` the resource's endpoint."""

    backend = "azure"

    def _connect(self, key: str) -> openai.OpenAI:
        endpoint = (self._base_url or "").partition("/openai/")[0].removesuffix("/openai")
        version = self._query.get("api-version", _AZURE_API_VERSION)
        options = {"api_version": version, "default_query": self._query, "max_retries": 0}
        return openai.AzureOpenAI(api_key=key, azure_endpoint=endpoint, **options)
