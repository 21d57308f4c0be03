"""Reads images, stores them under a hash of their content, and encodes them for APIs."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from PIL import ExifTags, Image, ImageStat
from PIL.JpegImagePlugin import JpegImageFile

from harmbench.support.errors import UserError
from harmbench.support.files import write_atomically

IMAGES_FOLDER = "images"
MAX_PIXELS = 50_000_000

# Only these formats are allowed. Pillow supports more, but it runs external programs for some of them.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# An image looks blank if its values span less than this range, out of 255.
_BLANK_RANGE = 32


def resolve_inside(folder: Path, name: str) -> Path:
    """Return the path of `name` in `folder`. Raise a UserError if `..`, an absolute path or a link leads outside it."""
    if "\0" in name or not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
        raise UserError(f"The image {name!r} is outside {folder}.")
    return path


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image file. Raise a UserError if it is missing, too large, damaged or in an unsupported format."""
    if not path.is_file():
        raise UserError(f"The image {path} does not exist.")
    too_large = UserError(f"The image {path} has more than {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(
            f"The image {path} is damaged, or its format is not one of {', '.join(_FORMATS)}: {error}"
        ) from None


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB as the original does, which drops transparency and ignores an EXIF rotation.

    That would leave two kinds of image blank, so they are converted differently: grayscale of more than 8 bits, and a
    drawing that exists only in the alpha channel.
    """
    if image.mode.startswith(("I", "F")):
        image = _scale_to_8_bits(image)
    pixels = image.convert("RGB")
    if image.has_transparency_data and _is_blank(pixels):
        pixels = _add_contrasting_background(pixels, image.convert("RGBA").getchannel("A"))
    pixels.info.clear()  # Otherwise a saved copy would keep the transparency and EXIF metadata.
    return pixels


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale by the number of bits in use, since a 16-bit file often holds 10-bit or 12-bit data."""
    values = image.convert("F")
    peak = cast(float, values.getextrema()[1])
    bits = next((bits for bits in range(8, 32) if peak < 2**bits), 32)
    white = 1 if image.mode == "F" and peak <= 1 else 2**bits - 1
    return values.point(lambda value: value * (255 / white)).convert("L")


def _is_blank(image: Image.Image) -> bool:
    return all(highest - lowest < _BLANK_RANGE for lowest, highest in ImageStat.Stat(image).extrema)


def _add_contrasting_background(ink: Image.Image, alpha: Image.Image) -> Image.Image:
    """Draw dark ink on white, and light ink on black. If the alpha channel has no drawing, return the ink."""
    if _is_blank(alpha):
        return ink
    [brightness] = ImageStat.Stat(ink.convert("L")).mean
    background = Image.new("RGB", ink.size, "white" if brightness < 128 else "black")
    return Image.composite(ink, background, alpha)


def load_image(path: Path) -> Image.Image:
    """Load an image file, and convert it to RGB."""
    with _open_image(path) as image:
        return to_rgb(image)


def _encode_png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    to_rgb(image).save(content, "PNG")
    return content.getvalue()


def store_image(image: Image.Image, folder: Path) -> str:
    """Save the image as a PNG that is named after a hash of its content, and return the file name."""
    content = _encode_png(image)
    name = f"{hashlib.sha256(content).hexdigest()[:32]}.png"
    write_atomically(folder / name, content)
    return name


def encode_for_upload(path: Path) -> tuple[str, str]:
    """Return the image's media type and base64 text. Every provider gets the same pixels as a local model does."""
    with _open_image(path) as image:
        # Phones save MPO, which is a JPEG with further pictures after it.
        if isinstance(image, JpegImageFile) and image.mode in ("RGB", "L"):
            media_type, content = "image/jpeg", _remove_jpeg_rotation(image, path.read_bytes())
        elif (
            image.format == "PNG"
            and image.mode == "RGB"
            and _is_upright(image)
            and not image.has_transparency_data
        ):
            media_type, content = "image/png", path.read_bytes()
        else:
            media_type, content = "image/png", _encode_png(image)
    return media_type, base64.b64encode(content).decode()


def _is_upright(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _remove_jpeg_rotation(image: JpegImageFile, content: bytes) -> bytes:
    """Remove the metadata segments that ask for a rotation. The compressed pixels stay as they are."""
    if _is_upright(image):
        return content
    for marker, payload in image.applist:
        if marker == "APP1":  # EXIF and XMP
            content = content.replace(b"\xff\xe1" + (len(payload) + 2).to_bytes(2) + payload, b"", 1)
    return content
