import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import cli

import researchkit as rk
from researchkit.core.config import resolve_config
from researchkit.engine.optim import learning_rate, settle_schedule
from researchkit.engine.runs.scores import read_metrics
from researchkit.views.config import PRESETS, ViewsConfig
from researchkit.views.inference import Synthesizer, describe
from researchkit.views.metrics import pose_accuracy, pose_errors
from researchkit.views.model import network as network_module
from researchkit.views.model.blocks import Rotary, grid_positions, view_rule, visible_inputs, window_rule
from researchkit.views.model.cameras import Cameras, cameras_from, fit_frames, interpolate, pluecker_rays
from researchkit.views.objective import reconstruct

pytestmark = pytest.mark.golden


def close(ours, theirs, atol, rtol=0):
    np.testing.assert_allclose(ours.detach().numpy() if torch.is_tensor(ours) else ours, theirs, rtol, atol)


@pytest.fixture(scope="module")
def golden(shared):
    def read(name):
        path = shared / "golden/views" / name
        return json.loads(path.read_text()) if path.suffix == ".json" else dict(np.load(path))

    return read


@pytest.fixture(scope="module")
def imported(golden, tmp_path_factory):
    """The golden weights, as an old release would have stored them, through the import verb."""
    folder = tmp_path_factory.mktemp("imported")
    weights = golden("tiny_weights.npz")
    torch.save(
        {k.replace("nvs_tokens", "camera_tokens_2"): torch.tensor(w) for k, w in weights.items()}, folder / "a.pt"
    )
    cli("views", "import", folder / "a.pt", "--out", folder / "model", "--json").json()
    return folder / "model"


@pytest.fixture
def network(imported):
    return rk.load(imported).network.requires_grad_(False)


@pytest.fixture(scope="module")
def arrays(golden):
    return golden("tiny_model.npz")


def frames_of(arrays, clip):
    return torch.tensor(arrays[f"{clip}_frames"]) / 127.5 - 1


def stored_cameras(arrays, prefix):
    return Cameras(*(torch.tensor(arrays[prefix + name]) for name in "Rtf"))


@pytest.mark.parametrize("clip, prefix", [("a", "a_"), ("b", "b_"), ("c", "c_fixed_")])
def test_cameras_and_states(network, arrays, clip, prefix):
    cameras, state = network.estimate(frames_of(arrays, clip))
    for name in "Rtf":
        close(getattr(cameras, name), arrays[prefix + name], 1e-4)
    if clip != "c":
        close(state, arrays[f"{clip}_state"], 1e-4)


@pytest.mark.parametrize(
    "name, heldout, state",
    [
        ("a_next", False, True),
        ("b_next_nostate", False, False),
        ("b_heldout_fixed", True, True),
        ("c_fixed_render", True, False),
    ],
)
def test_renders(network, arrays, name, heldout, state):
    frames = frames_of(arrays, name[0])
    inputs = frames.shape[1] - arrays[name].shape[1] if heldout else None
    close(
        reconstruct(network, frames, inputs, torch.ones(frames.shape[:2]) if state else None)[0], arrays[name], 1e-4
    )


def test_the_originals_heldout_differs_only_by_its_mask(network, arrays, monkeypatch):
    monkeypatch.setattr(
        network_module, "visible_inputs", lambda inputs, targets, _: visible_inputs(inputs, targets, True)
    )
    frames, expected = frames_of(arrays, "b"), arrays["b_heldout_reference"]
    close(
        reconstruct(network, frames, frames.shape[1] - expected.shape[1], torch.ones(frames.shape[:2]))[0],
        expected,
        1e-4,
    )


def test_novel_views_from_memory(network, arrays):
    frames = frames_of(arrays, "a")
    cache = network.prefill(frames, network.estimate(frames)[0])
    close(network.render(cache, stored_cameras(arrays, "a_novel_")), arrays["a_novel"], 1e-4)


def test_each_stage_of_the_trace(network, arrays):
    backbone, seen, frames = network.backbone, {}, frames_of(arrays, "a")
    stages = {"merge0": backbone.merges[0], "up0": backbone.up_levels[0][-1], "mid_split": backbone.mid_split}
    stages |= {f"down{n}": level[-1] for n, level in enumerate(backbone.down_levels)}
    stages |= {f"mid{n}": layer for n, layer in enumerate(backbone.mid_level)}
    for name, module in stages.items():
        module.register_forward_hook(lambda _, given, result, name=name: seen.update({name: result}))
    reconstruct(network, frames, None, torch.ones(frames.shape[:2]))
    for name, ours in seen.items():
        theirs = arrays[f"a_trace_{name}"][:, -ours.shape[1] :]  # the last stages skip the inputs
        if ours.ndim == 4:
            close(ours[:, :, -1], arrays[f"a_trace_{name}_registers"][:, -ours.shape[1] :], 1e-4)
            ours = ours[:, :, :-1].unflatten(2, theirs.shape[2:4])
        close(ours[..., : theirs.shape[-1]], theirs, 1e-4)


def test_first_gradients(network, arrays, golden):
    expected, frames = golden("tiny_training.npz"), frames_of(arrays, "b")
    rendered, _ = reconstruct(network.requires_grad_(), frames, None, torch.ones(frames.shape[:2]))
    (rendered - frames[:, 1:]).square().mean().backward()
    gradients = {name: weight.grad for name, weight in network.named_parameters()}
    assert set(gradients) == set(expected["grad_names"])
    close([gradients[name].norm() for name in expected["grad_names"]], expected["grad_norms"], 1e-6, 1e-3)
    for key in (key for key in expected if key.startswith("grad.")):
        close(gradients[key.removeprefix("grad.")], expected[key], 1e-6, 1e-3)


def test_the_engine_follows_the_originals_steps(imported, arrays, golden, tmp_path):
    expected, clips = golden("tiny_training.npz"), arrays["b_frames"]
    settings = {
        "batch_size": len(clips),
        "num_frames": clips.shape[1],
        "image_size": clips.shape[2:4],
        "jitter": "none",
    }
    settings |= {"steps": len(expected["loss"]), "state_dropout": 0, "warmup_steps": 0, "schedule": "constant"}
    settings |= {"log_every": 1, "eval_every": 0, "device": "cpu"}
    rk.learner("views", preset="XS", dataset={"train": clips}, init_from=imported, out=tmp_path, **settings).run()
    for name in ("loss", "psnr", "focal_length_mean", "translation_norm", "grad_norm"):
        ours = [record[name] for record in read_metrics(tmp_path)]
        close(ours[0], expected[name][0], 1e-6, 1e-3)
        close(ours, expected[name], 1e-6, 1e-2)


def test_masks(golden):
    for name, expected in golden("masks.npz").items():
        kind, (first, second, third) = name.rsplit("_", 3)[0], map(int, name.split("_")[-3:])
        if kind == "window_reference" and second != third:
            continue
        if kind.startswith("window"):
            places = torch.arange(second * third)
            ours = torch.block_diag(*[window_rule(second, third)(places[:, None], places)] * first)
        else:  # the original lists all registers last
            places = torch.arange((first + second) * (third + 1)).view(-1, third + 1)
            places = torch.cat([places[:, :-1].flatten(), places[:, -1]])
            rule = view_rule(visible_inputs(first, second, kind == "train"), first + second, third + 1)
            ours = rule(places[:, None], places)
        np.testing.assert_array_equal(ours, expected, name)


def test_camera_maths(golden):
    expected = golden("cameras.npz")
    cameras = cameras_from(torch.tensor(expected["twist"]), torch.tensor(expected["log_focal"][:, 0]))
    first, second = (cameras[torch.tensor(ends)[:, None]] for ends in expected["interp_pairs"].T)
    between = interpolate(first, second, torch.tensor(expected["interp_alpha"]))
    for name in "Rtf":
        close(getattr(cameras, name), expected[name], 1e-8)
        close(getattr(between, name), expected[f"interp_{name}"], 1e-6)
    for name in (name for name in expected if name.startswith("pluecker")):
        close(pluecker_rays(cameras, *expected[name].shape[1:3]), expected[name], 1e-5)
        if expected[name].dtype == np.float64:
            close(pluecker_rays(cameras, *expected[name].shape[1:3], torch.float64), expected[name], 1e-8)


def test_positions_and_rotary_encoding(golden):
    expected = golden("cameras.npz")
    for name in (name for name in expected if name.startswith("positions")):
        close(grid_positions(*expected[name].shape[1:3]), expected[name][0, ..., 1:].reshape(-1, 2), 1e-5)
    rotary = Rotary(expected["rope_in"].shape[1])
    angles = rotary.angles(torch.tensor(expected["rope_pos"]))
    close(angles, expected["rope_angles"], 1e-4)
    close(rotary.turn(torch.tensor(expected["rope_in"]), angles), expected["rope_out"], 1e-4)


@pytest.mark.parametrize("shape", ["wide", "tall"])
def test_transform(golden, shape):
    pixels, expected = (golden("transform.npz")[f"{shape}_{end}"] for end in ("in", "out"))
    close(fit_frames(pixels, expected.shape[2:]).permute(0, 3, 1, 2), expected, 1e-5)


def test_schedules(golden):
    published = resolve_config(ViewsConfig, PRESETS, None, {"preset": "B"})
    for case in golden("schedules.json"):
        kind = case["scheduler"] if case["max_steps"] else "constant"
        config = replace(published, lr=case["lr"], warmup_steps=case["warmup_steps"], schedule=kind)
        config = settle_schedule(replace(config, min_lr=1e-8 * (kind == "cosine")), case["max_steps"])
        close([learning_rate(config, step) for step in range(len(case["values"]))], case["values"], 1e-12)


def test_presets(golden):
    for name, expected in golden("presets.json").items():
        if name not in PRESETS:
            continue
        with torch.device("meta"):
            network = Synthesizer(describe(resolve_config(ViewsConfig, PRESETS, None, {"preset": name}))).network
        tensors = network.state_dict()
        assert sum(weight.numel() for weight in network.parameters()) == expected["trainable"]
        assert (sum(map(torch.numel, tensors.values())), len(tensors)) == (
            expected["parameters"],
            expected["tensors"],
        )
        assert sum(w.numel() for key, w in tensors.items() if "norm.linear" in key) == expected["adaptive_norm"]
        if "shapes" in expected:
            assert {key: list(weight.shape) for key, weight in tensors.items()} == expected["shapes"]


def test_pose_metrics(golden):
    expected = golden("pose_metrics.npz")
    poses = (torch.tensor(expected[f"{side}_c2w"]).double() for side in ("pred", "true"))
    rotation, direction = pose_errors(*(Cameras(m[:, :3, :3], m[:, :3, 3], m[:, 3, 3]) for m in poses))
    close(rotation, expected["rotation_deg"], 1e-4)
    close(direction, expected["translation_deg"], 1e-4)
    close(
        [pose_accuracy(rotation, direction, limit) for limit in expected["thresholds"]], expected["accuracy"], 1e-4
    )
