"""HDR and wide colour, from files that are encoded here by the formulas of BT.2100."""

import io
import struct
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support import cli, succeed

from researchkit.core.errors import Unreadable
from researchkit.media.file_lists import FileList, content_digest
from researchkit.media.images import read_image
from researchkit.media.recoloured import pixel_digest
from researchkit.media.video import Video

TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
LUMA = np.array([0.2627, 0.6780, 0.0593])
TAGS = {"sdr": (1, 1), "wide": (9, 14), "p3": (12, 13), "pq": (9, 16), "hlg": (9, 18)}


def signal_of(colour, kind, gain=1):
    light = gain * ((np.divide(colour, 255) + 0.055) / 1.055) ** 2.4
    light = {"sdr": np.eye(3), "p3": TO_P3}.get(kind, TO_2020) @ light
    if kind == "pq":
        power = (light * 203 / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    if kind == "hlg":
        shown = light * 0.203
        scene = shown * (LUMA @ shown) ** (-1 / 6)
        high = 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    return 1.055 * light ** (1 / 2.4) - 0.055


def write_clip(path, colour, kind, gain=1, matrix=9):
    red, _, blue = signal = signal_of(colour, kind, gain)
    luma = LUMA @ signal
    codes = np.round([64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746])
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "1"}, width=48, height=32, pix_fmt="yuv420p10le")
        tags = stream.codec_context
        tags.colorspace, tags.color_range = matrix, 1
        tags.color_primaries, tags.color_trc = TAGS[kind]
        for _ in range(16):
            frame = av.VideoFrame(48, 32, "yuv420p10le")
            for plane, code in zip(frame.planes, codes, strict=True):
                plane.update(np.full(plane.buffer_size // 2, code, "<u2").tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("kind", TAGS)
@pytest.mark.parametrize("colour", [(200, 40, 40), (60, 150, 90), (118, 118, 118)])
def test_a_colour_is_the_same_however_it_was_recorded(tmp_path, kind, colour):
    video = Video(write_clip(tmp_path / "a.mp4", colour, kind))
    for size in (None, (10, 14)):
        np.testing.assert_allclose(video.frames([3], size)[0, 5, 5], colour, atol=4)


@pytest.mark.parametrize("kind", ["pq", "hlg"])
def test_highlights_keep_their_order_and_hue(tmp_path, kind):
    found = [
        Video(write_clip(tmp_path / f"{g}.mp4", (255, 180, 90), kind, g)).frames([0])[0, 0, 0] for g in (1, 2, 4)
    ]
    assert found[0][0] < found[1][0] < found[2][0] < 255
    np.testing.assert_allclose(np.divide(found[2], found[2][0]) * 255, (255, 180, 90), atol=4)


def test_inspect_sees_the_true_colour(tmp_path):
    write_clip(tmp_path / "a.mov", (200, 40, 40), "hlg")
    report = cli("encoder", "inspect", "--data", tmp_path, "--json").json()
    assert report["sets"]["videos"]["mean_colour"] == pytest.approx([0.78, 0.16, 0.16], abs=0.02)


@pytest.mark.parametrize("recipe", ["encoder", "views"])
def test_a_colour_space_that_cannot_be_converted_is_skipped_by_name(tmp_path, recipe):
    names = {8: "YCgCo", 10: "constant luminance", 12: "matrix 12", 14: "ICtCp"}
    for matrix in (1, *names):
        write_clip(tmp_path / f"{matrix}.mp4", (128, 128, 128), "sdr", matrix=matrix)
    report = cli(recipe, "inspect", "--preset", "tiny", "--data", tmp_path, "--json").json()
    reasons = {int(Path(one["path"]).stem): one["reason"] for one in report["skipped"]}
    assert report["samples"] == 1 and all(name in reasons[matrix] for matrix, name in names.items())
    with pytest.raises(Unreadable, match="14.mp4.*ICtCp"):
        Video(tmp_path / "14.mp4")


def retagged(data, kind):
    start = data.index(b"colrnclx") + 8
    return data[:start] + struct.pack(">HH", *TAGS[kind]) + data[start + 4 :]


@pytest.mark.parametrize("kind", TAGS)
def test_an_avif_photo_is_upright_and_in_its_true_colours(tmp_path, kind):
    colours = (200, 40, 40), (60, 150, 90)
    stored = np.uint8([np.round(255 * signal_of(colour, kind)) for colour in colours])
    exif = Image.Exif()
    exif[0x0112] = 6  # the stored left side is the top
    Image.fromarray(stored[None].repeat(16, 0).repeat(16, 1)).save(
        file := io.BytesIO(), "AVIF", quality=100, exif=exif
    )
    (tmp_path / "a.avif").write_bytes(retagged(file.getvalue(), kind))
    pixels = np.asarray(read_image(tmp_path / "a.avif"))
    assert pixels.shape == (32, 16, 3)
    np.testing.assert_allclose(pixels[[4, 28], 8], colours, atol=8)


def test_only_caches_of_converted_files_are_given_up(tmp_path):
    for kind in ("sdr", "hlg"):
        path = write_clip(tmp_path / f"{kind}.mp4", (200, 40, 40), kind)
        files = FileList.of([("a.mp4", str(path), path.stat().st_size, 0)])
        assert (pixel_digest(files) == content_digest(files)) == (kind == "sdr")


@pytest.mark.parametrize("recipe, packed", [("encoder", False), ("encoder", True), ("views", False)])
def test_a_run_that_took_hdr_for_srgb_can_only_be_forked(tmp_path, recipe, packed):
    data = tmp_path / "data"
    for number, kind in enumerate(["sdr", "sdr", "hlg", "sdr"]):
        write_clip(data / f"{kind}{number}.mp4", (60 + 40 * number, 40, 40), kind)
    if packed:
        with tarfile.open(tmp_path / "clips.tar", "w") as tar:
            for path in sorted(data.iterdir()):
                tar.add(path, path.name)
        data = tmp_path / "clips.tar"
    train = recipe, "train", "--data", data, "--batch-size", 2, "--eval-every", 0, "--val-share", 0
    succeed(cli(*train, "--out", tmp_path / "run", "--steps", 1, "--reader-version", 1))
    refused = cli(*train, "--out", tmp_path / "run", "--steps", 2)
    assert refused.status == 2 and all(words in refused.err for words in ("hlg2", "HDR", "--fork-from"))
    succeed(cli(*train, "--out", tmp_path / "fork", "--steps", 2, "--fork-from", tmp_path / "run"))
