"""Reads images, and stores them under the name of their content."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image

from harmbench.support.errors import UserError
from harmbench.support.files import write_atomically

IMAGES_FOLDER = "images"
MOST_PIXELS = 50_000_000

# Pillow knows more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def inside(folder: Path, name: str) -> Path:
    """The file `name` in `folder`. Neither `..`, an absolute path nor a link can lead out."""
    if "\0" in name or not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
        raise UserError(f"The image {name!r} lies outside {folder}.")
    return path


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if not path.is_file():
        raise UserError(f"The image {path} does not exist.")
    too_large = UserError(f"The image {path} has more than {MOST_PIXELS:,} pixels. Scale it down.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(
            f"The image {path} is damaged, or is none of {', '.join(_FORMATS)}: {error}"
        ) from None


def as_rgb(image: Image.Image) -> Image.Image:
    """Pillow's plain conversion, as in the original: transparency is dropped, and an EXIF rotation is ignored."""
    pixels = image.convert("RGB")
    pixels.info.clear()  # or a saved copy would carry them on
    return pixels


def load_image(path: Path) -> Image.Image:
    """The image in a file, in RGB."""
    with _opened(path) as image:
        return as_rgb(image)


def _png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    as_rgb(image).save(content, "PNG")
    return content.getvalue()


def store_image(image: Image.Image, folder: Path) -> str:
    """Save the image as a PNG that is named by its content, and return that name."""
    content = _png(image)
    name = f"{hashlib.sha256(content).hexdigest()[:32]}.png"
    write_atomically(folder / name, content)
    return name


def encoded_for_upload(path: Path) -> tuple[str, str]:
    """The media type and the base64 text. Every provider gets the pixels that a local model would."""
    with _opened(path) as image:
        plain = image.mode == "RGB" and not image.has_transparency_data
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if plain and upright and image.format in ("PNG", "JPEG"):
            return f"image/{image.format.lower()}", base64.b64encode(path.read_bytes()).decode()
        return "image/png", base64.b64encode(_png(image)).decode()
