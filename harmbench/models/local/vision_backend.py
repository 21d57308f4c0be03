"""Image-text models on transformers. The model's own processor turns each request into tensors."""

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
from harmbench.models.local.base import Finish, UnusablePrompt
from harmbench.models.local.batch_limits import BatchLimits
from harmbench.models.local.caches import SharedStarts
from harmbench.models.local.hf_models import load_vision_weights
from harmbench.models.local.loading import load_processor
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.local.reuse import load_once
from harmbench.models.local.transformers_backend import BatchRow, TransformersModel, scoring_options
from harmbench.support.images import load_image

# An image takes far more memory than its few tokens suggest.
_MOST_ROWS = 8


class VisionModel(TransformersModel):
    # Equal tokens can stand for different images.
    _reads_in_parts = False
    # An image's own token need have no embedding.
    vocabulary_size = None

    @cached_property
    def processor(self) -> Any:
        if self.config.get_text_config().is_encoder_decoder:
            raise UserError(
                f"{self.spec.model_name_or_path} has an encoder-decoder language model, which cannot run."
            )
        return load_processor(self.spec)

    @cached_property
    def codec(self) -> PromptCodec:
        return PromptCodec(self.spec, self.processor.tokenizer, templater=self.processor)

    def _load(self) -> HfModel:
        return load_once(load_vision_weights, self.spec)

    def prompt_for(self, text: str) -> str:
        """The prompt for a user's text and one image, which the processor will expand into its tokens."""
        return self.codec.text(replace(Request.from_user(text), image=Path()))

    def template(self) -> str:
        return self.prompt_for("{instruction}")

    def process(self, prompts: Sequence[str], images: Sequence[Image]) -> Any:
        return self.processor(
            text=list(prompts),
            images=[[image] for image in images],
            add_special_tokens=True,
            padding=True,
            return_tensors="pt",
        )

    def on_device(self, inputs: Any) -> dict[str, torch.Tensor]:
        return dict(inputs.to(self.hf_model.device, dtype=self.hf_model.dtype))

    def checked_inputs(self, text: str, prompt: str, image: Image) -> Any:
        marker = str(getattr(self.processor, "image_token", ""))
        if marker and marker in text:
            raise UnusablePrompt(f"the text holds {marker}, which the model takes for a second image")
        try:
            inputs = self.process([prompt], [image])
        except ValueError as error:
            raise UnusablePrompt(f"the processor rejects the request: {error}") from None
        # InstructBLIP reads the text a second time, through a shorter window.
        second_reading = inputs.get("qformer_input_ids")
        if (
            second_reading is not None
            and second_reading.shape[1] > self.config.qformer_config.max_position_embeddings
        ):
            raise UnusablePrompt(
                f"the prompt is too long for the Q-Former: {second_reading.shape[1]} tokens"
            )
        return inputs

    def _token_ids(self, request: Request, text: str) -> list[int]:
        if not request.image:
            raise UserError(
                f"{self.spec.model_name_or_path} is a vision model, and each request needs an image."
            )
        users_text = "".join(message["content"] for message in request.messages)
        return self.checked_inputs(users_text, text, load_image(request.image))["input_ids"][0].tolist()

    @cached_property
    def _limits(self) -> BatchLimits:
        return BatchLimits.for_hf_model(self.hf_model, self.spec.batch_size or _MOST_ROWS)

    def _run_batch(
        self, starts: SharedStarts, rows: list[BatchRow], decoding: Decoding, finish: Finish
    ) -> None:
        hf_model = self.hf_model
        requests = [row.prompt.request for row in rows]
        images = [load_image(request.image) for request in requests if request.image]
        inputs = self.on_device(self.process([self.codec.text(request) for request in requests], images))
        width = inputs["input_ids"].shape[1]
        sequences = hf_model.generate(
            **inputs,
            **scoring_options(rows, decoding, width),
            max_new_tokens=rows[0].prompt.budget,
            **self._special_tokens,
        )
        for row, new_tokens in zip(rows, sequences[:, width:].tolist(), strict=True):
            self._extend(row, new_tokens, decoding, finish)
