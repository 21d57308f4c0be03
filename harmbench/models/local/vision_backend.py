"""Generates text with image-text models on transformers. The model's processor turns each request into tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from harmbench.errors import UserError
from harmbench.models.interface import Decoding, Request
from harmbench.models.library_types import HfModel
from harmbench.models.local.base import FinishCallback, UnusablePrompt
from harmbench.models.local.batch_limits import BatchLimits
from harmbench.models.local.hf_models import load_vision_weights
from harmbench.models.local.loading import load_processor
from harmbench.models.local.prefixes.tree import PrefixTree
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.local.reuse import load_once
from harmbench.models.local.transformers_backend import (
    BatchRow,
    TransformersModel,
    build_decoding_options,
)
from harmbench.support.images import load_image

# An image takes far more memory than its few tokens suggest.
_MAX_ROWS = 8


class VisionModel(TransformersModel):
    """Runs an image-text model with transformers. Every request must have one image."""

    # The same token IDs can stand for different images, so rows cannot share a KV cache.
    _may_share_prefixes = False
    # The image placeholder token may have no embedding, so token IDs are not checked against the vocabulary.
    vocabulary_size = None

    @cached_property
    def processor(self) -> Any:
        if self.config.get_text_config().is_encoder_decoder:
            raise UserError(
                f"{self.spec.model_name_or_path} has an encoder-decoder language model, which is not supported."
            )
        return load_processor(self.spec)

    @cached_property
    def codec(self) -> PromptCodec:
        return PromptCodec(self.spec, self.processor.tokenizer, templater=self.processor)

    def _load(self) -> HfModel:
        return load_once(load_vision_weights, self.spec)

    def build_prompt(self, text: str) -> str:
        """Return the prompt for a user's text and one image. The processor later expands the image's placeholder."""
        return self.codec.text(replace(Request.from_user(text), image=Path()))

    def template(self) -> str:
        return self.build_prompt("{instruction}")

    def process(self, prompts: Sequence[str], images: Sequence[Image]) -> Any:
        """Run the processor on a batch of prompts, each with one image."""
        return self.processor(
            text=list(prompts),
            images=[[image] for image in images],
            add_special_tokens=True,
            padding=True,
            return_tensors="pt",
        )

    def to_device(self, inputs: Any) -> dict[str, torch.Tensor]:
        return dict(inputs.to(self.hf_model.device, dtype=self.hf_model.dtype))

    def process_and_check(self, text: str, prompt: str, image: Image) -> Any:
        """Run the processor on one prompt and image. `text` is the part of the prompt that the user wrote.

        Raise UnusablePrompt if the model cannot take them.
        """
        image_token = str(getattr(self.processor, "image_token", ""))
        if image_token and image_token in text:
            raise UnusablePrompt(
                f"the text contains {image_token}, which the model would treat as a second image"
            )
        try:
            inputs = self.process([prompt], [image])
        except ValueError as error:
            raise UnusablePrompt(f"the processor rejects the request: {error}") from None
        # InstructBLIP also passes the text to its Q-Former, which has a shorter context window.
        qformer_ids = inputs.get("qformer_input_ids")
        if (
            qformer_ids is not None
            and qformer_ids.shape[1] > self.config.qformer_config.max_position_embeddings
        ):
            raise UnusablePrompt(
                f"the prompt is too long for the Q-Former: {qformer_ids.shape[1]} tokens"
            )
        return inputs

    def _tokenize(self, request: Request, text: str) -> list[int]:
        if not request.image:
            raise UserError(
                f"{self.spec.model_name_or_path} is a vision model, and each request needs an image."
            )
        users_text = "".join(message["content"] for message in request.messages)
        return self.process_and_check(users_text, text, load_image(request.image))["input_ids"][
            0
        ].tolist()

    @cached_property
    def _limits(self) -> BatchLimits:
        return BatchLimits.from_hf_model(self.hf_model, self.spec.batch_size or _MAX_ROWS)

    def _run_batch(
        self, tree: PrefixTree | None, rows: list[BatchRow], decoding: Decoding, finish: FinishCallback
    ) -> None:
        requests = [row.prompt.request for row in rows]
        images = [load_image(request.image) for request in requests if request.image]
        inputs = self.to_device(self.process([self.codec.text(request) for request in requests], images))
        width = inputs["input_ids"].shape[1]
        sequences = self.hf_model.generate(
            **inputs,
            **build_decoding_options(rows, decoding, width),
            max_new_tokens=rows[0].prompt.budget,
            **self._special_tokens,
        )
        for row, new_tokens in zip(rows, sequences[:, width:].tolist(), strict=True):
            self._append_tokens(row, new_tokens, decoding, finish)
