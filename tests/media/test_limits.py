"""Past a limit the command line refuses quickly, in little memory; below it, large files are read."""

import importlib
import io
import math
import multiprocessing
import resource
import struct
import sys
import time
import zipfile
import zlib

import av
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support import PATIENCE, cli

from researchkit.core.documents import read_json, read_yaml
from researchkit.core.errors import Unreadable
from researchkit.engine.recipe import find_recipe
from researchkit.media import video_index
from researchkit.media.images import read_image
from researchkit.media.tables import read_table
from researchkit.media.video import Video, write_video
from researchkit.motion.data.bvh import read_bvh, write_bvh
from researchkit.motion.gaits import gait

MEMORY, SECONDS = 2**29, 10  # beyond what the process has at the start; CPU time, so that a busy machine passes
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and a limit on the address space")


slow = pytest.mark.slow


def first_then_slow(name, first, *others):
    """One case of each limit runs by default."""
    return pytest.mark.parametrize(name, [first, *(pytest.param(other, marks=slow) for other in others)])


def capped(*arguments, seconds=SECONDS):
    """What the command prints, in a process that is killed past the caps."""

    def run():
        torch.set_num_threads(1)  # the threads of the parent are not forked
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(time.process_time()) + seconds,) * 2)
        sender.send(tuple(cli(*arguments)))

    find_recipe("groupdiff" if arguments[0] == "sweep" else arguments[0])  # imports are not what is measured
    importlib.import_module("researchkit.engine.verbs.sweep")
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=run)).start()
    sender.close()
    try:
        assert receiver.poll(PATIENCE), "it hangs"
        status, out, err = receiver.recv()  # raises if the process died
    finally:
        process.kill()
        process.join()
    assert status in (0, 2) and len(err) < 3000, err[:3000]
    return out + err


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def png(width, height):
    """A header that promises a picture."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(bytes(99)))
        + chunk(b"IEND", b"")
    )


GRASPS = "image,text,x,y,width,height,angle,mask\n{},it,9,9,8,4,0,{}\n"


@first_then_slow("recipe", "groupdiff", "encoder", "views", "grasp")
def test_pixels(tmp_path, recipe):
    for name in ("a/1.png", "a/2.png"):
        put(tmp_path / name, png(16_000, 16_000))
    put(tmp_path / "grasps.csv", GRASPS.format("a/1.png", ""))
    assert "limit of 250,000,000 pixels" in capped(recipe, "inspect", "--data", tmp_path, "--json")


@slow
def test_pixels_of_a_mask(tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    put(tmp_path / "mask.png", png(16_000, 16_000))
    put(tmp_path / "grasps.csv", GRASPS.format("a.png", "mask.png"))
    assert "limit of 250,000,000 pixels" in capped("grasp", "inspect", "--data", tmp_path, "--json")


@slow
def test_pixels_of_a_frame(tmp_path):
    put(tmp_path / "a.mp4", b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n")
    assert "limit of 134,217,728 pixels in a frame" in capped("views", "inspect", "--data", tmp_path, "--json")


def test_frames_of_a_video(tmp_path):
    frames = 2_000_001
    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        stream = container.add_stream("rawvideo", 25, width=2, height=2, pix_fmt="rgb24")
        for _ in range(2):
            container.mux(stream.encode(av.VideoFrame(2, 2, "rgb24")))
    data = bytearray(file.getvalue())
    for box, offset in [(b"stts", 12), (b"stsc", 16), (b"stsz", 12)]:  # the three places that count the frames
        struct.pack_into(">I", data, data.rindex(box) + offset, frames)
    struct.pack_into(">I", data, data.rindex(b"edts"), int.from_bytes(b"free"))
    put(tmp_path / "a.mov", bytes(data) + struct.pack(">I4s", 0, b"free") + bytes(12 * frames))
    assert "limit of 2,000,000 frames" in capped("views", "inspect", "--data", tmp_path, "--json")


def test_frames_that_no_header_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(video_index, "MAX_VIDEO_FRAMES", 20)
    header, frame = b"YUV4MPEG2 W2 H2 F25:1 C420\n", b"FRAME\n" + bytes(6)
    assert len(Video(header + frame * 20)) == 20
    with pytest.raises(Unreadable, match="limit of 20 frames"):
        Video(header + frame * 21)


JOINT = "JOINT a { OFFSET 0 1 0 CHANNELS 0\n"


def rig(joints="", frames=1, rows=1, seconds=0.05):
    head = f"HIERARCHY\nROOT a {{ OFFSET 0 0 0 CHANNELS 1 Xposition\n{joints}}}\n"
    return f"{head}MOTION\nFrames: {frames}\nFrame Time: {seconds}\n" + "0\n" * rows


BVH = {
    "100 levels of nesting": lambda: rig(JOINT * 50_000),
    "2,000 joints": lambda: rig(f"{JOINT}}}\n" * 50_000),
    "1,000,000 frames": lambda: rig(frames=10**9),
    "50,000,000 joints times frames": lambda: rig(f"{JOINT}}}\n" * 1000, rows=60_000),
    "1,000,000 characters in a line": lambda: rig(" " * 1_000_001),
}


@first_then_slow("limit", *BVH)
def test_bvh_files(tmp_path, limit):
    put(tmp_path / "captions.csv", "file,caption\na.bvh,walks")
    put(tmp_path / "a.bvh", BVH[limit]())
    assert f"limit of {limit}" in capped("motion", "inspect", "--data", tmp_path, "--json")


@slow
@pytest.mark.parametrize(
    "frames, fps, limit",
    [(1_000_001, 120, "1,000,000 frames;"), (10**9, 120, "2,147,483,648 bytes"), (1001, 1, "1,000,000 frames at")],
)
def test_motion_arrays(tmp_path, frames, fps, limit):
    put(tmp_path / "captions.csv", "file,caption\na.npz,walks")
    stored = frames if frames < 10**9 else 1
    poses = np.zeros((min(stored, 1001), 66), np.int8)
    np.savez_compressed(tmp_path / "a.npz", trans=np.zeros((stored, 3), np.int8), poses=poses, fps=fps)
    if stored < frames:
        with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
            archive.writestr("root_orient.npy", b"")
            archive.getinfo("root_orient.npy").file_size = 3 * frames
    assert f"limit of {limit}" in capped("motion", "inspect", "--data", tmp_path, "--fps", 1000, "--json")


@first_then_slow("recipe", "grasp", "encoder", "motion")
def test_a_long_line_and_a_huge_wrong_file(tmp_path, recipe):
    name = "captions.csv"
    put(tmp_path / name, "file\n" + "x" * 1_000_001)
    assert "line 2: it is over the limit of 1,000,000 characters" in capped(
        recipe, "inspect", "--data", tmp_path / name
    )
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**33)  # takes no room on the disk
    assert "not plain text" in capped(recipe, "inspect", "--data", tmp_path / name)


def laughs(line):
    return "a0: &a0 {ha: ha}\n" + "".join(f"a{n + 1}: &a{n + 1} {line % (f'*a{n}, ' * 10)}\n" for n in range(12))


YAML = {
    "aliases": (laughs("[%s]"), "limit of 1,000,000 characters repeated by aliases"),
    "merges": (laughs("{<<: [%s]}"), "limit of 1,000,000 characters repeated by aliases"),
    "a cycle": ("data: &a [*a]", "lies inside the value"),
    "brackets": ("data: " + "[" * 100_000, "limit of 100 levels"),
    "a chain": (
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(999)),
        "limit of 100 levels",
    ),
}


@slow
def test_a_large_file_of_data_given_as_a_config(tmp_path):
    file = put(tmp_path / "a.yaml", "- 1\n" * 5_000_000)
    assert "limit of 200,000 values" in capped("groupdiff", "inspect", "--config", file, seconds=30)


@first_then_slow("kind", *YAML)
def test_yaml(tmp_path, kind):
    text, limit = YAML[kind]
    file = put(tmp_path / "a.yaml", text)
    assert limit in capped("groupdiff", "inspect", "--config", file)
    assert limit in capped("sweep", file, "--out", tmp_path / "sweep")


@slow
def test_points_of_a_sweep(tmp_path):
    grid = "".join(f"  {name}: {list(range(1, 100))}\n" for name in ("steps", "width", "depth", "batch_size"))
    file = put(tmp_path / "a.yaml", f"recipe: groupdiff\ngrid:\n{grid}")
    assert "limit of 100,000 points" in capped("sweep", file, "--out", tmp_path / "sweep")


@first_then_slow("levels", 101, 10**6)
def test_json_nesting(tmp_path, levels):
    put(tmp_path / "a.png", b"")
    put(tmp_path / "a.json", "[" * levels + "]" * levels)
    assert "limit of 100 levels" in capped("grasp", "inspect", "--data", tmp_path)


@slow
@pytest.mark.parametrize("pattern", ["", "**/*.png"])
def test_deep_folders_and_a_maze_of_links(tmp_path, pattern):
    put(tmp_path.joinpath("deep", *"a" * 120, "1.png"), b"")
    assert "limit of 100 levels" in capped("groupdiff", "inspect", "--data", tmp_path / "deep" / pattern)
    for number in range(30):
        (folder := tmp_path / "maze" / str(number)).mkdir(parents=True)
        for name in "ab":
            (folder / name).symlink_to(f"../{number + 1}")
    assert "limit of 100 ways to one link" in capped(
        "groupdiff", "inspect", "--data", tmp_path / "maze/0" / pattern
    )


def test_files_just_below_the_limits_are_read(tmp_path):
    assert len(read_table(put(tmp_path / "a.csv", "a,b\n1," + "x" * 999_998), ["b"])[0]["b"]) == 999_998
    assert str(read_json(put(tmp_path / "a.json", "[" * 100 + "]" * 100))).count("[") == 100
    assert str(read_yaml(put(tmp_path / "a.yaml", "a: " + "[" * 99 + "]" * 99))).count("[") == 99
    many = "base: &base {lr: 0.1, data: [a, b]}\n" + "".join(f"run{n}: {{<<: *base}}\n" for n in range(500))
    assert read_yaml(put(tmp_path / "a.yaml", many))["run499"]["data"] == ["a", "b"]
    assert read_bvh(put(tmp_path / "a.bvh", rig(JOINT * 99 + "}\n" * 99))).positions()[0, -1, 1] == 99


@slow
def test_the_largest_files_that_people_bring_are_read(tmp_path):
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "phone.jpg")  # 200 megapixels
    assert read_image(tmp_path / "phone.jpg", 224).getextrema() == (90, 90)
    write_video(tmp_path / "8k.mp4", np.zeros((2, 4320, 7680, 3), np.uint8), 25)
    assert Video(tmp_path / "8k.mp4").frames([1], (8, 8)).max() == 0

    write_bvh(tmp_path / "a.bvh", poses := gait("walk", 100), 120)
    head, rows = (tmp_path / "a.bvh").read_text().split("0.0083333\n")
    hour = read_bvh(put(tmp_path / "a.bvh", f"{head}0.0083333\n{rows * 4320}"))
    assert len(hour.values) == 3600 * 120
    np.testing.assert_allclose(hour.positions()[-100:, hour.names.index("head")], poses.joints()[:, 15], atol=1e-4)
