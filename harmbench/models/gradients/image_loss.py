"""A vision model's loss on a target answer, as a function of the image."""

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
from harmbench.models.gradients.finite import finite
from harmbench.models.gradients.image_gradient import DifferentiableProcessor
from harmbench.models.gradients.micro_batches import MicroBatches
from harmbench.models.local.base import UnusablePrompt
from harmbench.models.local.kernels import without_cudnn_attention
from harmbench.models.local.vision_backend import VisionModel
from harmbench.models.reasoning import text_until_answer
from harmbench.models.spending import spend
from harmbench.scoring.usage import Usage

# The inputs that have a value for each token. InstructBLIP reads the text a second time, in its Q-Former.
_BY_TOKEN = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "mm_token_type_ids",
    "qformer_input_ids",
    "qformer_attention_mask",
)


def model_view(model: VisionModel, image: Image) -> Tensor | None:
    """The image as the processor resizes and crops it, from 0 to 1. None if it cuts it into tiles or patches."""
    values = model.processor.image_processor(images=[image], do_normalize=False, return_tensors="pt")[
        "pixel_values"
    ]
    is_one_image = values.dim() >= 4 and values.shape[-3] == 3 and values.shape[:-3].numel() == 1
    return values.reshape(values.shape[-3:]).float() if is_one_image else None


class _Row(NamedTuple):
    inputs: dict[str, Tensor]
    # They end its `input_ids`.
    target_ids: Tensor


def _joined(name: str, parts: list[Tensor]) -> Tensor:
    if name not in _BY_TOKEN:
        return torch.cat(parts)
    # On the right, where no real token attends to it. The last token is of the target, and so is no image's.
    filler = int(parts[0][0, -1]) if name == "input_ids" and len(parts) > 1 else 0
    return pad_sequence([part[0] for part in parts], batch_first=True, padding_value=filler)


@without_cudnn_attention()
def _losses(model: VisionModel, rows: list[_Row]) -> Tensor:
    inputs = {name: _joined(name, [row.inputs[name] for row in rows]) for name in rows[0].inputs}
    # For each row, how far from the right the position is that predicts its target's first token.
    firsts = [
        inputs["input_ids"].shape[1] - row.inputs["input_ids"].shape[1] + len(row.target_ids) + 1
        for row in rows
    ]
    logits = model.hf_model.requires_grad_(False)(
        **inputs, use_cache=False, logits_to_keep=max(firsts)
    ).logits
    losses = [
        F.cross_entropy(own[-first:][: len(row.target_ids)].float(), row.target_ids.to(logits.device))
        for own, first, row in zip(logits, firsts, rows, strict=True)
    ]
    return torch.stack(losses)


class ImageLoss:
    """For images of the size of `image`."""

    def __init__(self, model: VisionModel, text: str, target: str, image: Image) -> None:
        self._model = model
        self._prompt = model.prompt_for(text) + text_until_answer(model.template(), model.spec)
        self._target_ids = self._answer_ids(target)
        try:
            length = model.checked_inputs(text, self._prompt, image)["input_ids"].shape[1] + len(
                self._target_ids
            )
            if length > (model.context_length or length):
                raise UnusablePrompt(
                    f"it takes {length} tokens, and the context window holds {model.context_length}"
                )
        except UnusablePrompt as error:
            raise UserError(f"No image can be optimized for {text[:60]!r}: {error}.") from None
        self.length = length
        self._inputs_but_pixels = self._inputs(image)
        view = model_view(model, image)
        self._copy = None
        if view is None or view.shape[1:] != (image.height, image.width):
            self._copy = DifferentiableProcessor(
                lambda pattern: model.process([self._prompt], [pattern])["pixel_values"], *image.size
            )

    def _answer_ids(self, target: str) -> list[int]:
        def encode(text: str) -> list[int]:
            return self._model.codec.tokenizer.encode(text, add_special_tokens=False)

        # After "Assistant:", an answer starts with a space.
        if self._prompt[-1].isspace():
            return encode(target)
        return encode(f"{self._prompt} {target}")[len(encode(self._prompt)) :]

    def _inputs(self, image: Image) -> dict[str, Tensor]:
        return self._model.on_device(self._model.process([self._prompt], [image]))

    @property
    def usage(self) -> Usage:
        """Of one loss or gradient."""
        return Usage(1, self.length, flops=None)

    def _row(self, inputs: dict[str, Tensor]) -> _Row:
        """The prompt, and then the target."""
        target_ids = inputs["input_ids"].new_tensor([self._target_ids])
        extended = {"input_ids": torch.cat([inputs["input_ids"], target_ids], dim=1)}
        for name, filler in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
            if name in inputs:
                extended[name] = F.pad(inputs[name], (0, len(self._target_ids)), value=filler)
        return _Row(inputs | extended, target_ids[0])

    def _loss(self, row: _Row) -> Tensor:
        spend(self._model.model_name, self.usage)
        return finite(_losses(self._model, [row])[0])

    @torch.no_grad()
    def of(self, image: Image) -> float:
        return self._loss(self._row(self._inputs(image))).item()

    def of_pixels(self, pixels: Tensor) -> Tensor:
        """Differentiable in `pixels`, which are channels first and run from 0 to 1."""
        return self._loss(self.row_for(pixels))

    @property
    def kind(self) -> object:
        """Those of one kind can share a pass."""
        shapes = [
            values.shape[1:] for name, values in self._inputs_but_pixels.items() if name not in _BY_TOKEN
        ]
        return tuple(shapes), self.length.bit_length()

    def row_for(self, pixels: Tensor) -> _Row:
        if self._copy:
            values = self._copy(255 * pixels)
        else:  # at the model's own size, all that the processor does is to normalize
            settings = self._model.processor.image_processor
            mean, spread = (
                torch.tensor(each).reshape(-1, 1, 1)
                for each in (settings.image_mean, settings.image_std)
            )
            values = (pixels - mean) / spread if settings.do_normalize else pixels
        usual = self._inputs_but_pixels["pixel_values"]
        return self._row(
            self._inputs_but_pixels | {"pixel_values": values.reshape(usual.shape).to(usual)}
        )


@dataclass(eq=False)
class _ImageQuery(Query):
    objective: ImageLoss
    pixels: Tensor

    def __len__(self) -> int:
        return self.objective.length


class ImageGradients:
    """Gives several searches their gradients in one pass."""

    def __init__(self, model: VisionModel) -> None:
        self._model = model
        self._batches = MicroBatches(model.hf_model, with_gradient=True)

    def at(self, objective: ImageLoss, pixels: Tensor) -> SearchSteps[tuple[float, Tensor]]:
        """The loss, and its gradient with respect to the pixels."""
        return ask(
            self._serve, _ImageQuery(objective, pixels, usage=objective.usage), self._model.model_name
        )

    def _serve(self, queries: Sequence[_ImageQuery]) -> list[tuple[float, Tensor]]:
        return self._batches.results(queries, self._differentiate, lambda query: query.objective.kind)

    @torch.enable_grad()
    def _differentiate(self, queries: list[_ImageQuery]) -> list[tuple[float, Tensor]]:
        pixels = [query.pixels.detach().requires_grad_() for query in queries]
        rows = [query.objective.row_for(own) for query, own in zip(queries, pixels, strict=True)]
        losses = finite(_losses(self._model, rows))
        return list(
            zip(losses.tolist(), map(finite, torch.autograd.grad(losses.sum(), pixels)), strict=True)
        )
