"""Passes and copies, as renderers and reconstruction tools leave them, are neither frames nor scenes."""

from pathlib import Path

import av
import numpy as np
import pytest
from support import cli, succeed
from views.scene_files import write_frames, write_transforms

from researchkit.views.data.index import find_scenes


def scenes_in(*paths):
    scene_index = find_scenes(paths)
    return {scene_index.scenes.name(row): len(scene_index.open(row)) for row in range(len(scene_index))}


def left_out(root):
    return {Path(path).relative_to(root).as_posix() for path, _ in find_scenes([root]).ignored}


@pytest.mark.parametrize("cameras", [True, False])
@pytest.mark.parametrize(
    "frame, passes",
    [
        ("r_{}.png", ["r_{}_depth_0000.png", "r_{}_normal_0001.png"]),
        ("frame-{:06}.color.jpg", ["frame-{:06}.depth.png"]),
        ("frame{:06}.jpg", ["depth{:06}.png"]),
        ("Shot{:04}.png", ["Normal{:04}.png", "Shot{:04}DepthMap.png"]),
        ("IMG_{}.JPG", ["IMG_{}.JPG.png", "IMG_{}_MASK.PNG"]),
        ("mask_{}.png", ["mask_{}_disp.png"]),
        ("{}.png", ["mask.png"]),
    ],
)
def test_passes_beside_frames(tmp_path, frame, passes, cameras):
    names = write_frames(tmp_path, frame)
    extras = {name for pattern in passes for name in write_frames(tmp_path, pattern, seed=1)}
    if cameras:
        write_transforms(tmp_path, names[1:])
    assert [path.name for path in find_scenes([tmp_path]).open(0).paths] == names
    assert left_out(tmp_path) == extras


def test_inspect_lists_the_passes(tmp_path):
    write_transforms(tmp_path, write_frames(tmp_path, "r_{}.png", count=12))
    write_frames(tmp_path, "r_{}_depth_0000.png", count=12, mode="L")
    write_frames(tmp_path, "r_{}_normal_0000.png", count=12, seed=2)
    facts = cli("views", "inspect", "--preset", "tiny", "--data", tmp_path, "--json").json()
    assert (facts["frames"]["max"], facts["with_cameras"], len(facts["skipped"])) == (12, 1, 24)
    assert {entry["reason"] for entry in facts["skipped"]} == {
        "a pass (depth), not a frame",
        "a pass (normal), not a frame",
    }


def test_a_camera_file_decides_what_names_cannot(tmp_path):
    names = write_frames(tmp_path, "v{}.png") + write_frames(tmp_path, "normal_{}.png", 2, seed=1)
    unknown = write_frames(tmp_path, "v{}_uvw.png", seed=2)
    write_frames(tmp_path, "v0_retake.png", count=1)
    write_transforms(tmp_path, names)
    assert left_out(tmp_path) == set(unknown)


@pytest.mark.parametrize(
    "frames, passes",
    [
        ("images", ["depths", "masks", "masks_2", "normal", "sam_masks"]),
        ("RGB", ["Depth_Maps"]),
        (".", ["mask"]),
        ("left", ["depth", "mask"]),
        ("vase", ["vase_mask"]),
        ("images/cam0", ["masks/cam0"]),
    ],
)
def test_folders_of_passes(tmp_path, frames, passes):
    write_frames(tmp_path / frames)
    for name in passes:
        write_frames(tmp_path / name, seed=1)
    assert scenes_in(tmp_path) == scenes_in(tmp_path / "*") == {frames: 4}
    assert left_out(tmp_path) == {name.partition("/")[0] for name in passes}


def test_passes_with_their_own_times_or_without_colour(tmp_path):
    write_frames(tmp_path / "desk/rgb", "1305.{}17.png")
    write_frames(tmp_path / "desk/depth", "1305.{}52.png")
    write_frames(tmp_path / "yard/left")
    write_frames(tmp_path / "yard/mask", mode="L")
    assert scenes_in(tmp_path) == {"desk/rgb": 4, "yard/left": 4}


def test_scenes_that_only_sound_like_passes_or_copies(tmp_path):
    sizes = {"mask": 1, "african_mask": 1, "normal": 1, "dense": 1, "room": 1, "room_2": 2, "cam_1": 1, "cam_2": 1}
    sizes |= {"trip/images_1": 1, "trip/images_2": 1, "alone/depths": 1}
    for seed, (name, shrink) in enumerate(sizes.items()):
        write_frames(tmp_path / name, seed=seed, shrink=shrink)
    write_frames(tmp_path / "room", "depth of field.png", count=1)
    assert scenes_in(tmp_path) == dict.fromkeys(sizes, 4) | {"room": 5}


def write_copies(folder, scenes):
    for seed in range(scenes):
        for name, shrink in {"images": 1, "images_2": 2, "images_4": 4}.items():
            names = write_frames(folder / f"s{seed}" / name, seed=seed, shrink=shrink)
        write_transforms(folder / f"s{seed}", [f"images/{name}" for name in names])
    return folder


def test_smaller_copies_are_not_scenes(tmp_path):
    write_copies(tmp_path, 5)
    facts = cli("views", "inspect", "--preset", "tiny", "--data", tmp_path, "--json").json()
    assert (facts["samples"], facts["with_cameras"], facts["width"]["min"]) == (5, 5, 64)
    assert len(facts["skipped"]) == 10 and sum(facts["splits"].values()) == 5 and facts["splits"]["val"]
    assert scenes_in(tmp_path / "*/images*") == scenes_in(tmp_path)


@pytest.mark.parametrize(
    "versions",  # the first is the scene
    [
        {"images_4": 4, "images_8": 8},
        {"images": 1, "dense/images": 1, "images_8": 8},
        {"images": 1, "colmap/dense/0/images": 1},
        {"images": 1, "undistorted/images": 2},
        {"images": 1, "input": 1},
        {"Images": 1, "images_32x24": 2, "thumbnails": 4},
        {"garden": 1, "garden_half": 2},
        {".": 1, "images_2": 2},
    ],
    ids=" ".join,
)
def test_the_largest_version_is_the_scene(tmp_path, versions):
    (tmp_path / "sparse").mkdir()
    for name, shrink in versions.items():
        write_frames(tmp_path / name, shrink=shrink, size=(130, 75))
    assert scenes_in(tmp_path) == {next(iter(versions)): 4}


def test_a_copy_that_is_renamed_or_given_alone(tmp_path):
    write_frames(tmp_path / "images", "IMG_40{}.JPG")
    write_frames(tmp_path / "images_4", "image{:03}.png", shrink=4)
    assert scenes_in(tmp_path) == {"images": 4} and scenes_in(tmp_path / "images_4") == {".": 4}


def test_a_run_that_took_copies_for_scenes_must_be_forked(tmp_path, monkeypatch):
    data, run = write_copies(tmp_path / "data", 2), tmp_path / "run"
    flags = ("views", "train", "--preset", "tiny", "--image-size", 8, "--data", data)
    with monkeypatch.context() as earlier:
        earlier.setattr("researchkit.views.data.index.keep_frames", lambda folder, listing: [])
        succeed(cli(*flags, "--steps", 1, "--reader-version", 1, "--out", run))
    refused = cli(*flags, "--steps", 2, "--out", run)
    assert refused.status == 2 and "corrected readers" in refused.err and "--fork-from" in refused.err
    assert "smaller copy" in succeed(cli(*flags, "--steps", 2, "--fork-from", run, "--out", tmp_path / "fork")).err


def test_videos_in_other_colour_spaces_end_in_no_traceback(tmp_path):
    for matrix in (1, 8, 10, 14):  # BT.709, YCgCo, BT.2020 with constant luminance, ICtCp
        with av.open(str(tmp_path / f"{matrix}.mp4"), "w") as container:
            stream = container.add_stream("libx264", 10, width=16, height=16)
            stream.codec_context.colorspace = matrix
            grey = [av.VideoFrame.from_ndarray(np.full((24, 16), 128, np.uint8), "yuv420p") for _ in range(4)]
            for frame in [*grey, None]:
                container.mux(stream.encode(frame))
    facts = cli("views", "inspect", "--preset", "tiny", "--data", tmp_path, "--json").json()
    assert facts["samples"] >= 1 and facts["samples"] + len(facts["skipped"]) == 4
    assert all("colour" in entry["reason"] for entry in facts["skipped"])
