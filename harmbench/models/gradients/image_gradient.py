"""Builds a differentiable approximation of any image processor, by running the processor on test patterns.

Resizing, cropping, padding, tiling and normalizing all compute each output value from one position in the image. Solid
colors reveal each value's offset and gain, and ramps and sine waves reveal its position.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from harmbench.errors import UserError

_WAVES_PER_SIDE = 8
# The approximation may differ from the processor by this much on average, as a share of the range from black to white.
_TOLERANCE = 0.02


def to_levels(image: Image.Image) -> Tensor:
    """Convert an image to a channels-first float tensor with values from 0 to 255."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float()


def to_image(levels: Tensor) -> Image.Image:
    """Convert a channels-first tensor with values from 0 to 255 to an image, rounding to 8 bits."""
    return Image.fromarray(
        levels.detach().round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
    )


class DifferentiableProcessor:
    """Approximates an image processor for images of one size.

    `process` returns the real processor's pixel values. The constructor raises a UserError if it cannot be
    approximated.
    """

    def __init__(self, process: Callable[[Image.Image], Tensor], width: int, height: int) -> None:
        def process_pattern(pattern: Tensor) -> Tensor:
            return process(to_image(255 * pattern.expand(3, height, width))).float()

        self._offset = process_pattern(torch.zeros(1))
        self._gains = torch.stack(
            [(process_pattern(color[:, None, None]) - self._offset).flatten() for color in torch.eye(3)]
        )
        gain = self._gains.sum(0)
        in_image = gain != 0  # The other output values are padding.

        def locate_outputs(pixels: int, shape: tuple[int, int]) -> tuple[Tensor, int]:
            """Return each output value's position along one axis, from 0 to 1, and that axis's resized length."""

            def sample_pattern(pattern: Tensor) -> Tensor:
                """Return the brightness of the pattern, from 0 to 1, at the position of each output value."""
                return ((process_pattern(pattern.reshape(shape)) - self._offset).flatten() / gain).where(
                    in_image, 0.5
                )

            centers = (torch.arange(pixels) + 0.5) / pixels
            angles = 2 * math.pi * _WAVES_PER_SIDE * centers
            phase = torch.atan2(
                sample_pattern((1 + angles.sin()) / 2) - 0.5,
                sample_pattern((1 + angles.cos()) / 2) - 0.5,
            ) / (2 * math.pi)
            # An 8-bit ramp is too coarse to give the position, but it tells which period of the wave a value is in.
            position = (
                (sample_pattern(centers) * _WAVES_PER_SIDE - phase).round() + phase
            ) / _WAVES_PER_SIDE
            used_pixels = (position[in_image] * pixels).floor().unique()
            return position, round(
                pixels * max(1, len(used_pixels) - 1) / max(1, (used_pixels[-1] - used_pixels[0]).item())
            )

        x_positions, resized_width = locate_outputs(width, (1, -1))
        y_positions, resized_height = locate_outputs(height, (-1, 1))
        self._grid = torch.stack([x_positions, y_positions], dim=-1)[None, None] * 2 - 1
        self._resized_size = (resized_height, resized_width)

        # Check the approximation on a smooth random image.
        noise = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        test_image = F.interpolate(noise, (height, width), mode="bilinear")[0]
        if (
            not (self(255 * test_image) - process_pattern(test_image)).abs().mean()
            < _TOLERANCE * gain.abs().mean()
        ):
            raise UserError(
                "The image processor does more than resample and normalize, so it has no gradient."
            )

    def __call__(self, levels: Tensor) -> Tensor:
        """Return the processor's pixel values for a channels-first tensor with values from 0 to 255."""
        # Resizing first spreads the gradient over all the pixels that an output value averages.
        resized = F.interpolate(levels[None] / 255, self._resized_size, mode="bicubic", antialias=True)
        colors = F.grid_sample(resized, self._grid, padding_mode="border", align_corners=False)[0, :, 0]
        return self._offset + (colors * self._gains).sum(0).view_as(self._offset)
