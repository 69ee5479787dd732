"""Skeletons as other programs write them: other names, helper joints, origins, axes and hands."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support import cli, succeed

from researchkit.core.errors import Unreadable
from researchkit.motion.data.readers import CaptureReader

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")

# Offsets in centimetres, y up, facing +z, with the left side at +x.
PERSON = {
    "trunk": [(0, 98, 0), (0, 13, 0), (0, 21, 1), (0, 19, 0), (0, 12, 1)],
    "leg": [(10, -7, 0), (0, -43, 0), (0, -41, 0), (0, -6, 15)],
    "arm": [(3, 14, 0), (15, 0, 0), (29, 0, 0), (26, 0, 0)],
}
DOG = {
    "trunk": [(0, 55, 0), (0, 1, 18), (0, 0, 24), (0, 8, 14), (0, 9, 12)],
    "leg": [(7, -3, 0), (0, -24, 7), (0, -23, -11), (0, -9, 4)],
    "arm": [(3, -2, 3), (5, -7, 2), (0, -21, -4), (0, -22, 2)],
}
MIXAMO = (
    "Hips Spine Spine2 Neck Head",
    "{S}UpLeg {S}Leg {S}Foot {S}ToeBase",
    "{S}Shoulder {S}Arm {S}ForeArm {S}Hand",
)
BIPED = (
    "Pelvis Spine Spine1 Neck Head",
    "{L}_Thigh {L}_Calf {L}_Foot {L}_Toe0",
    "{L}_Clavicle {L}_UpperArm {L}_Forearm {L}_Hand",
)
NAMES = [
    MIXAMO,
    BIPED,
    (
        "spine spine.001 spine.003 spine.004 spine.006",
        "thigh.{L} shin.{L} foot.{L} toe.{L}",
        "shoulder.{L} upper_arm.{L} forearm.{L} hand.{L}",
    ),
    (
        "pelvis spine_01 spine_03 neck_01 head",
        "thigh_{l} calf_{l} foot_{l} ball_{l}",
        "clavicle_{l} upperarm_{l} lowerarm_{l} hand_{l}",
    ),
    (
        "C_Hips C_Spine C_Chest C_Neck C_Head",
        "{L}_UpperLeg {L}_LowerLeg {L}_Foot {L}_ToeBase",
        "{L}_Shoulder {L}_UpperArm {L}_LowerArm {L}_Hand",
    ),
    (
        "hip abdomenLower chestUpper neckLower head",
        "{l}ThighBend {l}Shin {l}Foot {l}Toe",
        "{l}Collar {l}ShldrBend {l}ForearmBend {l}Hand",
    ),
    (
        "root spine03 spine01 neck01 head",
        "upperleg01.{L} lowerleg01.{L} foot.{L} toe1-1.{L}",
        "clavicle.{L} upperarm01.{L} lowerarm01.{L} wrist.{L}",
    ),
    ("Hip Ab Chest Neck Head", "{L}Thigh {L}Shin {L}Foot {L}Toe", "{L}Shoulder {L}UArm {L}FArm {L}Hand"),
    (
        "root.x spine_01.x spine_02.x neck.x head.x",
        "thigh_stretch.{l} leg_stretch.{l} foot.{l} toes_01.{l}",
        "shoulder.{l} arm_stretch.{l} forearm_stretch.{l} hand.{l}",
    ),
    (
        "Becken Bauch Brust Hals Kopf",
        "Schenkel_{L} Knie_{L} Fuss_{L} Zeh_{L}",
        "Kragen_{L} Oberarm_{L} Elle_{L} Faust_{L}",
    ),
]
NAMELESS = "b0 b1 b2 b3 b4", "b5{n} b6{n} b7{n} b8{n}", "b9{n} b10{n} b11{n} b12{n}"
PREFIXES = [
    "",
    "mixamorig:",
    "mixamorig1_",
    "mixamorig",
    "Lars_",
    "Armature_",
    "ValveBiped.Bip01_",
    "DEF-",
    "J_Bip_",
]
TIME = np.arange(60) / 30
SWING = 25 * np.sin(2 * np.pi * TIME)


def write_rig(path, names=MIXAMO, prefix="", body=PERSON, world=None, shift=(0, 0, 0), helpers=(), pose=None):
    """A walk at 1 m/s. `world` is applied to all of it; `pose` has angles about x by limb and place."""
    world = np.eye(3) if world is None else world
    pose = pose or {}
    trunk = names[0].split()
    joints = [
        (name, parent, offset, pose.get(("trunk", place), 0))
        for place, (name, parent, offset) in enumerate(zip(trunk, [None, *trunk], body["trunk"], strict=False))
    ]
    for side, sign in (("Left", 1), ("Right", -1)):
        words = {"S": side, "L": side[0], "l": side[0].lower(), "n": 1 - sign}
        angles = {("leg", 0): sign * SWING, ("leg", 1): 20 + sign * np.roll(SWING, 6) / 2} | pose
        for limb, chain, parent in (("leg", names[1], trunk[0]), ("arm", names[2], trunk[2])):
            for place, name in enumerate(chain.format(**words).split()):
                offset = np.multiply(body[limb][place], (sign, 1, 1))
                if "connector" in helpers and (limb, place) == ("leg", 0):
                    joints.append((f"{side[0]}HipJoint", parent, 0 * offset, 0))
                    parent = joints[-1][0]
                if "twist" in helpers and place - (limb == "arm") in (1, 2):
                    offset = offset / 2
                    joints.append((f"{parent}.001", parent, offset, 0))
                    parent = joints[-1][0]
                if "heel" in helpers and (limb, place) == ("leg", 3):
                    joints.append((f"{parent}.heel", parent, (0, -7, -5), 0))
                joints.append((name, parent, offset, angles.get((limb, place), 0)))
                parent = name
            for finger in range(3 * ("fingers" in helpers and limb == "arm")):
                joints.append((f"{name}{finger}a", name, (9 * sign, 0, 2 * finger - 2), 0))
                joints.append((f"{name}{finger}b", f"{name}{finger}a", (4 * sign, 0, 0), 0))
    root = np.stack([0 * TIME, 0 * TIME + pose.get("height", body["trunk"][0][1]), 100 * TIME], axis=1)
    lines, columns = ["HIERARCHY"], [root @ world.T + shift]

    def describe(name, parent, offset, angle):
        lines.extend([f"{'JOINT' if parent else 'ROOT'} {prefix}{name}", "{"])
        lines.append("OFFSET {} {} {}".format(*(world @ offset if parent else (0, 0, 0))))
        lines.append(
            f"CHANNELS {'3' if parent else '6 Xposition Yposition Zposition'} Zrotation Xrotation Yrotation"
        )
        turn = Rotation.from_euler("x", (angle + 0 * TIME)[:, None], degrees=True).as_matrix()
        columns.append(Rotation.from_matrix(world @ turn @ np.linalg.inv(world)).as_euler("ZXY", degrees=True))
        children = [joint for joint in joints if joint[1] == name]
        for child in children:
            describe(*child)
        if not children:
            lines.extend(["End Site", "{", "OFFSET {} {} {}".format(*(world @ offset / 4)), "}"])
        lines.append("}")

    describe(*joints[0])
    lines += ["MOTION", f"Frames: {len(TIME)}", "Frame Time: 0.033333"]
    np.savetxt(path, np.hstack(columns), "%.7f", header="\n".join(lines), comments="")
    return path


def features(path):
    reader = CaptureReader()
    return reader.encode(reader.read(path))


def with_captions(folder):
    takes = sorted(path.name for path in folder.iterdir())
    (folder / "captions.csv").write_text(
        "file,caption,split\n" + "".join(f"{n},a person moves,train\n" for n in takes)
    )
    return folder


def inspect(folder):
    return cli("motion", "inspect", "--data", with_captions(folder), "--json").json()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    found = features(write_rig(tmp_path_factory.mktemp("plain") / "a.bvh"))
    joints = found[:, 4:67].reshape(-1, 21, 3).mean(0)
    assert 20 * found[:, 2].mean() == pytest.approx(0.816 / 0.84, abs=0.01)  # scaled to the standard leg
    assert joints[9, 2] > joints[6, 2] and joints[0, 0] > 0.05 and joints[14, 1] > 1.4  # toes, left hip, head
    return found


@settings(max_examples=80)
@given(
    names=st.sampled_from([*NAMES, NAMELESS]),
    prefix=st.sampled_from(PREFIXES),
    helpers=st.sets(st.sampled_from(["connector", "twist", "heel", "fingers"])),
    axes=st.integers(0, 23),
    heading=st.floats(-3, 3),
    scale=st.floats(0.005, 20),
    mirrored=st.booleans(),
    shift=st.tuples(*[st.floats(-300, 300)] * 3),
)
def test_a_moved_turned_scaled_mirrored_and_renamed_skeleton_has_the_same_features(
    tmp_path_factory, plain, names, prefix, helpers, axes, heading, scale, mirrored, shift
):
    if names is NAMELESS:  # nothing then tells a mirror image from a walk that starts on the other foot
        mirrored = False
    world = Rotation.create_group("O")[axes].as_matrix() @ Rotation.from_euler("y", heading).as_matrix()
    world = scale * world @ np.diag([-1 if mirrored else 1, 1, 1])
    path = tmp_path_factory.mktemp("rig") / "a.bvh"
    write_rig(path, names, prefix, world=world, shift=scale * np.array(shift), helpers=helpers)
    np.testing.assert_allclose(features(path), plain, atol=2e-3)


def test_every_naming_is_a_sample(tmp_path, plain):
    for number, names in enumerate([*NAMES, NAMELESS]):
        path = write_rig(tmp_path / f"{number}.bvh", names, PREFIXES[-number % len(PREFIXES)])
        np.testing.assert_allclose(features(path), plain, atol=1e-4)
    report = inspect(tmp_path)
    assert (report["samples"], report["skipped"]) == (len(NAMES) + 1, [])


def test_a_connector_named_like_a_hip_is_not_the_hip(tmp_path, plain):
    names = MIXAMO[0], "{S}Hip {S}Knee {S}Ankle {S}Toe", "{S}Collar {S}Shoulder {S}Elbow {S}Wrist"
    path = write_rig(tmp_path / "a.bvh", names, helpers=["connector"])
    joints = CaptureReader().read(path).joints
    assert np.linalg.norm(joints[0, 1] - joints[0, 2]) == pytest.approx(0.2)
    np.testing.assert_allclose(features(path), plain, atol=1e-4)


def test_a_mirror_image_is_counted(tmp_path):
    write_rig(tmp_path / "a.bvh")
    write_rig(tmp_path / "b.bvh", world=np.diag([1.0, 1, -1]))
    assert inspect(tmp_path)["mirrored"] == 1


CRAWL = {
    "height": 50,
    ("trunk", 0): 85,
    ("leg", 0): SWING / 2 - 85,
    ("leg", 1): 90,
    ("leg", 2): 60,
    ("arm", 1): -85,
}
ARMS_DOWN = PERSON | {"arm": [*PERSON["arm"][:2], (0, -29, 0), (0, -26, 0)]}


@pytest.mark.parametrize("names", [BIPED, NAMELESS])
def test_a_dog_is_skipped_and_a_person_who_crawls_is_not(tmp_path, names):
    write_rig(tmp_path / "dog.bvh", names, body=DOG)
    write_rig(tmp_path / "crawl.bvh", names, body=ARMS_DOWN, pose=CRAWL, shift=(0, 240, -30))
    report = inspect(tmp_path)
    assert report["samples"] == 1 and report["up_axes"] == {"y": 1}
    assert [(one["path"][-7:], one["reason"][:13]) for one in report["skipped"]] == [("dog.bvh", "no human body")]


def test_a_joint_map_lets_any_creature_in(tmp_path):
    path = write_rig(tmp_path / "dog.bvh", BIPED, body=DOG)
    with pytest.raises(Unreadable, match="--joint-map"):
        CaptureReader().read(path)
    assert CaptureReader(joint_map={"left_hip": ["L_Thigh"]}, up="y").read(path).joints.shape == (60, 22, 3)


def test_a_child_is_human(tmp_path):
    child = {
        part: np.multiply(PERSON[part], scale) for part, scale in {"trunk": 0.65, "leg": 0.45, "arm": 0.5}.items()
    }
    assert CaptureReader().read(write_rig(tmp_path / "a.bvh", NAMELESS, body=child)).up == "y"


def write_wave(path, pelvis):
    """An AMASS take of a straight body along y that faces +z."""
    poses = np.zeros((60, 52, 3))
    poses[:, 17, 2] = np.radians(SWING)
    np.savez(path, poses=poses.reshape(60, -1), trans=np.tile(pelvis, (60, 1)), mocap_framerate=30.0)
    return path


@pytest.mark.parametrize(
    "pelvis, up",
    [((0, 0, 0), "y"), ((0, 0.96, 0), "y"), ((2, -3, 1), "y"), ((0.4, 0, -0.2), "y"), ((-1, 2.2, 0.12), "z")],
)
def test_a_still_body_stands_unless_it_lies_on_the_floor(tmp_path, pelvis, up):
    head = features(write_wave(tmp_path / "a.npz", pelvis))[:, 47].mean()
    assert inspect(tmp_path)["up_axes"] == {up: 1}
    assert head == pytest.approx(1.61 if up == "y" else 0.05, abs=0.02)


@pytest.mark.parametrize("fault", ["upright", "mirror image"])
def test_a_run_that_misread_a_take_can_only_be_forked(tmp_path, fault):
    (data := tmp_path / "data").mkdir()
    write_rig(data / "sound.bvh")
    if fault == "upright":
        write_wave(data / "odd.npz", (0, 0, 0))
    else:
        write_rig(data / "odd.bvh", world=np.diag([-1.0, 1, 1]))
    train = "motion", "train", "--data", with_captions(data), "--batch-size", 2, "--eval-every", 0
    succeed(cli(*train, "--out", tmp_path / "run", "--steps", 1, "--reader-version", 1))
    refused = cli(*train, "--out", tmp_path / "run", "--steps", 2)
    assert refused.status == 2 and all(words in refused.err for words in ("odd.", fault, "--fork-from"))
    succeed(cli(*train, "--out", tmp_path / "fork", "--steps", 2, "--fork-from", tmp_path / "run"))
