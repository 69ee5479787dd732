"""Real captures in, and our files out, checked with another library."""

import json

import numpy as np
import pybvh
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from researchkit.core.errors import Unreadable
from researchkit.motion.data.bvh import write_bvh
from researchkit.motion.data.readers import CaptureReader, read_rest, write_smpl
from researchkit.motion.data.writers import Motion
from researchkit.motion.gaits import GAITS, gait
from researchkit.motion.model.features import Decoder, canonical, decode, encode, layout_with, pooled_std
from researchkit.motion.model.skeleton import JOINTS, Poses, axis_named, shortest_arc, turned, yaw

NOT_HUMAN = "rotation_first_root"


@pytest.fixture(scope="module")
def real(shared):
    return shared / "data" / "motion"


def distance(a, b):
    return np.linalg.norm(a - b, axis=-1).mean()


def test_every_human_file_is_an_upright_body_of_plausible_height(real, unpacked):
    files = [
        path for path in [*real.rglob("*.bvh"), *unpacked("motion/cmu").glob("*.bvh")] if path.stem != NOT_HUMAN
    ]
    assert len(files) > 170
    for path in files:
        capture = CaptureReader().read(path)
        assert 1.4 < capture.height < 2.1, path
        joints = decode(CaptureReader().encode(capture))
        rise = joints[:, 15, 1] - joints[:, 7:9, 1].min(1)
        assert rise.max() > 1.1 and np.median(rise) > 0.8, path
        toes, across = joints[:, 10:12].mean(1) - joints[:, 7:9].mean(1), joints[:, 1] - joints[:, 2]
        assert np.median(np.cross(toes, across)[:, 1]) > 0, f"{path} is mirrored"


def test_a_rig_that_is_no_body_is_refused(real):
    with pytest.raises(Unreadable, match=f"{NOT_HUMAN}.*no human body"):
        CaptureReader().read(real / "other_bvh" / f"{NOT_HUMAN}.bvh")


def test_found_joints_lie_near_a_written_map(shared, unpacked):
    written = json.loads((shared / "golden" / "motion" / "skeleton.json").read_text())["cmu_joints"]
    written = written if isinstance(written, dict) else dict(zip(JOINTS, written, strict=True))
    path = unpacked("motion/cmu") / "dance_01.bvh"
    found, mapped = CaptureReader().read(path).joints, CaptureReader(joint_map=written).read(path).joints
    assert 0 < distance(found, mapped) < 0.04


def test_real_humanml3d_features_both_ways(real):
    folder = real / "restricted" / "humanml3d"
    features, joints = (np.load(next((folder / name).glob("*.npy"))) for name in ("new_joint_vecs", "new_joints"))
    np.testing.assert_allclose(decode(features), joints, atol=1e-4)
    assert distance(decode(encode(joints)), canonical(joints)[:-1]) < 0.002
    np.testing.assert_allclose(pooled_std(np.load(folder / "Std.npy")), np.load(folder / "Std.npy"), rtol=1e-5)


def by_pybvh(path):
    rig = pybvh.read_bvh_file(path)
    return rig.joint_positions()[:, [rig.joint_names.index(name) for name in JOINTS]], 1 / rig.frame_time


@pytest.mark.parametrize("clip", ["walk_00", "dance_01", "kick_00", "climb_03", "swordplay_02"])
def test_another_library_reads_our_bvh(unpacked, tmp_path, clip):
    reader = CaptureReader()
    motion = Motion(reader.encode(reader.read(unpacked("motion/cmu") / f"{clip}.bvh")), 20)
    motion.save(tmp_path / "a.bvh", plant_feet=False)
    joints, fps = by_pybvh(tmp_path / "a.bvh")
    assert fps == pytest.approx(20) and distance(joints, motion.joints) < 0.01


@pytest.mark.parametrize("suffix", [".bvh", ".npz", ".npy"])
@pytest.mark.parametrize("kind", GAITS)
def test_what_we_write_we_read(tmp_path, kind, suffix):
    motion = Motion(encode(gait(kind, 12).joints()), 20)
    motion.save(tmp_path / f"a{suffix}", plant_feet=False)
    assert distance(CaptureReader().read(tmp_path / f"a{suffix}").joints, motion.joints) < 0.005


@settings(max_examples=20)
@given(
    st.sampled_from([1, 100, 1000, 39.37]),
    st.sampled_from(["y", "z", "-y", "x"]),
    st.floats(-3, 3),
    st.sampled_from(list(GAITS)),
)
def test_units_axes_and_heading_do_not_matter(tmp_path_factory, scale, up, heading, kind):
    poses, path = gait(kind, 8), tmp_path_factory.mktemp("bvh") / "a.bvh"
    turn, rotations = shortest_arc(axis_named("y"), axis_named(up)) @ yaw(heading), poses.rotations.copy()
    rotations[:, 0] = turn @ rotations[:, 0]
    write_bvh(path, Poses(poses.rest * scale, turned(turn, poses.root) * scale, rotations), 20)
    reader = CaptureReader()
    np.testing.assert_allclose(decode(reader.encode(reader.read(path))), decode(encode(poses.joints())), atol=1e-3)


def test_an_amass_file_at_60_fps(real, tmp_path):
    rest, time = read_rest(real / "restricted" / "smpl22_rest_joints.json"), np.arange(121) / 60
    angles = np.zeros((121, 156))
    angles[:, :3] = Rotation.from_euler("x", 90, degrees=True).as_rotvec()  # y up to z up; it then faces -y
    trans = np.stack([0 * time, -1.5 * time, 0 * time + 1.1], axis=1)
    np.savez(tmp_path / "a.npz", poses=angles, trans=trans, mocap_framerate=60.0, gender="male", betas=np.zeros(16))
    reader = CaptureReader(rest=rest)
    features = reader.encode(capture := reader.read(tmp_path / "a.npz"))
    assert (capture.up, capture.unit, len(features)) == ("z", "m", 40)
    np.testing.assert_allclose(features[1:, 1:3] * 20, [[0, 1.5]] * 39, atol=0.15)


def test_a_pickle_in_an_npz_is_not_run(tmp_path):
    write_smpl(tmp_path / "a.npz", gait("walk", 5), 20)
    np.savez(tmp_path / "a.npz", **dict(np.load(tmp_path / "a.npz")) | {"trans": np.array([print], object)})
    with pytest.raises(Unreadable, match="a.npz.*plain numbers"):
        CaptureReader().read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "change, expected",
    [
        (lambda lines: lines[:20], "line 20: the file ends"),
        (lambda lines: lines[:-2], "announces 5 frames and has 3"),
        (lambda lines: [*lines[:-1], lines[-1] + " 1.0"], r"line \d+: a frame has 70 numbers"),
        (lambda lines: [*lines[:-1], "nan " * 69], r"line \d+: a frame has 'nan'"),
        (lambda lines: [line.replace("OFFSET", "OFSET") for line in lines], "line 4: expected OFFSET"),
        (lambda lines: [], "line 1"),
    ],
)
def test_a_broken_file_names_its_line(tmp_path, change, expected):
    write_bvh(path := tmp_path / "a.bvh", gait("walk", 5), 20)
    path.write_text("\n".join(change(path.read_text().splitlines())))
    with pytest.raises(Unreadable, match=f"a.bvh.*{expected}"):
        CaptureReader().read(path)


@settings(max_examples=20)
@given(st.sampled_from([263, 138, 271, 272]), st.lists(st.integers(0, 12), max_size=4), st.sampled_from([0, 0.5]))
def test_decoding_in_pieces_equals_decoding_at_once(channels, cuts, smoothing):
    features, decoder = (
        np.random.default_rng(0).normal(size=(12, channels)),
        Decoder(layout_with(channels), smoothing),
    )
    pieces = [decoder(piece) for piece in np.split(features, sorted(cuts))]
    np.testing.assert_allclose(np.concatenate(pieces), decode(features, smoothing), atol=1e-4)


def test_only_corrected_features_survive_a_full_turn():
    joints = gait("circle", 200).joints()
    errors = [distance(canonical(decode(encode(joints, fixed))), canonical(joints)[:-1]) for fixed in (False, True)]
    assert errors[1] < 1e-4 and errors[0] > 0.01
