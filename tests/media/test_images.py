import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageCms

from researchkit.core.errors import Unreadable, UserError
from researchkit.media.images import center_crop, read_image, to_array, to_uint8, write_image

pytestmark = pytest.mark.filterwarnings("error")

BLOCKS = np.random.default_rng(0).integers(0, 256, (2, 3, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
# From the EXIF standard: which sides of the scene the stored first row and first column are.
STORED = {
    1: BLOCKS,
    2: BLOCKS[:, ::-1],
    3: BLOCKS[::-1, ::-1],
    4: BLOCKS[::-1],
    5: BLOCKS.swapaxes(0, 1),
    6: BLOCKS[:, ::-1].swapaxes(0, 1),
    7: BLOCKS[::-1, ::-1].swapaxes(0, 1),
    8: BLOCKS[::-1].swapaxes(0, 1),
}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


def saved(path, image, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def grey_tiff(path, values, photometric=1):
    """One row of samples, in types that Pillow cannot write."""
    kind = "uif".index(values.dtype.kind) + 1
    tags = {256: len(values), 257: 1, 258: 8 * values.itemsize, 262: photometric, 273: 110, 278: 1}
    tags |= {279: values.nbytes, 339: kind}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + values.tobytes())
    return path


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_all_orientations_come_out_upright(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    options = {".jpg": {"quality": 100, "subsampling": 0}, ".webp": {"lossless": True}}.get(suffix, {})
    image = read_image(saved(tmp_path / f"a{suffix}", STORED[orientation], exif=exif, **options))
    np.testing.assert_allclose(np.asarray(image, dtype=int), BLOCKS, atol=3 if suffix == ".jpg" else 0)
    assert 274 not in image.getexif()


@pytest.mark.parametrize("block", [b"nonsense", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff\x01", b"II"])
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp"])
def test_broken_exif_keeps_the_picture(tmp_path, block, suffix):
    broken = saved(tmp_path / f"a{suffix}", BLOCKS, exif=b"Exif\0\0" + block)
    assert read_image(broken) == read_image(saved(tmp_path / f"b{suffix}", BLOCKS))


@pytest.mark.parametrize("dtype", ["<u2", "<i2", "<u4", "<i4", "<f4"])
def test_deep_samples_scale_by_their_type(tmp_path, dtype):
    white = 1 if dtype == "<f4" else np.iinfo(dtype).max
    for levels in [np.arange(256), np.arange(10, 20)]:
        path = grey_tiff(tmp_path / "a.tif", (levels / 255 * white).astype(dtype))
        np.testing.assert_array_equal(read_image(path), [levels])


def test_white_is_zero(tmp_path):
    path = grey_tiff(tmp_path / "a.tif", np.array([0, 65535], "<u2"), photometric=0)
    np.testing.assert_array_equal(read_image(path), [[255, 0]])


@pytest.mark.parametrize("dtype", ["<i4", "<f4"])
def test_32_bit_values_in_another_unit_are_refused(tmp_path, dtype):
    with pytest.raises(Unreadable, match="from 0 to 255.*8 or 16 bits"):
        read_image(grey_tiff(tmp_path / "a.tif", np.arange(256).astype(dtype)))


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (np.array([[[0, 0], [0, 255], [0, 102]]], np.uint8), {}, [255, 0, 153]),
        (np.array([[7, 8]], np.uint8), {"transparency": 7}, [255, 8]),
        (np.array([[2570, 2571]], np.uint16), {"transparency": 2570}, [255, 10]),
        (np.array([[[1, 2, 3], [4, 5, 6]]], np.uint8), {"transparency": (1, 2, 3)}, [[255] * 3, [4, 5, 6]]),
        (np.array([[True, False]]), {}, [255, 0]),
        (Image.fromarray(np.array([[7, 8]], np.uint8)).convert("P"), {}, [7, 8]),
    ],
)
def test_png_kinds(tmp_path, stored, options, expected):
    np.testing.assert_array_equal(read_image(saved(tmp_path / "a.png", stored, **options)), [expected])


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_profile_is_applied(tmp_path, mode):
    # sRGB with its red and blue primaries exchanged, under another name.
    profile = srgb_profile().replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    stored = Image.fromarray(BLOCKS).quantize().convert(mode)
    image = read_image(saved(tmp_path / "a.png", stored, icc_profile=profile))
    np.testing.assert_allclose(np.asarray(image, dtype=int), BLOCKS[..., ::-1], atol=1)


@pytest.mark.parametrize(
    "profile", [srgb_profile(), b"not a profile", srgb_profile()[:200]], ids=["srgb", "junk", "cut"]
)
def test_srgb_and_broken_profiles_change_nothing(tmp_path, profile):
    np.testing.assert_array_equal(read_image(saved(tmp_path / "a.png", BLOCKS, icc_profile=profile)), BLOCKS)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".gif", ".bmp", ".tif", ".webp", ".ppm"])
def test_half_a_file_is_unreadable(tmp_path, suffix):
    path = saved(tmp_path / f"a{suffix}", np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(Unreadable, match="damaged"):
        read_image(path)


def test_reasons(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    (tmp_path / "folder.png").mkdir()
    saved(tmp_path / "postscript.png", BLOCKS, format="EPS")
    png = saved(tmp_path / "huge.png", BLOCKS).read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    (tmp_path / "huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    reasons = {"empty.png": "empty", "page.jpg": "not an image", "postscript.png": "not an image"}
    reasons |= {"folder.png": "cannot open", "gone.png": "does not exist", "huge.png": "too large"}
    for name, reason in reasons.items():
        with pytest.raises(Unreadable) as caught:
            read_image(tmp_path / name)
        assert reason in caught.value.reason and caught.value.path == str(tmp_path / name)


@given(st.sampled_from([".png", ".jpg", ".gif", ".webp"]), st.floats(0, 0.99), st.binary(min_size=1, max_size=4))
def test_damage_gives_an_image_or_unreadable(scratch, suffix, where, junk):
    path = saved(scratch / f"a{suffix}", BLOCKS)
    data = path.read_bytes()
    start = int(where * len(data))
    path.write_bytes(data[:start] + junk + data[start + len(junk) :])
    try:
        assert read_image(path).mode in ("L", "RGB")
    except Unreadable as error:
        assert error.reason


@pytest.mark.parametrize(
    ("at_least", "short_side"), [(None, 512), (16, 64), (32, 64), (33, 128), (128, 256), (300, 512)]
)
def test_draft_keeps_twice_the_size(tmp_path, at_least, short_side):
    path = saved(tmp_path / "a.jpg", BLOCKS.repeat(16, 0).repeat(16, 1))
    assert read_image(path, at_least).size == (short_side * 3 // 2, short_side)


@given(st.integers(1, 400), st.integers(1, 400), st.integers(1, 40))
def test_any_shape_crops_to_a_square_of_the_same_tone(width, height, size):
    np.testing.assert_array_equal(center_crop(Image.new("L", (width, height), 93), size), np.full((size, size), 93))


def test_a_thin_strip_crops_to_its_middle():
    strip = np.zeros((1, 2_000_000), np.uint8)
    strip[:, 999_990:1_000_010] = 200
    assert center_crop(Image.fromarray(strip), 256).getextrema() == (200, 200)


@given(arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]))))
def test_round_trip(scratch, pixels):
    write_image(scratch / "new/a.png", to_uint8(pixels.astype(np.float32) / 127.5 - 1))
    np.testing.assert_array_equal(to_array(read_image(scratch / "new/a.png"), pixels.shape[2]), pixels)
    assert [path.name for path in (scratch / "new").iterdir()] == ["a.png"]


def test_to_uint8_rounds_and_clips():
    assert to_uint8([-np.inf, -0.995, 0.999, 1e30, np.nan]).tolist() == [0, 1, 255, 255, 128]


def test_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(UserError, match="use .png"):
        write_image(tmp_path / "a.txt", BLOCKS)
