"""Decoding of an image file into the picture that a viewer shows, at a fixed size."""

import io
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, TiffImageFile

from sharpscape.core.errors import InputError
from sharpscape.tasks.datasets.manifests.layouts import FileType

# HEIC is listed although Pillow cannot decode it, so that a phone's photos are reported and not skipped.
IMAGE_FILES = FileType(
    "image",
    frozenset(
        {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm"}
        | {".tif", ".tiff", ".webp"}
    ),
)
CHANNEL_COUNT = 3

_MAX_HEADER_COUNT = 200  # files whose headers are read, which is enough for a median
_MAX_16_BIT_VALUE = 65535
_MAX_8_BIT_VALUE = 255
_WHITE_IS_ZERO = 0  # a TIFF file's photometric interpretation
_BACKGROUND_COLOR = "white"  # behind transparent pixels
_REDUCING_GAP = 3.0  # Pillow's value from which a reduction in two steps looks like one in a single step
_TRANSPOSITIONS: dict[object, Image.Transpose] = {  # by the EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow raises these for corrupt files, depending on their format.
_DECODING_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    TypeError,
    RuntimeError,
    EOFError,
    Image.DecompressionBombError,
)


class DecodedImage(NamedTuple):
    pixels: NDArray[np.uint8]  # of shape (3, size, size)
    original_pixel_count: int


def decode_image(data: bytes, size: int) -> DecodedImage:
    """Return the central square of the file `data` as RGB, resized to `size`.

    Raises:
        InputError: The file cannot be decoded. The message is the predicate of a sentence.
    """
    try:
        with Image.open(io.BytesIO(data)) as image:
            pixel_count = image.width * image.height
            image.draft(None, (size, size))  # a JPEG file is decoded at a fraction of its size, much faster
            image.load()  # this turns a TIFF file upright, and removes its tag
            resized = _resize_central_square(_convert_to_rgb(image), size)
            transposition = _find_transposition(image)
            if transposition is not None:
                resized = resized.transpose(transposition)
    except UnidentifiedImageError:
        raise InputError("is not an image in a format that Pillow reads; convert it to PNG or JPEG") from None
    except _DECODING_ERRORS as error:
        raise InputError(f"cannot be decoded ({error})") from None
    return DecodedImage(np.ascontiguousarray(np.asarray(resized).transpose(2, 0, 1)), pixel_count)


def read_file_bytes(path: Path) -> bytes:
    """Raises `InputError` with the predicate of a sentence, as `decode_image` does."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})") from None


def sample_image_sizes(paths: Sequence[Path]) -> list[tuple[int, int]]:
    """Return the width and height of an evenly spaced sample of `paths`, skipping unreadable files."""
    sizes = []
    for path in paths[:: 1 + len(paths) // _MAX_HEADER_COUNT]:
        with suppress(*_DECODING_ERRORS), warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            sizes.append(image.size)
    return sizes


def _find_transposition(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes the other tags again, which fails for mistyped ones."""
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation))
    except SyntaxError, struct.error:  # a viewer ignores corrupt metadata too
        return None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _reduce_to_8_bits(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, _BACKGROUND_COLOR)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _reduce_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grayscale image of 16 bits, or of floats from 0 to 1. Pillow's `convert` would clip it."""
    if image.mode == "I" and image.format == "TIFF":
        raise ValueError("it has signed or 32-bit integers, of an unknown range; save it with 8 or 16 bits")
    values = np.asarray(image)
    white_value = 1 if image.mode == "F" else _MAX_16_BIT_VALUE
    if not 0 <= values.min() <= values.max() <= white_value:
        raise ValueError(f"its values are outside 0 to {white_value}; save it with 8 or 16 bits")
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white_value, values)
    if isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        values = white_value - values  # Pillow inverts only up to 8 bits
    return Image.fromarray(np.rint(values * (_MAX_8_BIT_VALUE / white_value)).astype(np.uint8))


def _resize_central_square(image: Image.Image, size: int) -> Image.Image:
    if image.size == (size, size):
        return image
    side = min(image.size)
    left = (image.width - side) / 2
    top = (image.height - side) / 2
    box = (left, top, left + side, top + side)
    return image.resize((size, size), Image.Resampling.BILINEAR, box, _REDUCING_GAP)
