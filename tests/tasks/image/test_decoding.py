import io
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from sharpscape import InputError
from sharpscape.tasks.image.decoding import decode_image
from tests.reference.images import generate_image

SIZE = 16
GRAY = np.random.default_rng(0).integers(0, 256, (SIZE, SIZE), np.uint8)
RGB = np.random.default_rng(1).integers(0, 256, (SIZE, SIZE, 3), np.uint8)


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def decode_pixels(image, image_format="PNG", size=SIZE, **options):
    return (
        decode_image(encode_image(image, image_format, **options), size).pixels.transpose(1, 2, 0).astype(int)
    )


@pytest.mark.parametrize(
    ("values", "image_format"),
    [
        (GRAY, "PNG"),
        (GRAY.astype(np.uint16) * 257, "PNG"),
        (GRAY.astype(np.uint16) * 257, "TIFF"),
        (GRAY.astype(np.uint16) * 257, "PPM"),
        (GRAY.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_decode_image_gives_same_gray_for_every_bit_depth(values, image_format):
    assert (decode_pixels(Image.fromarray(values), image_format) == GRAY[..., None]).all()


@pytest.mark.parametrize("values", [~GRAY, ~GRAY * np.uint16(257), ~GRAY / np.float32(255)])
def test_decode_image_inverts_tiff_whose_zero_is_white(values):
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    data = encode_image(Image.fromarray(values), "TIFF").replace(black_is_zero, white_is_zero)
    np.testing.assert_array_equal(decode_image(data, SIZE).pixels[0], GRAY)


@settings(max_examples=150)
@given(
    image_format=st.sampled_from(["PNG", "JPEG", "TIFF", "GIF", "BMP", "WEBP", "PPM", "AVIF"]),
    replacements=st.dictionaries(st.integers(0, 130), st.integers(0, 255), min_size=1, max_size=3),
)
@example("TIFF", {72: 2})  # the strip offsets become text
@example("AVIF", {81: 0})  # Pillow raises RuntimeError
@pytest.mark.filterwarnings("ignore")
def test_decode_image_raises_only_input_error_for_corrupt_header(image_format, replacements):
    data = bytearray(encode_image(Image.fromarray(RGB), image_format))
    for index, value in replacements.items():
        data[index] = value
    with suppress(InputError):
        assert decode_image(bytes(data), SIZE).pixels.shape == (3, SIZE, SIZE)


def test_decode_image_composites_alpha_on_white():
    alpha = GRAY[..., None] / 255
    actual = decode_pixels(Image.fromarray(np.dstack([RGB, GRAY])))
    assert np.abs(actual - (alpha * RGB + (1 - alpha) * 255)).max() <= 1


@pytest.mark.parametrize("image_format", ["PNG", "GIF"])
def test_decode_image_applies_palette_and_its_transparency(image_format):
    palette = np.array([[255, 0, 0], [0, 200, 0], [0, 0, 100]], np.uint8)
    image = Image.fromarray(GRAY % 3)
    image.putpalette(palette.tobytes())
    assert (decode_pixels(image, image_format) == palette[GRAY % 3]).all()
    palette[1] = 255
    assert (decode_pixels(image, image_format, transparency=1) == palette[GRAY % 3]).all()


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "JPEG"])
def test_decode_image_follows_exif_orientation(orientation, quarter_turns, image_format):
    image = generate_image(0, size=SIZE)
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = np.rot90(decode_pixels(image, image_format), quarter_turns)
    assert (decode_pixels(image, image_format, exif=exif) == expected).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_matches_pillow_for_every_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(Image.fromarray(RGB), exif=exif))))
    assert (decode_pixels(Image.fromarray(RGB), exif=exif) == np.asarray(expected)).all()


def test_decode_image_ignores_corrupt_exif():
    assert (decode_pixels(Image.fromarray(RGB), exif=b"Exif\0\0not a TIFF header") == RGB).all()


@pytest.mark.parametrize(("image_format", "mode"), [("PNG", "RGB"), ("JPEG", "RGB"), ("JPEG", "CMYK")])
def test_decode_image_matches_torchvision_resize_and_crop(image_format, mode):
    transforms = pytest.importorskip("torchvision.transforms")
    image = generate_image(0).resize((600, 400), Image.Resampling.BICUBIC)
    expected = np.asarray(transforms.CenterCrop(32)(transforms.Resize(32)(image)))
    assert np.abs(decode_pixels(image.convert(mode), image_format, size=32) - expected).mean() < 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is not an image"),
        (b"path,label", "is not an image"),
        (encode_image(Image.fromarray(RGB))[:-200], "cannot be decoded"),
        (encode_image(generate_image(0, size=64), "JPEG")[:-200], "cannot be decoded"),
        (encode_image(Image.fromarray(GRAY.astype(np.float32)), "TIFF"), "outside 0 to 1"),
    ],
    ids=["empty", "text", "truncated PNG", "truncated JPEG", "unscaled floats"],
)
def test_decode_image_names_cause_of_failure(data, message):
    with pytest.raises(InputError, match=message):
        decode_image(data, SIZE)
