"""Real files that trip up readers, against their raw bytes, their twins and a plain decoding."""

import zlib

import numpy as np
import pytest
from PIL import Image

from researchkit.media.images import center_crop, read_image, to_array

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def awkward(shared):
    return shared / "data/groupdiff/awkward"


def pixels(path):
    return to_array(read_image(path), 3).astype(float)


def decoded(path, mode):
    with Image.open(path) as stored:
        return np.asarray(stored.convert(mode), dtype=float)


def test_every_file_reads_in_its_own_mode(awkward):
    paths = sorted(awkward.iterdir())
    assert paths
    for path in paths:
        image = read_image(path, at_least=64)
        assert image.mode == ("L" if path.name.startswith("gray") else "RGB"), path
        assert center_crop(image, 64).size == (64, 64)


@pytest.mark.parametrize("name", ["exif_5.jpg", "exif_6.jpg"])
def test_turned_photographs_match_the_upright_one(awkward, name):
    assert np.abs(pixels(awkward / name) - decoded(awkward / "exif_1.jpg", "RGB")).mean() < 5


@pytest.mark.parametrize(
    "name", ["gray.jpg", "png_named.JPEG", "photo.webp", "palette.gif", "cmyk.jpg", "cmyk_as_rgb.jpg", "exif_1.jpg"]
)
def test_opaque_8_bit_files_keep_their_tones(awkward, name):
    assert np.abs(pixels(awkward / name) - decoded(awkward / name, "RGB")).mean() < 1


def test_alpha_is_laid_on_white(awkward):
    rgba = decoded(awkward / "alpha.png", "RGBA")
    alpha = rgba[..., 3:] / 255
    np.testing.assert_allclose(pixels(awkward / "alpha.png"), alpha * rgba[..., :3] + (1 - alpha) * 255, atol=1)


def test_palette_alpha_is_laid_on_white(awkward):
    with Image.open(awkward / "palette.png") as stored:
        indices, colours = np.asarray(stored), np.reshape(stored.getpalette(), (-1, 3))
        alpha = np.array(list(stored.info["transparency"].ljust(256, b"\xff")))[indices, None] / 255
    np.testing.assert_allclose(
        pixels(awkward / "palette.png"), alpha * colours[indices] + (1 - alpha) * 255, atol=1
    )


@pytest.mark.parametrize("name", ["gray16.pgm", "gray16.png"])
def test_16_bit_grey_matches_the_raw_samples(awkward, name):
    image = read_image(awkward / name)
    raw = np.frombuffer((awkward / "gray16.pgm").read_bytes()[-2 * image.width * image.height :], ">u2")
    np.testing.assert_array_equal(np.asarray(image).ravel(), np.rint(raw / 257))


def test_a_dark_16_bit_tiff_is_not_stretched(awkward):
    image = read_image(awkward / "gray16.tif")
    raw = np.frombuffer((awkward / "gray16.tif").read_bytes()[-2 * image.width * image.height :], "<u2")
    np.testing.assert_array_equal(np.asarray(image).ravel(), np.rint(raw / 257))


def test_16_bit_colour_matches_the_inflated_tile(awkward):
    with Image.open(awkward / "rgb16.tiff") as stored:
        (width, height), tile_width, (start,) = stored.size, stored.tag_v2[322], stored.tag_v2[324]
    raw = np.frombuffer(zlib.decompressobj().decompress((awkward / "rgb16.tiff").read_bytes()[start:]), "<u2")
    np.testing.assert_allclose(
        pixels(awkward / "rgb16.tiff"), raw.reshape(-1, tile_width, 3)[:height, :width] / 257, atol=1
    )
