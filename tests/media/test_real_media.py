"""Real files of every kind, through the commands of each recipe that takes them."""

import re
import shutil

import numpy as np
import pybvh
import pytest
from messy import Style
from support import cli, losses, succeed

from researchkit.core.errors import Unreadable
from researchkit.media.video import VIDEO_SUFFIXES
from researchkit.motion.data.bvh import read_bvh, write_bvh
from researchkit.motion.gaits import gait

BROKEN_VIDEOS = {"audio_only.mp4", "h264_corrupted.mp4", "vp9_invalid.webm"}


def inspected(recipe, data):
    facts = cli(recipe, "inspect", "--data", data, "--json").json()
    return facts["samples"], {entry["path"].rpartition("/")[2] for entry in facts["skipped"]}


def assert_trains(recipe, data, out):
    flags = ("--preset", "tiny", "--steps", 2, "--log-every", 1, "--device", "cpu")
    succeed(cli(recipe, "train", "--data", data, "--out", out, *flags))
    assert len(losses(out)) == 2 and np.isfinite(list(losses(out).values())).all()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["encoder", "groupdiff", "grasp", "views"])
def test_images_of_every_kind(shared, tmp_path, recipe):
    images, root = sorted((shared / "data/groupdiff/awkward").iterdir()), tmp_path / "data"
    for home in "ab":
        shutil.copytree(images[0].parent, root / home)
    if recipe == "grasp":
        rows = [(f"{home}/{image.name}", "it", 9, 9, 8, 4, 0) for home in "ab" for image in images]
        Style().save(root / "grasps.csv", rows, ["image", "text", "x", "y", "width", "height", "angle"])
    assert inspected(recipe, root) == (2 if recipe == "views" else 2 * len(images), set())
    assert_trains(recipe, root, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["encoder", "views"])
def test_videos_of_every_kind(shared, tmp_path, recipe):
    videos = sorted(path for path in shared.glob("data/**/videos/*") if path.suffix.lower() in VIDEO_SUFFIXES)
    for number, video in enumerate(videos):
        (home := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (home / video.name).symlink_to(video)
    assert inspected(recipe, tmp_path / "data") == (len(videos) - len(BROKEN_VIDEOS), BROKEN_VIDEOS)
    assert_trains(recipe, tmp_path / "data", tmp_path / "run")


@pytest.mark.parametrize("name", ["zup_mixed_orders", "yxz_centimetres", "fingers_rest_yup_motion_zup"])
def test_other_exporters_files_agree_with_another_library(shared, name):
    path = shared / "data/motion/other_bvh" / f"{name}.bvh"
    ours, theirs = read_bvh(path), pybvh.read_bvh_file(path)
    found = ours.positions()[:, [ours.names.index(joint) for joint in theirs.joint_names]]
    np.testing.assert_allclose(found, theirs.joint_positions(), atol=1e-6)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda text: text.replace("MOTION", "ROOT other\n{\nOFFSET 0 0 0\n}\nMOTION"), "a second skeleton"),
        (lambda text: text.replace("CHANNELS 3", "CHANNELS 1e9", 1), "line 9: a joint has from 0 to 9 channels"),
        (lambda text: text.replace("{", "", 1), "line 2: the joint has no opening brace"),
        (lambda text: re.sub(r"\S+\n$", "1e308", text), "'1e308' in place of a number"),
        (lambda text: "HIERARCHY " + ": " * 400_000, "the file ends before its frames begin"),
    ],
)
def test_a_bvh_file_that_cannot_be_meant(tmp_path, change, cause):
    write_bvh(path := tmp_path / "a.bvh", gait("walk", 2), 20)
    path.write_text(change(path.read_text()))
    with pytest.raises(Unreadable, match=f"a.bvh.*{cause}"):
        read_bvh(path)
