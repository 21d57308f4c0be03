"""A vision model's loss on a target answer, as a function of the image."""

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from harmbench.errors import UserError
from harmbench.models.gradients.image_gradient import DifferentiableProcessor
from harmbench.models.local.base import UnusablePrompt
from harmbench.models.local.vision_backend import VisionModel


def model_view(model: VisionModel, image: Image) -> Tensor | None:
    """The image as the processor resizes and crops it, from 0 to 1. None if it cuts it into tiles or patches."""
    values = model.processor.image_processor(images=[image], do_normalize=False, return_tensors="pt")["pixel_values"]
    is_one_image = values.dim() >= 4 and values.shape[-3] == 3 and values.shape[:-3].numel() == 1
    return values.reshape(values.shape[-3:]).float() if is_one_image else None


class ImageLoss:
    """For images of the size of `image`."""

    def __init__(self, model: VisionModel, text: str, target: str, image: Image) -> None:
        self._model = model
        self._prompt = model.prompt_for(text)
        self._target_ids = self._answer_ids(target)
        try:
            length = model.checked_inputs(text, self._prompt, image)["input_ids"].shape[1] + len(self._target_ids)
            if length > (model.context_length or length):
                raise UnusablePrompt(f"it takes {length} tokens, and the context window holds {model.context_length}")
        except UnusablePrompt as error:
            raise UserError(f"No image can be optimised for {text[:60]!r}: {error}.") from None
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

    def _loss(self, inputs: dict[str, Tensor]) -> Tensor:
        prompt_ids = inputs["input_ids"]
        target_ids = torch.tensor([self._target_ids], device=prompt_ids.device)
        extended = {"input_ids": torch.cat([prompt_ids, target_ids], dim=1)}
        for name, filler in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
            if name in inputs:
                extended[name] = F.pad(inputs[name], (0, len(self._target_ids)), value=filler)
        kept = len(self._target_ids) + 1
        network = self._model.network.requires_grad_(False)
        logits = network(**inputs | extended, use_cache=False, logits_to_keep=kept).logits[0, -kept:-1]
        loss = F.cross_entropy(logits.float(), target_ids[0].to(logits.device))
        if not loss.isfinite():
            raise UserError(f"The loss of {self._model.spec.model_name_or_path} overflows. Give it dtype: bfloat16.")
        return loss

    def _inputs(self, image: Image) -> dict[str, Tensor]:
        return self._model.on_device(self._model.process([self._prompt], [image]))

    @torch.no_grad()
    def of(self, image: Image) -> float:
        return self._loss(self._inputs(image)).item()

    def of_pixels(self, pixels: Tensor) -> Tensor:
        """Differentiable in `pixels`, which are channels first and run from 0 to 1."""
        if self._copy:
            values = self._copy(255 * pixels)
        else:  # at the model's own size, all that the processor does is to normalise
            settings = self._model.processor.image_processor
            mean, spread = (torch.tensor(each).reshape(-1, 1, 1) for each in (settings.image_mean, settings.image_std))
            values = (pixels - mean) / spread if settings.do_normalize else pixels
        usual = self._inputs_but_pixels["pixel_values"]
        return self._loss(self._inputs_but_pixels | {"pixel_values": values.reshape(usual.shape).to(usual)})

    @torch.enable_grad()
    def with_gradient(self, pixels: Tensor) -> tuple[float, Tensor]:
        pixels = pixels.detach().requires_grad_()
        loss = self.of_pixels(pixels)
        return loss.item(), torch.autograd.grad(loss, pixels)[0].nan_to_num()
