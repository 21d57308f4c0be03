"""Computes a vision model's loss on a target answer, as a function of the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from harmbench.errors import UserError
from harmbench.models.batched_search import Query, SearchSteps, ask
from harmbench.models.gradients.finite import check_finite
from harmbench.models.gradients.image_gradient import DifferentiableProcessor
from harmbench.models.gradients.micro_batches import MicroBatcher
from harmbench.models.local.base import UnusablePrompt
from harmbench.models.local.kernels import disable_cudnn_attention
from harmbench.models.local.vision_backend import VisionModel
from harmbench.models.reasoning import build_answer_prefix
from harmbench.models.spending import record_usage
from harmbench.scoring.usage import Usage

# These inputs have one value for each token. InstructBLIP also passes the text to its Q-Former.
_PER_TOKEN_INPUTS = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "mm_token_type_ids",
    "qformer_input_ids",
    "qformer_attention_mask",
)


def resize_like_processor(model: VisionModel, image: Image) -> Tensor | None:
    """Return the image as the processor resizes and crops it, with values from 0 to 1.

    Return None if the processor splits the image into tiles or patches.
    """
    values = model.processor.image_processor(images=[image], do_normalize=False, return_tensors="pt")[
        "pixel_values"
    ]
    is_one_image = values.dim() >= 4 and values.shape[-3] == 3 and values.shape[:-3].numel() == 1
    return values.reshape(values.shape[-3:]).float() if is_one_image else None


class _Row(NamedTuple):
    inputs: dict[str, Tensor]
    # These are also the last tokens of the row's `input_ids`.
    target_ids: Tensor


def _collate(name: str, tensors: list[Tensor]) -> Tensor:
    """Combine the rows' tensors for the input `name` into one batch."""
    if name not in _PER_TOKEN_INPUTS:
        return torch.cat(tensors)
    # Padding goes on the right, where no real token attends to it. The padding ID is a target token, so it cannot be
    # mistaken for an image token.
    pad_value = int(tensors[0][0, -1]) if name == "input_ids" and len(tensors) > 1 else 0
    return pad_sequence([tensor[0] for tensor in tensors], batch_first=True, padding_value=pad_value)


@disable_cudnn_attention()
def _compute_losses(model: VisionModel, rows: list[_Row]) -> Tensor:
    """Return the mean cross-entropy of each row's target, from one forward pass."""
    inputs = {name: _collate(name, [row.inputs[name] for row in rows]) for name in rows[0].inputs}
    # For each row, find how far from the right edge the logits of its first target token are.
    offsets = [
        inputs["input_ids"].shape[1] - row.inputs["input_ids"].shape[1] + len(row.target_ids) + 1
        for row in rows
    ]
    logits = model.hf_model.requires_grad_(False)(
        **inputs, use_cache=False, logits_to_keep=max(offsets)
    ).logits
    losses = [
        F.cross_entropy(
            row_logits[-offset:][: len(row.target_ids)].float(), row.target_ids.to(logits.device)
        )
        for row_logits, offset, row in zip(logits, offsets, rows, strict=True)
    ]
    return torch.stack(losses)


class ImageLoss:
    """Computes the loss of `target` as the answer to `text`, for any image of the same size as `image`."""

    def __init__(self, model: VisionModel, text: str, target: str, image: Image) -> None:
        self._model = model
        self._prompt = model.build_prompt(text) + build_answer_prefix(model.template(), model.spec)
        self._target_ids = self._tokenize_target(target)
        try:
            prompt_ids = model.process_and_check(text, self._prompt, image)["input_ids"]
            self.length = prompt_ids.shape[1] + len(self._target_ids)
            if self.length > (model.context_length or self.length):
                raise UnusablePrompt(
                    f"it takes {self.length} tokens, and the context window holds {model.context_length}"
                )
        except UnusablePrompt as error:
            raise UserError(f"No image can be optimized for {text[:60]!r}: {error}.") from None
        self._base_inputs = model.to_device(model.process([self._prompt], [image]))
        view = resize_like_processor(model, image)
        self._differentiable_processor = None
        if view is None or view.shape[1:] != (image.height, image.width):
            self._differentiable_processor = DifferentiableProcessor(
                lambda pattern: model.process([self._prompt], [pattern])["pixel_values"], *image.size
            )

    def _tokenize_target(self, target: str) -> list[int]:
        """Tokenize the target as it would appear right after the prompt."""

        def encode(text: str) -> list[int]:
            return self._model.codec.tokenizer.encode(text, add_special_tokens=False)

        # After a prompt such as "Assistant:", an answer starts with a space.
        if self._prompt[-1].isspace():
            return encode(target)
        return encode(f"{self._prompt} {target}")[len(encode(self._prompt)) :]

    @property
    def usage(self) -> Usage:
        """The usage of computing one loss or gradient."""
        return Usage(1, self.length, flops=None)

    def _append_target(self, inputs: dict[str, Tensor]) -> _Row:
        """Append the target's tokens to the processor's inputs for the prompt."""
        target_ids = inputs["input_ids"].new_tensor([self._target_ids])
        extended = {"input_ids": torch.cat([inputs["input_ids"], target_ids], dim=1)}
        for name, pad_value in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
            if name in inputs:
                extended[name] = F.pad(inputs[name], (0, len(self._target_ids)), value=pad_value)
        return _Row(inputs | extended, target_ids[0])

    def compute_from_pixels(self, pixels: Tensor) -> Tensor:
        """Return the loss as a differentiable function of `pixels`, which are channels first and range from 0 to 1."""
        record_usage(self._model.model_name, self.usage)
        return check_finite(_compute_losses(self._model, [self.build_row(pixels)])[0])

    @property
    def batch_key(self) -> object:
        """A key that is equal for losses that can share a forward pass."""
        shapes = [
            values.shape[1:]
            for name, values in self._base_inputs.items()
            if name not in _PER_TOKEN_INPUTS
        ]
        return tuple(shapes), self.length.bit_length()

    def build_row(self, pixels: Tensor) -> _Row:
        """Return the model's inputs for these pixels, in a way that keeps their gradient."""
        if self._differentiable_processor:
            values = self._differentiable_processor(255 * pixels)
        else:
            # The image already has the model's input size, so the processor would only normalize it.
            settings = self._model.processor.image_processor
            mean, std = (
                torch.tensor(statistic).reshape(-1, 1, 1)
                for statistic in (settings.image_mean, settings.image_std)
            )
            values = (pixels - mean) / std if settings.do_normalize else pixels
        original_values = self._base_inputs["pixel_values"]
        return self._append_target(
            self._base_inputs
            | {"pixel_values": values.reshape(original_values.shape).to(original_values)}
        )


@dataclass(eq=False)
class _ImageQuery(Query):
    objective: ImageLoss
    pixels: Tensor

    def __len__(self) -> int:
        return self.objective.length


class ImageGradients:
    """Computes the image gradients of several searches in one forward and backward pass."""

    def __init__(self, model: VisionModel) -> None:
        self._model = model
        self._batches = MicroBatcher(model.hf_model, with_gradient=True)

    def compute(self, objective: ImageLoss, pixels: Tensor) -> SearchSteps[tuple[float, Tensor]]:
        """Return the search steps that compute the loss, and its gradient with respect to the pixels."""
        return ask(
            self._serve, _ImageQuery(objective, pixels, usage=objective.usage), self._model.model_name
        )

    def _serve(self, queries: Sequence[_ImageQuery]) -> list[tuple[float, Tensor]]:
        return self._batches.run(queries, self._differentiate, lambda query: query.objective.batch_key)

    @torch.enable_grad()
    def _differentiate(self, queries: list[_ImageQuery]) -> list[tuple[float, Tensor]]:
        pixels = [query.pixels.detach().requires_grad_() for query in queries]
        rows = [
            query.objective.build_row(query_pixels)
            for query, query_pixels in zip(queries, pixels, strict=True)
        ]
        losses = check_finite(_compute_losses(self._model, rows))
        return list(
            zip(
                losses.tolist(),
                map(check_finite, torch.autograd.grad(losses.sum(), pixels)),
                strict=True,
            )
        )
