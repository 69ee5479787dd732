"""Motions on other people's rigs, with planted feet, along waypoints, and in Blender."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pybvh
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, succeed

import researchkit as rk
from researchkit.motion.data.bvh import as_bvh, read_bvh, write_rig
from researchkit.motion.data.readers import UNITS, CaptureReader
from researchkit.motion.data.retarget import read_rig
from researchkit.motion.data.writers import Motion
from researchkit.motion.gaits import gait
from researchkit.motion.metrics import foot_skate
from researchkit.motion.model.features import Decoder, Place, encode
from researchkit.motion.model.skeleton import JOINTS, bones_of, from_rotvec, to_6d, unit
from researchkit.motion.model.waypoints import Route

RIGS = ["cmu_salsa_daz", "fingers_rest_yup_motion_zup", "xyz_walk", "yxz_centimetres", "zup_mixed_orders"]
LIMBS = [4, 5, 7, 8, 18, 19, 20, 21]


@pytest.fixture(scope="module")
def rigs(shared):
    return shared / "data/motion/other_bvh"


@pytest.fixture(scope="module")
def walk(rigs):
    """A real walk that glides by 0.4 m/s and sinks by 3 cm, as a poor model's might."""
    reader = CaptureReader()
    features = reader.encode(reader.read(rigs / "cmu_12_01_120fps.bvh"))
    features[:, 2] += 0.02
    features[:, [3, *range(5, 67, 3)]] -= 0.03
    return Motion(features, 20)


def hierarchy(path):
    words = path.read_text().partition("MOTION")[0].split()
    return [float(word) if re.fullmatch(r"[-+.\d][-+.\de]*", word) else word.lower() for word in words]


@pytest.mark.parametrize("name", RIGS)
def test_a_rig_comes_back_unchanged_and_walks(rigs, walk, tmp_path, name):
    source, out = rigs / f"{name}.bvh", tmp_path / "walk.bvh"
    walk.save(out, rig=source, plant_feet=False)
    raw, before = CaptureReader().read(out), CaptureReader().read(source)
    assert hierarchy(out) == hierarchy(source) and (raw.unit, raw.up) == (before.unit, before.up)
    assert (unit(bones_of(raw.joints)) * unit(bones_of(walk.joints))).sum(-1)[:, LIMBS].min() > 0.99
    walk.save(out, rig=source)
    joints, rig = CaptureReader().read(out).joints, read_rig(source)
    assert foot_skate(joints, 20) <= 0.11 < foot_skate(raw.joints, 20)
    toe_steps = np.linalg.norm(np.diff(joints[:, 10:12, ::2], axis=0), axis=-1)
    assert np.quantile(toe_steps[walk.contacts[:, 1::2]], 0.9) < 1e-3  # planted, and not merely lifted
    assert unit(joints[:, 12] - joints[:, 0])[:, 1].min() > 0.95
    heights = UNITS[rig.unit] * pybvh.read_bvh_file(out).node_positions() @ rig.axes[1]
    assert heights.min() > -1e-4 and np.median(heights.min(1)) < 0.01


@pytest.mark.parametrize("kind", ["no frames", "left-handed", "bones along x"])
def test_unusual_rigs(walk, tmp_path, kind):
    file = as_bvh(gait("wave", 5), 30)
    offsets, rotations = file.local()
    if kind == "left-handed":
        mirror = np.diag([1, 1, -1])
        file = replace(file, offsets=file.offsets @ mirror).with_motion(
            offsets @ mirror, mirror @ rotations @ mirror, 30
        )
    if kind == "bones along x":
        turn = from_rotvec(np.array([0, 0, np.pi / 2]))
        for side in ("left", "right"):
            hip = file.names.index(f"{side}_hip")
            file.offsets[hip + 1 : hip + 5] = file.offsets[hip + 1 : hip + 5] @ turn.T
            rotations[:, hip + 1 : hip + 4] = turn @ rotations[:, hip + 1 : hip + 4] @ turn.T
            rotations[:, hip] = rotations[:, hip] @ turn.T
        file = file.with_motion(offsets, rotations, 30)
    write_rig(tmp_path / "rig.bvh", replace(file, values=file.values[:0]) if kind == "no frames" else file)
    walk.save(tmp_path / "out.bvh", tmp_path / "rig.bvh", plant_feet=False)
    found = CaptureReader().read(tmp_path / "out.bvh").joints
    assert (unit(bones_of(found)) * unit(bones_of(walk.joints))).sum(-1)[:, [*LIMBS, 10, 11]].min() > 0.98


@pytest.mark.parametrize("kind", ["walk", "run", "squat"])
def test_planting_keeps_a_clean_motion_close(kind):
    motion = Motion(encode(gait(kind, 50).joints()), 20)
    raw, planted = (motion.animation(plant_feet=plant).points() for plant in (False, True))
    assert np.linalg.norm(planted - raw, axis=-1).mean() < 0.05 and planted[..., 1].min() > -1e-6


def test_predict_says_which_feet_it_wrote(run, rigs, tmp_path):
    def predict(name, *flags):
        return cli(
            "motion",
            "predict",
            run,
            "--text",
            "walks",
            "--seconds",
            0.5,
            "--out",
            tmp_path / name,
            "--json",
            *flags,
        )

    assert [predict(name).json()["feet"] for name in ("a.npy", "a.bvh", "a.glb")] == ["raw", "planted", "planted"]
    assert predict("b.bvh", "--no-plant-feet").json()["feet"] == "raw"
    motion, written = rk.load(run).predict("walks", 0.5), read_bvh(tmp_path / "b.bvh")
    np.testing.assert_allclose(
        written.local()[1][:, [*map(written.names.index, JOINTS)]], motion.rotations, atol=1e-5
    )
    shutil.copy(rigs / "zup_mixed_orders.bvh", rig := tmp_path / "rig.bvh")
    assert predict("c.glb", "--rig", rig).json()["rig_up"] == "z"
    (tmp_path / "ansi.bvh").write_text(rig.read_text().replace("JOINT ", "JOINT ü", 1), "cp1252")
    for done, message in [
        (predict("d.bvh", "--rig", tmp_path / "ansi.bvh"), "save the file as UTF-8"),
        (predict("rig.bvh", "--rig", rig), "also an input"),
        (predict("a.mp4", "--rig", rig), "cannot hold a rig"),
        (predict("d.bvh", "--rig", rigs / "rotation_first_root.bvh"), "rotation_first_root.bvh: no human body"),
        (predict("d.bvh", "--waypoints", "1,1"), "--follow-path"),
    ]:
        assert done.status == 2 and message in done.err


def misses(root, points):
    return np.linalg.norm(root[:, None, ::2] - points, axis=-1).min(0).max()


@given(
    st.lists(st.tuples(st.integers(-4, 4), st.integers(1, 4)), min_size=1, max_size=4),
    st.sampled_from(["humanml3d263", "mei138"]),
    st.floats(0.3, 3),
)
def test_a_route_passes_its_points(points, layout, speed):
    decoder, route = Decoder(layout), Route(points, Place())
    features = np.zeros((frames := int(route.length / speed * decoder.layout.fps), decoder.layout.channels))
    features[:, :3] = route.steps(frames, decoder.layout.fps, layout)
    if layout == "mei138":
        features[:, 3:9], features[:, 12:] = to_6d(np.eye(3)), np.tile(to_6d(np.eye(3)), 21)
    assert misses(decoder(features)[:, 0], np.array(points)) < 0.25


def test_a_path_model_passes_its_waypoints_on_any_rig(train, gaits, rigs, tmp_path):
    succeed(train(gaits, run := tmp_path / "run", "--follow-path", "--kinematic-loss", "none"))
    flags, points = (
        ["motion", "predict", run, "--text", "walks", "--waypoints", "-1,0 2,0 2,3"],
        [[-1, 0], [2, 0], [2, 3]],
    )
    succeed(cli(*flags, "--out", tmp_path / "a.npy"))
    assert misses(np.load(tmp_path / "a.npy")[:, 0], points) < 0.25
    succeed(cli(*flags, "--seconds", 3, "--rig", rigs / "cmu_salsa_daz.bvh", "--out", tmp_path / "a.bvh"))
    assert misses(CaptureReader(up="y").read(tmp_path / "a.bvh").joints[:, 1:3].mean(1), points) < 0.25
    continued = rk.load(run).predict("walks", history=encode(gait("circle", 30).joints()), waypoints=points[:1])
    assert misses(continued.joints[:, 0], points[:1]) < 0.25
    done = cli(*flags, "--seconds", 0.5, "--out", tmp_path / "a.npy")
    assert done.status == 2 and "give more --seconds" in done.err


@pytest.mark.slow
def test_blender_finds_the_joints_where_we_put_them(rigs, walk, tmp_path, elsewhere):
    expected = {}
    for name in ["ours", *RIGS]:
        rig = None if name == "ours" else read_rig(rigs / f"{name}.bvh")
        for suffix in ("bvh", "glb"):
            walk.save(path := tmp_path / f"{name}.{suffix}", rig)
            expected[path] = walk.animation(rig)
    elsewhere("bpy")(Path(__file__).with_name("in_blender.py"), *expected)
    for path, moving in expected.items():
        found, rig = np.load(f"{path}.npz"), moving.rig
        joints = found["joints"] if path.suffix == ".glb" else found["joints"] @ rig.axes.T * UNITS[rig.unit]
        ours = moving.points()[:, [rig.file.names.index(name) for name in found["names"]]]
        print(path.name, error := np.linalg.norm(joints - ours, axis=-1).max())
        assert error < 0.01 and len(found["names"]) >= 22
        if path.suffix == ".glb":
            assert np.linalg.norm(found["skin"] - ours.mean(1), axis=-1).max() < 0.3
