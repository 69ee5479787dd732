"""Every array of the reference, against ours."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import cli

import researchkit as rk
from researchkit.motion.config import PRESETS, MotionConfig
from researchkit.motion.data.bvh import read_bvh
from researchkit.motion.inference import MotionModel, describe
from researchkit.motion.losses import gram_sum, kinematic_matrix
from researchkit.motion.metrics import OWN_TAGS, TAGS, Evaluator, diversity, fid, retrieval
from researchkit.motion.model import skeleton
from researchkit.motion.model.features import Decoder, canonical, decode, encode
from researchkit.motion.model.network import frame_mask, lay_out
from researchkit.motion.model.sampling import FeatureStream, GuidedDenoiser, Sampler, sample
from researchkit.motion.model.schedule import Flow, TimestepSchedule, band_at, coefficients, pack, packed_mask
from researchkit.motion.model.skeleton import from_6d
from researchkit.motion.objective import MotionObjective

pytestmark = pytest.mark.golden


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "golden" / "motion"


@pytest.fixture(scope="module")
def golden(folder):
    return lambda name: dict(np.load(folder / f"{name}.npz"))


def close(ours, theirs, tolerance=1e-4, relative=0):
    ours = ours.detach().numpy() if isinstance(ours, torch.Tensor) else np.asarray(ours)
    assert ours.shape == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=relative)


def test_the_skeleton(folder):
    known = json.loads((folder / "skeleton.json").read_text())
    assert list(skeleton.JOINTS) == known["names"] and list(skeleton.PARENTS) == known["parents"]
    assert [list(chain) for chain in skeleton.CHAINS] == known["chains"]
    close(skeleton.BONE_AXES, known["rest_directions"], 0)
    close(skeleton.BONE_LENGTHS, known["template_bone_lengths"], 1e-6)


@pytest.mark.parametrize("case", ["a", "b", "c", "spin"])
def test_joints_to_features(golden, case):
    known, tolerance = golden("joints_to_features"), 1e-3 if case == "spin" else 1e-4
    features, expected = encode(known[f"{case}_joints"]), known[f"{case}_features"]
    close(canonical(known[f"{case}_joints"]), known[f"{case}_canonical"], tolerance)
    close(features, expected, 1e-3)
    close(np.delete(features, np.s_[67:193], 1), np.delete(expected, np.s_[67:193], 1), tolerance)
    close(decode(expected), known[f"{case}_decoded"], tolerance)
    close(
        decode(encode(known[f"{case}_joints"], corrected=True))[:, 1:] @ [0, 1, 0],
        known[f"{case}_canonical"][:-1, 1:, 1],
        1e-3,
    )


@pytest.mark.parametrize("name", ["h263", "ms272", "mei138", "soma271"])
def test_features_to_joints(golden, name):
    known = golden("features_to_joints")
    close(decode(known[f"{name}_features"], rest=known["rest"]), known[f"{name}_joints"])


def test_smoothed_streaming(golden):
    known, decoder = golden("features_to_joints"), Decoder(smoothing=0.5)
    close(np.concatenate([decoder(frame[None]) for frame in known["h263_features"]]), known["h263_smoothed"])


def test_kinematics(golden):
    known = golden("kinematics")
    close(from_6d(known["rot6d"]), known["matrices"])
    close(skeleton.chain_kinematics(known["root"], known["matrices"]), known["chain_joints"])
    close(skeleton.Poses(known["rest"], known["root"], known["matrices"]).joints(), known["tree_joints"])


def test_bvh_positions(golden, shared):
    known, files = (
        golden("bvh_positions"),
        {path.stem: path for path in (shared / "data" / "motion").rglob("*.bvh")},
    )
    stems = [key.removesuffix(".positions") for key in known if key.endswith(".positions")]
    assert stems
    for stem in stems:
        rig = read_bvh(files[stem])
        rows = [rig.names.index(name) for name in known[f"{stem}.names"]]
        close(rig.positions()[known[f"{stem}.frames"]][:, rows], known[f"{stem}.positions"], 1e-4, 1e-6)


def test_the_kinematic_matrix(golden):
    known = golden("fk_matrix")
    gram, std = gram_sum(known["features"]) / len(known["features"]), known["std"].astype(float)
    close(gram * std[:67] * std[:67, None], known["G_block"])
    matrix = kinematic_matrix("hml263_pos64norm_rest1", torch.tensor(gram), torch.tensor(std))
    close(matrix[3:67, 3:67], known["W_block"])


@pytest.mark.parametrize("case", "abc")
def test_the_schedule(golden, case):
    known = golden("schedule")
    frames, band, steps, context = known[f"{case}_config"].tolist()
    clock = TimestepSchedule(band, steps)
    close(
        torch.stack([clock.levels(step, 0, frames) for step in range(clock.total(frames))]), known[f"{case}_levels"]
    )
    windows = [clock.window(step, frames, None if context < 0 else context) for step in range(clock.total(frames))]
    close(windows, known[f"{case}_windows"], 0)


@pytest.mark.parametrize("kind", ["linear", "exponential", "exponential_rev", "diffusion"])
def test_coefficients(golden, kind):
    known = golden("schedule")
    close(torch.stack(coefficients(kind, torch.tensor(known["tau"]).double())), known[f"coef_{kind}"], 1e-6, 1e-4)


def test_the_published_keys_and_size(folder):
    config = MotionConfig().updated(PRESETS["humanml3d"] | {"representation": "humanml3d263", "fps": 20})
    with torch.device("meta"):
        network = MotionModel(describe(config, 263, 4096, skeleton.T_POSE)).network
    known = [
        (name, shape[:2] if "patch" in name else shape)
        for name, shape in json.loads((folder / "published_keys.json").read_text())
    ]
    assert [(f"model.{name}", list(value.shape)) for name, value in network.named_parameters()] == known
    assert sum(value.numel() for value in network.parameters()) == 114_248_967


class GoldenText(torch.nn.Module):
    def __init__(self, known):
        super().__init__()
        self.tokens = {"a": known["text_a"], "b": known["text_b"], "": known["text_null"]}

    def each(self, texts):
        return [self.tokens[text] for text in texts]


@pytest.fixture(scope="module")
def known(golden):
    return {
        key: torch.tensor(value).float() if value.dtype.kind == "f" else torch.tensor(value)
        for key, value in golden("denoiser").items()
    }


@pytest.fixture(scope="module")
def models(folder, known, tmp_path_factory):
    """The plain and the path model, each brought in by `import` from a Lightning file."""
    found, scratch = [], tmp_path_factory.mktemp("imported")
    for name in ("denoiser", "denoiser_path"):
        state = load_file(folder / f"{name}.safetensors")
        shadows = [value for key, value in state.items() if key.startswith("model.")]
        spoilt = {key: value + key.startswith("model.") for key, value in state.items()}
        torch.save(
            {"state_dict": spoilt, "ema_state": {"shadow_params": shadows, "decay": 0.99}}, scratch / "a.ckpt"
        )
        facts = cli(
            "motion", "import", scratch / "a.ckpt", "--heads", 2, "--band", 4, "--out", scratch / name, "--json"
        ).json()
        assert facts["weights"] == "ema"
        found.append(rk.load(scratch / name, device="cpu"))
        found[-1].text_encoder = GoldenText(known)
    return found


def two_segments(known):
    return ["a" if frame < known["switch"] else "b" for frame in range(len(known["x"]))]


@pytest.mark.parametrize("name", ["full", "causal", "partial", "segments", "path"])
def test_the_network(models, known, name):
    network, frames = models[name == "path"].network, torch.arange(len(known["x"]))
    mask = frame_mask(name if name in ("full", "causal") else "partial", frames, frames, int(known["history"]))
    text = network.read(lay_out([[known["text_a"], known["text_b"]]]))
    sentence = (frames >= known["switch"]).long() * (name == "segments")
    close(
        network(known["x"][None], known["tau"][None], frames[None], mask[None], text, sentence[None])[0],
        known[f"out_{name}"],
    )


def test_the_packed_loss(models, known):
    frames, clocks = len(known["loss_features"]), known["loss_t"].tolist()
    packed = pack(frames, 4, clocks)
    close([band_at(clock, frames, 4) for clock in clocks], known["loss_windows"], 0)
    close(packed.frames, known["loss_frame_ids"], 0)
    clips = {name: torch.tensor(value)[None] for name, value in packed._asdict().items()}
    clips["levels"] = (clips["levels"] + 0.05 * known["loss_jitter"]).clamp(0, 1).float()
    close(clips["levels"][0], known["loss_tau"])
    assert packed_mask(clips["frames"], clips["group"], clips["sees"])[0].equal(known["loss_mask"].bool())
    clips |= {"features": known["loss_features"][None], "noise": known["loss_eps"][None], "weight": torch.ones(1)}
    clips |= {"texts": [["a", "b"]], "sentence": (torch.arange(frames) >= known["switch"]).long()[None]}
    wrapper = MotionObjective(models[0], MotionConfig(), known["loss_W"])
    outputs = []
    with models[0].network.register_forward_hook(lambda network, inputs, output: outputs.append(output)):
        wrapper({"samples": clips})
    close(outputs[0][0], known["loss_pred"])
    close(wrapper({"samples": clips})["mse"].total, known["loss_mse"])
    close(wrapper({"samples": clips})["denoising"].total, known["loss_quadratic"])


SAMPLER = Sampler(TimestepSchedule(4, 8), guidance=4.0)
SAMPLERS = {"sample": SAMPLER, "sample_x0": replace(SAMPLER, flow=Flow(prediction="x0")), "sample_path": SAMPLER}
SAMPLERS["sample_context8"] = replace(SAMPLER, context=8)


@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_offline_and_streamed(models, known, name):
    model, sampler, prompts = models[name == "sample_path"], SAMPLERS[name], two_segments(known)
    noise = known["noise"][:, model.path_channels :]
    path = (known["path"] - model.mean[:3]) / model.std[:3] if model.path_channels else None
    close(
        sample(model.network, model.encode, sampler, prompts, noise, path) * model.std + model.mean,
        known[name],
        1e-3,
    )
    stream = FeatureStream(GuidedDenoiser(model.network, model.encode, sampler, cached=sampler.context is None))
    out = [
        stream.push((text,), noise[n, None], None if path is None else path[n, None])
        for n, text in enumerate(prompts)
    ]
    if sampler.context:
        close(torch.cat(out, 1)[0] * model.std + model.mean, known["stream_context8"], 1e-3)
    close(torch.cat([*out, stream.flush()], 1)[0] * model.std + model.mean, known[name], 1e-3)


def test_metrics(golden):
    known = golden("metrics")
    close(fid(known["real"], known["generated"]), known["fid"])
    for name in ("real", "generated"):
        matching, *precisions = retrieval(known["text"], known[name]).values()
        close(matching, known[f"matching_{name}"])
        close(precisions, known[f"r_precision_{name}"])

    class Draws(list):
        def choice(self, *_, replace):
            return self.pop(0)

    draws = Draws([known["diversity_first"], known["diversity_second"]])
    close(diversity(known["generated"], len(draws[0]), draws), known["diversity"])


def test_the_t2m_evaluator(golden, folder, tmp_path):
    known, words = golden("t2m_evaluator"), json.loads((folder / "t2m_words.json").read_text())
    assert list(TAGS) == words["tags"]
    assert {tag: sorted(own.split()) for tag, own in OWN_TAGS.items()} == {
        tag: sorted(own) for tag, own in words["overrides"].items()
    }
    shutil.copy(folder / "t2m_evaluator.safetensors", tmp_path)
    for name in ("mean", "std"):
        np.save(tmp_path / f"{name}.npy", known[name])
    evaluator = Evaluator(tmp_path)
    for n in range(3):
        frames = torch.tensor((known[f"features_{n}"] - known["mean"]) / known["std"]).float()
        close(evaluator.movement_encoder(frames[:, :259]), known[f"movement_{n}"])
        close(evaluator.motion(known[f"features_{n}"]), known[f"motion_{n}"])
        close(
            evaluator.text_encoder(
                torch.tensor(known[f"words_{n}"]).float(), torch.tensor(known[f"tags_{n}"]).long()
            ),
            known[f"text_{n}"],
        )
