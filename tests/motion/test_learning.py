"""Real sizes and real learning."""

from itertools import groupby

import numpy as np
import pybvh
import pytest
import transformers
from support import cli, losses, succeed

import researchkit as rk
from researchkit.core.errors import UserError
from researchkit.motion.gaits import write_gaits
from researchkit.motion.metrics import ground_speed
from researchkit.motion.model.network import open_encoder
from researchkit.motion.model.skeleton import JOINTS, bones_of

pytestmark = pytest.mark.slow

WALK, RUN, WASH = "a person walks forward", "a person runs forward", "a person washes a window"
SPEEDS = {WALK: (0.9, 1.5), RUN: (2.4, 3.5), WASH: (0, 0.2)}


@pytest.fixture(scope="module")
def t5(unavailable):
    try:
        return open_encoder("google-t5/t5-small")
    except UserError as error:
        unavailable(str(error))


def test_the_published_preset_takes_a_step(t5, tmp_path):
    sizes = {
        "d_model": 4096,
        "d_kv": 8,
        "d_ff": 8,
        "num_layers": 1,
        "num_heads": 1,
        "vocab_size": len(t5.tokenizer),
    }
    transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).save_pretrained(tmp_path / "umt5")
    t5.tokenizer.save_pretrained(tmp_path / "umt5")
    settings = {
        "preset": "humanml3d",
        "text_encoder": tmp_path / "umt5",
        "batch_size": 1,
        "steps": 2,
        "log_every": 1,
    }
    data = write_gaits(tmp_path / "data", 1, frames=220)
    learn = rk.learner("motion", data=data, out=tmp_path / "run", eval_every=0, device="cpu", **settings).run()
    assert sum(value.numel() for value in learn.model.parameters()) == 114_248_967
    assert np.isfinite(list(losses(tmp_path / "run").values())).all() and learn.model.network.head.head.weight.any()


def test_the_demo_writes_its_report(tmp_path):
    succeed(cli("demo", "motion", "--out", tmp_path, "--steps", 2))
    assert (
        "Streaming motion" in (tmp_path / "report.html").read_text()
        and (tmp_path / "motion" / "motion.bvh").exists()
    )


@pytest.fixture(scope="module")
def tiny(t5, unpacked, tmp_path_factory):
    out = tmp_path_factory.mktemp("tiny")
    succeed(cli("motion", "train", "--preset", "tiny", "--data", unpacked("motion/cmu"), "--out", out))
    return rk.load(out, device="cpu")


def stride(joints):
    """The deviation of the ankles' separation along the way; about 0.4 m in a real walk, and near 0 in a glide."""
    way = joints[-1, 0] - joints[0, 0]
    return ((joints[:, 7] - joints[:, 8]) @ (way / np.linalg.norm(way))).std()


@pytest.mark.parametrize("text", SPEEDS)
def test_tiny_moves_as_it_is_told(tiny, text, tmp_path):
    motions = [tiny.predict(text, 3, seed=seed) for seed in range(8)]
    speed = np.mean([ground_speed(motion.joints, 20) for motion in motions])
    lengths = np.linalg.norm(bones_of(np.stack([motion.joints for motion in motions]))[:, :, 1:], axis=-1)
    bones, steps = (lengths.std(1) / lengths.mean(1)).mean(0), np.mean([stride(one.joints) for one in motions])
    motions[0].save(tmp_path / "a.bvh", plant_feet=False)
    rig = pybvh.read_bvh_file(tmp_path / "a.bvh")
    exported = rig.joint_positions()[:, [rig.joint_names.index(name) for name in JOINTS]]
    error = np.linalg.norm(exported - motions[0].joints, axis=-1).mean()
    print(f"{speed:.2f} m/s; stride {steps:.2f} m; BVH off by {error:.4f} m")
    print(f"bones vary by {bones.mean():.1%} on average, and the worst by {bones.max():.1%}")
    assert SPEEDS[text][0] <= speed <= SPEEDS[text][1] and bones.mean() <= 0.05 and error <= 0.02
    assert text == WASH or steps > 0.25


@pytest.mark.parametrize("text", [RUN, WASH])
def test_tiny_obeys_a_switch(tiny, text):
    motions = [tiny.predict([WALK, text], [2, 3], seed=seed).joints for seed in range(8)]
    before, after = (np.mean([ground_speed(one[part], 20) for one in motions]) for part in (np.s_[:40], np.s_[60:]))
    print(f"{before:.2f} m/s, then {after:.2f}")
    assert SPEEDS[WALK][0] <= before <= SPEEDS[WALK][1] and SPEEDS[text][0] <= after <= SPEEDS[text][1]


@pytest.fixture(scope="module")
def long_stream(tiny):
    stream, texts = tiny.stream(), [WALK, WASH, RUN, WALK, "a person dances"]
    return np.concatenate([*(stream.push(texts[n % 5], 200) for n in range(50)), stream.flush()])


def test_ten_thousand_frames_stay_finite_and_do_not_drift(long_stream):
    rise, lowest = long_stream[:, 15, 1] - long_stream[:, 0, 1], long_stream[..., 1].min(1)
    assert len(long_stream) == 10_000 and np.isfinite(long_stream).all()
    # The captured washers bend low, and a dancer turns head down for 16 frames.
    travelling = np.arange(10_000).reshape(10, 5, 200)[:, [0, 2, 3], 20:]
    longest = max((len(list(frames)) for down, frames in groupby(rise < 0) if down), default=0)
    print(f"head {rise[travelling].min():.2f} m above the pelvis when travelling; below it for {longest} frames")
    assert rise[travelling].min() > 0.5 and lowest[travelling].min() > -0.15
    assert longest <= 30 and long_stream[:, 0, 1].min() > 0.5 and lowest.reshape(50, 200).mean(1).min() > -0.05


NEW_WORDINGS = {
    (0.5, 2.0): [  # m/s; people break into a run at about 2
        "she wanders down the corridor",
        "a pedestrian makes his way along the pavement",
        "he saunters",
        "the man goes on foot at an ordinary pace",
        "an old lady plods onward",
    ],
    (2.0, 5.0): [
        "she is sprinting to catch the bus",
        "an athlete dashes ahead",
        "he bolts away at full speed",
        "a boy races across the field",
        "the woman goes for a morning run",
    ],
}


def test_small_keeps_its_feet_and_takes_new_wordings(unpacked, tmp_path):
    data = unpacked("motion/cmu")
    succeed(cli("motion", "train", "--preset", "small", "--data", data, "--out", tmp_path, "--seed", 3))
    scores = cli("motion", "eval", tmp_path, "--data", data, "--split", "test", "--repeats", 5, "--json").json()
    model, fitting = rk.load(tmp_path, device="cpu"), 0
    for (slowest, fastest), texts in NEW_WORDINGS.items():
        for text in texts:
            motions = [model.predict(text, 3, seed=seed).joints for seed in range(8)]
            speed, steps = np.mean([(ground_speed(joints, 20), stride(joints)) for joints in motions], axis=0)
            print(f"{text}: {speed:.2f} m/s, stride {steps:.2f} m")
            fitting += slowest <= speed <= fastest and steps > 0.25
    print(scores)
    assert scores["foot_skate"] <= 0.15 and scores["jitter"] <= 2 * scores["gt_jitter"] and fitting >= 8
