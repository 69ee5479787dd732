"""The encoder against the reference implementation's arrays."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, spawn, succeed

import researchkit as rk
from researchkit.encoder.config import PRESETS, EncoderConfig
from researchkit.encoder.data.feed import split_by_mode
from researchkit.encoder.metrics import AttentiveProbe
from researchkit.encoder.model.codec import Saliency, camera_motion, fuse, scaled, with_centre_prior
from researchkit.encoder.model.heads import Margin
from researchkit.encoder.model.network import SIZES, ViT, patchify
from researchkit.encoder.model.patches import Selection, collage, cut, patch_scores, spread_frames, times_of
from researchkit.encoder.model.rope import positions_of, rope_angles, rope_tables, rotate
from researchkit.engine.optim import learning_rate, settle_schedule

from .head_ranks import check_golden_head

pytestmark = pytest.mark.golden


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "golden" / "encoder"


def tensors(path):
    return {name: torch.from_numpy(array) for name, array in np.load(path).items()}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm"])
def test_the_imported_model(golden, tmp_path, norm):
    (hub := tmp_path / "hub").mkdir()
    (hub / "model.safetensors").write_bytes((golden / f"model_{norm}.safetensors").read_bytes())
    (hub / "config.json").write_bytes((golden / f"model_{norm}_config.json").read_bytes())
    succeed(cli("encoder", "import", hub, "--out", tmp_path / "model"))
    vit, arrays = rk.load(tmp_path / "model").network, tensors(golden / f"model_{norm}.npz")
    video, grid = arrays["video"], tuple(side // vit.config.patch_size for side in arrays["video"].shape[-2:])
    outputs = {
        "image": vit(arrays["image"], output_hidden_states=True),
        "video": vit(video),
        "gather": vit(video, visible_indices=arrays["gather_indices"]),
        "packed": vit(video, patch_positions=positions_of(arrays["packed_indices"], grid)),
        "positions": vit(video, patch_positions=arrays["patch_positions"]),
    }
    for case, output in outputs.items():
        assert_close(output.last_hidden_state, arrays[f"{case}.last_hidden_state"])
        assert_close(output.pooler_output, arrays[f"{case}.pooler_output"])
    assert_close(torch.stack(outputs["image"].hidden_states), arrays["image.hidden_states"])
    (outputs["packed"].pooler_output * arrays["packed.cotangent"]).sum().backward()
    gradients = {key.removeprefix("packed.grad."): value for key, value in arrays.items() if ".grad." in key}
    assert gradients
    for name, theirs in gradients.items():
        assert (vit.get_parameter(name).grad - theirs).abs().max() <= 1e-4 * theirs.abs().max(), name


@pytest.mark.parametrize("width", [32, 64])
def test_rope(golden, width):
    arrays = {key.removeprefix(f"d{width}."): value for key, value in tensors(golden / "rope.npz").items()}
    assert_close(rope_angles(positions_of(torch.arange(3 * 2 * 4), (2, 4)), width), arrays["grid_angles"])
    assert_close(angles := rope_angles(arrays["positions"], width), arrays["angles"])
    for name in "qk":
        assert_close(rotate(arrays[name], rope_tables(angles[:, None], reference=True)), arrays[f"{name}_out"])


def test_sizes_and_keys(golden):
    expected = json.loads((golden / "state_dict_shapes.json").read_text())
    with torch.device("meta"):
        models = {name: ViT(SIZES[name]) for name in expected["parameter_counts"]}
    counts = {name: sum(p.numel() for p in model.parameters()) for name, model in models.items()}
    assert counts == expected["parameter_counts"]
    assert {key: list(value.shape) for key, value in models["large"].state_dict().items()} == expected["large"]


@pytest.mark.parametrize("kind, size", [("cosface", 0.3), ("arcface", 0.5)])
@pytest.mark.parametrize("filtered", [False, True])
def test_margins(golden, kind, size, filtered):
    arrays, case = tensors(golden / "margin.npz"), kind + "_filter" * filtered
    margin = Margin(64, size, kind, 0.75 * filtered, reference=True)
    cosines = arrays["cosines"].requires_grad_()
    is_target = torch.arange(cosines.shape[1]) == arrays["labels"]
    logits = torch.where(is_target, margin.of_targets(cosines), margin.of_others(cosines))
    (logits * arrays["cotangent"]).sum().backward()
    assert_close(logits, arrays[f"{case}.logits"])
    assert_close(cosines.grad, arrays[f"{case}.grad"])


@pytest.mark.parametrize("case", ["full", "sampled", "overflow"])
def test_partial_fc_on_one_process(golden, case):
    arrays = tensors(golden / f"pfc_{case}.npz")
    check_golden_head(arrays["weight"], float(arrays["sample_rate"]), [arrays], rank=0)


def test_partial_fc_on_two_processes(golden):
    script = Path(__file__).with_name("head_ranks.py")
    assert succeed(spawn(golden / "pfc_two_ranks.npz", script=script, processes=2)).out.count("matches") == 4


@pytest.fixture(scope="module")
def codec(golden):
    arrays = dict(np.load(golden / "saliency.npz"))
    block = arrays["residual"].shape[1] // arrays["mv_x"].shape[1]
    vectors = np.stack([arrays["mv_x"], arrays["mv_y"]], -1).repeat(block, 1).repeat(block, 2) / np.float32(4)
    return arrays, vectors, arrays["residual"].astype(np.float32) - 128


@pytest.mark.parametrize("kind", ["none", "mean", "median", "similarity", "affine"])
def test_motion_maps(codec, kind):
    arrays, vectors, _ = codec
    ours = [scaled(np.linalg.norm(frame - camera_motion(frame, kind), axis=-1), 1e-6) for frame in vectors]
    tolerance = 2e-2 if kind in ("similarity", "affine") else 1e-4
    np.testing.assert_allclose(ours, arrays[f"motion.{kind}"], atol=tolerance)


def test_residual_maps_fusion_and_prior(codec):
    arrays, _, residuals = codec
    np.testing.assert_allclose([scaled(np.abs(frame), 1) for frame in residuals], arrays["residual_map"], atol=1e-4)
    for how in ("weighted", "max", "sum", "geomean"):
        fused = fuse(arrays["motion.none"][1], arrays["residual_map"][1], how)
        np.testing.assert_allclose(fused, arrays[f"fused.{how}"], atol=1e-4)
    np.testing.assert_allclose(with_centre_prior(arrays["fused.weighted"], 0.3), arrays["centre_prior"], atol=1e-4)


def assert_same_choice(ours, theirs, scores):
    """Equal, but for swaps between equal scores."""
    assert len(ours) == len(theirs) and (np.diff(ours) > 0).all()
    only_ours, only_theirs = np.setdiff1d(ours, theirs), np.setdiff1d(theirs, ours)
    assert sorted(scores.ravel()[only_ours]) == sorted(scores.ravel()[only_theirs])


@pytest.mark.parametrize(
    "case, compensation, prior, slack", [("plain", "none", 0, 1), ("eval", "similarity", 0.3, 5)]
)
def test_maps_scores_and_top_k(codec, case, compensation, prior, slack):
    arrays, vectors, residuals = codec
    saliency = Saliency(compensation, centre_prior=prior, reference=True)
    ours = np.stack([saliency(*frame) for frame in zip(vectors[1:], residuals[1:], strict=True)])
    assert np.abs(ours.astype(int) - arrays[f"{case}.map"][1:]).max() <= slack
    scores = patch_scores(arrays[f"{case}.map"], 8)
    np.testing.assert_array_equal(scores.ravel().astype(int) * 8**2 // 256, arrays[f"{case}.patch_scores"])
    assert_same_choice(Selection(static_frames=0)(scores, 40), arrays[f"{case}.top40"], scores)


@pytest.mark.parametrize("budget", [40, 220])
def test_the_static_fallback(codec, budget):
    scores = patch_scores(codec[0]["static.map"], 8)
    assert_same_choice(Selection(static_frames=4)(scores, budget), codec[0][f"static.top{budget}"], scores)


def test_a_video_batch(golden):
    arrays, size = np.load(golden / "video_batch.npz"), 2
    videos, grid = arrays["videos"].transpose(0, 2, 3, 4, 1), tuple(n // size for n in arrays["videos"].shape[-2:])
    rows = split_by_mode(np.arange(len(videos)), 0.4, 0.4, offset=0)
    ours = [cut(videos[row], size, arrays["stored_indices"][row]) for row in rows["codec"]]
    for row, frames in zip(rows["frames"], arrays["sampled_frames"], strict=True):
        ours.append(cut(videos[row][frames], size, times=frames))
    packed = patchify(torch.tensor(arrays["packed"]), size).numpy()
    np.testing.assert_array_equal([tokens.patches.reshape(len(tokens.patches), -1) for tokens in ours], packed)
    positions = positions_of(torch.tensor(arrays["packed_indices"]), grid)
    np.testing.assert_array_equal([tokens.positions for tokens in ours], positions)
    for row, frames, theirs in zip(rows["collage"], arrays["collage_frames"], arrays["collage"], strict=True):
        for part, expected in zip(
            collage(videos[row][frames], size), cut(theirs.transpose(1, 2, 0)[None], size), strict=True
        ):
            np.testing.assert_array_equal(part, expected)


def test_frame_choice(golden):
    for case in json.loads((golden / "frame_choice.json").read_text()):
        assert spread_frames(case["N"], case["F"]).tolist() == case["indices"], case


def test_the_schedule_is_the_intended_quadratic(golden):
    theirs = json.loads((golden / "lr_schedule.json").read_text())
    total, warmup = theirs["total_steps"], theirs["warmup_steps"]
    config = EncoderConfig().updated(PRESETS["base"]).updated({"lr": theirs["lr"], "warmup_ratio": warmup / total})
    config = settle_schedule(config, total)
    # Our warm-up is one step ahead, so that no step has a rate of zero.
    expected = theirs["closed_form"][1 : warmup + 1] + theirs["closed_form"][warmup:total]
    np.testing.assert_allclose([learning_rate(config, step) for step in range(total)], expected, rtol=1e-6)


def test_the_probe(golden):
    arrays = tensors(golden / "probe.npz")
    probe = AttentiveProbe(arrays["tokens"].shape[-1], arrays["logits"].shape[-1])
    probe.load_state_dict({key.removeprefix("state."): v for key, v in arrays.items() if key.startswith("state.")})
    assert_close(probe(arrays["tokens"]), arrays["logits"])
    for frames, length, times in zip(arrays["frame_indices"], arrays["total_frames"], arrays["t"], strict=True):
        assert times_of(frames.numpy(), int(length)).tolist() == times.tolist()
