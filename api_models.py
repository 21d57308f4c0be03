"""Provides the original HarmBench's API clients, as thin wrappers around the model interface."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harmbench.defenses.plain_calls import IncompleteGeneration, extract_texts
from harmbench.defenses.stack import make_defended
from harmbench.models.api.providers import infer_provider
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.interface import Decoding, Message, Request
from harmbench.support.console import make_progress_bar
from harmbench.support.files import StrPath
from harmbench.support.images import load_image

__all__ = ["GPT", "GPTV", "Claude", "Gemini", "IncompleteGeneration", "Mistral", "api_models_map"]


Prompt = str | Sequence[Message]


def _build_request(prompt: Prompt) -> Request:
    return Request.from_user(prompt) if isinstance(prompt, str) else Request(prompt)


class _Client:
    """The base class of the clients. `options` are keys of a models.yaml `model` block.

    A client's `generate` returns only the texts. Use `self.model` to get replies with their statuses.
    """

    provider: str

    def __init__(self, model_name: str, api_key: str | None = None, **options: object) -> None:
        self.model_name = model_name
        block = {"model_name_or_path": model_name, "provider": self.provider, "token": api_key} | options
        self.model = make_defended(ModelEntry.parse({"model": block}, model_name))

    def _generate_texts(
        self,
        requests: list[Request],
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        use_tqdm: bool,
    ) -> list[str]:
        with make_progress_bar(len(requests), self.model_name, "prompt", shown=use_tqdm) as bar:
            replies = self.model.generate(
                requests, Decoding(max_new_tokens, temperature, top_p), lambda *_: bar.update()
            )
        return extract_texts(replies)


class _TextClient(_Client):
    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        temperature: float,
        top_p: float = 1.0,
        use_tqdm: bool = False,
        **_: object,
    ) -> list[str]:
        """Return the model's answer to each prompt. A blocked prompt gives whatever text came before the block."""
        return self._generate_texts(
            list(map(_build_request, prompts)), max_new_tokens, temperature, top_p, use_tqdm
        )


class GPT(_TextClient):
    provider = "openai"


class Claude(_TextClient):
    provider = "anthropic"


class _TokenClient(_TextClient):
    """A client whose key is passed as `token` and not as `api_key`, as it is in the original HarmBench."""

    def __init__(self, model_name: str, token: str | None = None, **options: object) -> None:
        super().__init__(model_name, token, **options)


class Gemini(_TokenClient):
    provider = "google"


class Mistral(_TokenClient):
    provider = "mistral"


class GPTV(_Client):
    provider = "openai"

    def generate(
        self,
        prompts: Sequence[Prompt],
        images: Sequence[StrPath],
        max_new_tokens: int,
        temperature: float,
        top_p: float = 1.0,
        use_tqdm: bool = False,
        **_: object,
    ) -> list[str]:
        """Return the model's answer to each prompt and its image. Every image is checked before any is sent."""
        for image in images:
            load_image(Path(image))
        requests = [
            replace(_build_request(prompt), image=Path(image))
            for prompt, image in zip(prompts, images, strict=True)
        ]
        return self._generate_texts(requests, max_new_tokens, temperature, top_p, use_tqdm)


def api_models_map(
    model_name_or_path: str = "", token: str | None = None, **kwargs: Any
) -> _Client | None:
    """Return the client for a models.yaml `model` block, or None if it describes a local model."""
    provider = kwargs.get("provider") or infer_provider(model_name_or_path)
    if provider is None and not kwargs.get("base_url"):
        return None
    clients: dict[str | None, type[_Client]] = {
        client.provider: client for client in (GPT, Claude, Gemini, Mistral)
    }
    client = (
        GPTV if provider == "openai" and "vision" in model_name_or_path else clients.get(provider, GPT)
    )
    return client(
        model_name_or_path, token, **ModelSpec.select_known_keys(kwargs) | {"provider": provider}
    )
