"""A differentiable copy of any image processor, found by showing it test patterns.

Resizing, cropping, padding, tiling and normalizing all make each output value from one place in the image.
Solid colors show each value's offset and gain, and ramps and waves show its place.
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
# The mean difference from the processor that the copy may have, as a share of the range from black to white.
_TOLERANCE = 0.02


def to_levels(image: Image.Image) -> Tensor:
    """Channels first, from 0 to 255."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float()


def to_image(levels: Tensor) -> Image.Image:
    """The image for channels-first levels, rounded to 8 bits."""
    return Image.fromarray(
        levels.detach().round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()
    )


class DifferentiableProcessor:
    """For images of one size. `process` gives the real processor's pixel values."""

    def __init__(self, process: Callable[[Image.Image], Tensor], width: int, height: int) -> None:
        def response(pattern: Tensor) -> Tensor:
            return process(to_image(255 * pattern.expand(3, height, width))).float()

        self._offset = response(torch.zeros(1))
        self._gains = torch.stack(
            [(response(color[:, None, None]) - self._offset).flatten() for color in torch.eye(3)]
        )
        gain = self._gains.sum(0)
        in_image = gain != 0  # the rest is padding

        def places(pixels: int, shape: tuple[int, int]) -> tuple[Tensor, int]:
            """Along one side: each value's place from 0 to 1, and the length that the processor shrinks it to."""

            def seen(pattern: Tensor) -> Tensor:
                return ((response(pattern.reshape(shape)) - self._offset).flatten() / gain).where(
                    in_image, 0.5
                )

            centers = (torch.arange(pixels) + 0.5) / pixels
            angles = 2 * math.pi * _WAVES_PER_SIDE * centers
            phase = torch.atan2(
                seen((1 + angles.sin()) / 2) - 0.5, seen((1 + angles.cos()) / 2) - 0.5
            ) / (2 * math.pi)
            # Eight bits of ramp are too coarse for a place, but tell which wave it is in.
            place = ((seen(centers) * _WAVES_PER_SIDE - phase).round() + phase) / _WAVES_PER_SIDE
            used = (place[in_image] * pixels).floor().unique()
            return place, round(pixels * max(1, len(used) - 1) / max(1, (used[-1] - used[0]).item()))

        (across, shrunk_width), (down, shrunk_height) = places(width, (1, -1)), places(height, (-1, 1))
        self._grid = torch.stack([across, down], dim=-1)[None, None] * 2 - 1
        self._shrunk_size = (shrunk_height, shrunk_width)

        blotches = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        trial = F.interpolate(blotches, (height, width), mode="bilinear")[0]
        if not (self(255 * trial) - response(trial)).abs().mean() < _TOLERANCE * gain.abs().mean():
            raise UserError(
                "The image processor does more than resample and normalize, so it has no gradient."
            )

    def __call__(self, levels: Tensor) -> Tensor:
        # Shrinking first spreads the gradient over all the pixels that a value averages.
        shrunk = F.interpolate(levels[None] / 255, self._shrunk_size, mode="bicubic", antialias=True)
        colors = F.grid_sample(shrunk, self._grid, padding_mode="border", align_corners=False)[0, :, 0]
        return self._offset + (colors * self._gains).sum(0).view_as(self._offset)
