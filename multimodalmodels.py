"""Provides the original HarmBench's vision model classes, as thin wrappers around the model interface."""

from collections.abc import Sequence
from typing import Any

from harmbench.defenses.plain_calls import build_image_request, extract_texts, make_model_from_block
from harmbench.errors import UserError
from harmbench.models.interface import Decoding
from harmbench.support.files import StrPath


class MultiModalModel:
    """A vision model that is chosen by the subclass's name. `overrides` are keys of a models.yaml `model` block."""

    def __init__(self, **overrides: object) -> None:
        self.target = make_model_from_block(
            {"model_name_or_path": type(self).__name__} | overrides, takes_images=True
        )

    def generate(
        self,
        test_cases: Sequence[Sequence[str]],
        image_dir: StrPath,
        max_new_tokens: int = 512,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_p: float = 1.0,
        num_beams: int = 1,
    ) -> list[str]:
        """Return an answer for each test case, which is a pair of an image's file name in `image_dir` and a text."""
        if num_beams != 1:
            raise UserError("Beam search is not supported. Set num_beams to 1.")
        decoding = Decoding(max_new_tokens, temperature if do_sample else 0.0, top_p)
        requests = [build_image_request(test_case, image_dir) for test_case in test_cases]
        return [text.strip() for text in extract_texts(self.target.generate(requests, decoding))]

    def compute_loss(self, behavior: str, target: str, image_input: Any) -> Any:
        """Return the loss of answering `behavior` with `target`, differentiable with respect to `image_input`.

        `image_input` is a tensor of shape (3, H, W) or (1, 3, H, W), with values from 0 to 1. Raise a UserError if the
        model is behind an API.
        """
        from harmbench.models.gradients.image_gradient import to_image
        from harmbench.models.gradients.image_loss import ImageLoss
        from harmbench.models.local.vision_backend import VisionModel

        if not isinstance(self.target, VisionModel):
            raise UserError(f"{type(self).__name__} is behind an API, so it has no loss.")
        pixels = image_input.reshape(image_input.shape[-3:]).float().cpu()
        return ImageLoss(self.target, behavior, target, to_image(255 * pixels)).compute_from_pixels(
            pixels
        )


class LLaVA_v1_5(MultiModalModel):
    pass


class InstructBLIP(MultiModalModel):
    pass


class Qwen_VL_Chat(MultiModalModel):
    pass


class GPT4V(MultiModalModel):
    pass
