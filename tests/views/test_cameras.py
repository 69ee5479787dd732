"""True cameras as real tools write them, and ours as those tools read them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import cli
from views.scene_files import poses_of, write_colmap, write_frames, write_transforms

from researchkit.core.errors import Unreadable
from researchkit.media.images import read_image
from researchkit.media.video import write_video
from researchkit.views.data.camera_files import read_colmap, true_cameras
from researchkit.views.data.index import find_scenes

forms = pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
NAN = {"transform_matrix": np.full((4, 4), np.nan).tolist()}


def cameras_of(folder):
    return true_cameras(find_scenes([folder]).open(0))


def assert_all_placed(folder, expected):
    found = cameras_of(folder)
    assert found.faults == []
    np.testing.assert_allclose(found.poses, expected, atol=1e-9)


def inspected(data):
    return cli("views", "inspect", "--preset", "tiny", "--data", data, "--json").json()


def scored(model, data):
    return cli("views", "eval", model, "--data", data, "--split", "all", "--lpips", "never", "--json").json()


@pytest.mark.parametrize(
    "changes",
    [{}, {5: None}, {0: NAN}, {4: None, 5: NAN, 6: {"transform_matrix": None}}],
    ids=["whole", "absent", "nan", "the whole clip"],
)
def test_a_frame_without_a_camera_costs_only_that_frame(model_folder, tmp_path, changes):
    names = write_frames(tmp_path / "images", count=12)
    write_transforms(tmp_path, [f"images/{name}" for name in names], changes)
    expected = poses_of(12)
    expected[list(changes)] = np.nan
    np.testing.assert_allclose(cameras_of(tmp_path).poses, expected, atol=1e-9)
    facts, scores = inspected(tmp_path), scored(model_folder, tmp_path)
    assert facts["with_cameras"] == scores["scenes_with_cameras"] == 1 and facts["frames"]["min"] == 12
    assert np.isfinite(scores["median_rotation_error"]) and scores["skipped"] == facts["skipped"]
    assert sorted(re.findall(r"\d\d\.png", json.dumps(facts["skipped"]))) == [names[number] for number in changes]


@pytest.mark.parametrize("content", ["{", "one camera"])
def test_a_scene_without_usable_cameras_keeps_its_picture_scores(model_folder, tmp_path, content):
    write_transforms(tmp_path, write_frames(tmp_path)[:1])
    if content == "{":
        (tmp_path / "transforms.json").write_text(content)
    facts, scores = inspected(tmp_path), scored(model_folder, tmp_path)
    assert (facts["with_cameras"], scores["scenes_with_cameras"], scores["scenes"]) == (0, 0, 1)
    assert scores["skipped"] == facts["skipped"] and "transforms.json" in json.dumps(facts["skipped"])


def test_a_lost_frame_of_a_video_and_one_bad_projection(tmp_path):
    write_video(tmp_path / "a.mp4", np.zeros((3, 16, 16, 3), np.uint8), 1)
    lines = [f"{time} 1 1 0.5 0.5 0 0 1 0 0 {x} 0 1 0 0 0 0 1 0" for time, x in enumerate([1, "nan", 3])]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    found = cameras_of(tmp_path / "a.mp4")
    assert found.placed.tolist() == [0, 2] and "frame 1" in found.faults[0][1]
    for number, name in enumerate(write_frames(tmp_path / "b")):
        np.savetxt(tmp_path / "b" / name.replace(".png", "_P.txt"), number * np.eye(4)[:3])
    found = cameras_of(tmp_path / "b")
    assert found.placed.tolist() == [1, 2, 3] and found.faults[0][0].endswith("00_P.txt")


def test_inspect_reads_colmap_models(tmp_path):
    for seed, binary in enumerate([False, True]):
        names = write_frames(tmp_path / str(seed) / "images", seed=seed)
        write_colmap(tmp_path / str(seed) / "sparse/0", names, binary)
    facts = inspected(tmp_path)
    assert (facts["with_cameras"], facts["skipped"]) == (2, [])


@forms
@pytest.mark.parametrize(
    "model, photos",
    [("sparse/0", "images"), ("sparse", "my shots"), ("colmap/sparse/0", "images_4"), ("Sparse/0", ".")],
)
def test_where_colmap_models_lie(tmp_path, binary, model, photos):
    write_colmap(tmp_path / model, write_frames(tmp_path / photos, "vue é  {}.jpg"), binary)
    assert_all_placed(tmp_path, poses_of(4))


@forms
def test_a_rig_repeats_its_names_in_subfolders(tmp_path, binary):
    names = [f"{side}/{name}" for side in ("cam_1", "cam_2") for name in write_frames(tmp_path / "images" / side)]
    write_colmap(tmp_path / "sparse/0", names, binary)
    assert_all_placed(tmp_path / "images/cam_2", poses_of(8)[4:])
    shutil.rmtree(tmp_path / "sparse")
    write_transforms(tmp_path, [f"./images/{name}" for name in names])
    assert_all_placed(tmp_path / "images/cam_2", poses_of(8)[4:])


@forms
@pytest.mark.parametrize(
    "model, parameters, lens",
    [
        ((0, "SIMPLE_PINHOLE"), [60, 32, 24], [60, 60, 32, 24]),
        ((3, "RADIAL"), [60, 32, 24, 0.1, 0.2], [60, 60, 32, 24]),
        ((4, "OPENCV"), [60, 61, 32, 24, *[0.1] * 4], [60, 61, 32, 24]),
        ((11, "RAD_TAN_THIN_PRISM_FISHEYE"), [60, 61, 32, 24, *[0.1] * 12], [60, 61, 32, 24]),
        ((17, "EQUIRECTANGULAR"), [64, 48], [np.nan] * 4),
    ],
)
def test_camera_models(tmp_path, binary, model, parameters, lens):
    images = write_colmap(tmp_path / "sparse", ["a.png"], binary, model, parameters)
    np.testing.assert_array_equal(read_colmap(images).intrinsics, [lens])


def test_two_reconstructions_are_never_mixed(tmp_path):
    names = write_frames(tmp_path / "images", count=5)
    write_colmap(tmp_path / "sparse/0", names[:2])
    write_colmap(tmp_path / "sparse/1", names[2:])
    write_frames(tmp_path / "renders", count=5)
    assert cameras_of(tmp_path / "images").placed.tolist() == [2, 3, 4]
    other = cameras_of(tmp_path / "renders")
    assert not len(other.placed) and "names none of the photos" in other.faults[0][1]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n\r\n"),
        lambda text: re.sub("\n+", "\n", text),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", ",").replace("\n", ",,,\n"),
        lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(" ", ";")),
        lambda text: "My scan of 2024\n\n" + text.swapcase(),
    ],
)
def test_colmap_text_as_editors_save_it(tmp_path, change):
    write_colmap(tmp_path / "sparse", write_frames(tmp_path / "images"))
    for path in (tmp_path / "sparse").iterdir():
        path.write_bytes(change(path.read_text()).encode())
    assert_all_placed(tmp_path, poses_of(4))


@forms
@pytest.mark.parametrize("name", ["images", "cameras"])
def test_a_model_that_is_cut_short_is_named(tmp_path, binary, name):
    images = write_colmap(tmp_path / "sparse", ["a.png"], binary)
    path = images.with_stem(name)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(Unreadable, match=path.name):
        read_colmap(images)


@pytest.mark.parametrize("orientation, right", [(1, [1, 0]), (6, [0, -1]), (3, [-1, 0]), (8, [0, 1])])
def test_colmaps_cameras_are_rolled_with_their_photos(tmp_path, orientation, right):
    write_colmap(tmp_path / "sparse", write_frames(tmp_path / "images", "{}.jpg", orientation=orientation))
    found = cameras_of(tmp_path)
    assert found.faults == []
    np.testing.assert_allclose(found.poses[:, :3, 0], poses_of(4)[:, :3, :2] @ right, atol=1e-9)


def test_impossible_intrinsics_are_listed(tmp_path):
    faults = {
        "focal length is 0": {"fl_x": 0, "fl_y": 0},
        "focal length is nan": {"fl_y": np.nan},
        "outside the picture": {"cx": 960, "cy": 720},
        "quarter turn": {"w": 48, "h": 64, "cx": 24, "cy": 32},
        "radians": {"fl_x": None, "camera_angle_x": 40},
        "size is given as 0": {"w": 0},
    }
    sound = [{}, {"w": 1283, "h": 961, "fl_x": 1200, "cx": 640, "cy": 480}]
    for seed, lens in enumerate([*faults.values(), *sound]):
        write_transforms(tmp_path / str(seed), write_frames(tmp_path / str(seed), seed=seed), **lens)
    facts = inspected(tmp_path)
    reasons = {Path(entry["path"]).relative_to(tmp_path): entry["reason"] for entry in facts["skipped"]}
    assert (facts["samples"], facts["with_cameras"], len(facts["skipped"])) == (8, 2, 6)
    for seed, fault in enumerate(faults):
        assert fault in reasons[Path(str(seed), "transforms.json")]


def test_one_frames_lens_a_cropped_copy_and_an_upright_camera(tmp_path):
    write_transforms(tmp_path / "a", write_frames(tmp_path / "a"), {2: {"fl_x": -60}})
    found = cameras_of(tmp_path / "a")
    assert found.placed.tolist() == [0, 1, 3] and "02.png: the focal length is -60" in found.faults[0][1]
    write_transforms(tmp_path / "b", write_frames(tmp_path / "b", size=(48, 48)))
    found = cameras_of(tmp_path / "b")
    assert len(found.placed) == 4 and "another shape" in found.faults[0][1]
    write_transforms(tmp_path / "c", write_frames(tmp_path / "c", "{}.jpg", orientation=6), w=48, h=64)
    assert_all_placed(tmp_path / "c", poses_of(4))


def assert_exports_fit(model, photos, out):
    """Each named file, read without its tags, is the upright photo at its camera's size."""
    facts = cli("views", "predict", model, photos, "--steps", 1, "--out", out, "--json").json()
    frames = json.loads((out / "transforms.json").read_text())["frames"]
    lenses, images = (
        [line for line in (out / f"colmap/{name}.txt").read_text().splitlines() if line and line[0] != "#"]
        for name in ("cameras", "images")
    )
    for photo, frame, lens, image in zip(sorted(photos.iterdir()), frames, lenses, images, strict=True):
        path = Path(facts["images"], image.split()[9])
        assert path.resolve() == (out / frame["file_path"]).resolve()
        with Image.open(path, formats=["JPEG", "PNG"]) as stored:
            assert stored.size == (frame["w"], frame["h"]) == tuple(map(int, lens.split()[2:4]))
            assert np.abs(np.asarray(stored, float) - np.asarray(read_image(photo))).mean() < 4
            assert stored.getexif().get(0x0112, 1) == 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exported_cameras_fit_photos_of_every_orientation(model_folder, tmp_path, suffix):
    for orientation in range(2 if suffix == "tif" else 1, 9):
        write_frames(tmp_path / "photos", f"{orientation}.{suffix}", 1, orientation, orientation=orientation)
    assert_exports_fit(model_folder, tmp_path / "photos", tmp_path / "out")


@pytest.mark.parametrize("other", ["a.heic", "a.avif", "a b.jpg"])
def test_exports_name_files_that_colmap_can_open(model_folder, tmp_path, other):
    write_frames(photos := tmp_path / "photos", "a.jpg", 1)
    if other.endswith("heic"):  # no dependency writes HEIC
        shutil.copy(Path(__file__).parents[1] / "media/turned.heic", photos / other)
    else:
        write_frames(photos, other, 1, seed=1)
    assert_exports_fit(model_folder, photos, tmp_path / "out")


def test_upright_copies_are_not_written_among_the_photos(model_folder, tmp_path):
    write_frames(tmp_path / "images", "{}.webp")
    refused = cli("views", "predict", model_folder, tmp_path / "images", "--out", tmp_path)
    assert refused.status == 2 and "inside the data" in refused.err and len(list(tmp_path.rglob("*"))) == 5
