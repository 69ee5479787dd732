"""The network, objectives, guidance and samplers against arrays from the reference implementations."""

import json

import numpy as np
import pytest
import torch

from researchkit.groupdiff.model.diffusion import Flow, GaussianDiffusion, diffusion_tables, kept_steps
from researchkit.groupdiff.model.network import GroupDiT
from researchkit.groupdiff.model.sampling import Guidance, denoising_steps, guided, sde_times
from researchkit.groupdiff.original.weights import read_original
from researchkit.layers.embeddings import sincos_2d, time_features

pytestmark = pytest.mark.golden

# The settings that the arrays were made with and that no array records.
HEADS, SCALE = 4, 2.5
SOURCES = {"dit_plain": "dit", "sit_plain": "sit", "dit_grouped": "groupdiff", "sit_grouped": "groupdiff"}
GROUPED = ["dit_grouped", "sit_grouped"]


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "golden" / "groupdiff"


def read_arrays(path):
    with np.load(path) as file:
        return {key: torch.from_numpy(file[key]) for key in file}


@pytest.fixture
def case(folder):
    def load(name):
        imported = read_original(folder / f"{name}.safetensors", heads=HEADS)
        assert (imported.source, imported.model) == (SOURCES[name], name[:3])
        network = GroupDiT(**imported.architecture)
        network.load_state_dict(imported.tensors)
        return network, read_arrays(folder / f"{name}.npz")

    return load


@pytest.fixture(params=["linear", "cosine"])
def schedule(request, folder):
    """A schedule's name, and the arrays with that schedule's own under their bare names."""
    arrays = read_arrays(folder / "diffusion.npz")
    return request.param, {key.removeprefix(f"{request.param}/"): value for key, value in arrays.items()}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def close_at_scale(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3 * float(expected.abs().max()), rtol=0)


def process_of(name):
    return GaussianDiffusion() if name.startswith("dit") else Flow()


def guided_with_stored_slots(network, gold, guidance):
    return guided(network, gold["guide_y"], guidance, lambda _, size: gold[f"slots_g{size}"], network.num_classes)


def check_training(network, process, gold, labels, slots, group_size):
    x0, t, noise = gold["x"], gold["loss_t"], gold["loss_noise"]
    x_t = process.add_noise(x0, t, noise)
    terms = process.losses(network(x_t, t, labels, slots, group_size), x0, x_t, t, noise)
    loss = sum(terms.values())
    close(loss, gold["loss"])
    if process.learns_variance:
        close(terms, {"mse": gold["mse"], "vb": gold["vb"]})
    loss.mean().backward()
    gradients = [key for key in gold if key.startswith("grad/")]
    assert gradients
    for key in gradients:
        close_at_scale(network.get_parameter(key.removeprefix("grad/").removeprefix("denoiser.")).grad, gold[key])


@pytest.mark.parametrize("name", SOURCES)
def test_position_table(case, name):
    network, _ = case(name)
    close(sincos_2d(network.side, network.side, network.pos_embed.shape[-1]), network.pos_embed[0])


def test_plain_dit_output(case):
    network, gold = case("dit_plain")
    close(time_features(gold["t"]), gold["time_features"])
    close(network(gold["x"], gold["t"], gold["y"], torch.zeros_like(gold["y"])), gold["out"])


def test_plain_dit_guidance(case):
    network, gold = case("dit_plain")
    guidance, slot = Guidance(SCALE, channels=3), torch.zeros(1, dtype=torch.int64)
    for x, t, y, expected in zip(gold["x"], gold["t"].tolist(), gold["y"], gold["guided_3ch"], strict=True):
        denoise = guided(network, y[None], guidance, lambda *_: slot, network.num_classes)
        close(denoise(x[None], t, t / 1000)[0], expected)


def test_plain_dit_training(case):
    network, gold = case("dit_plain")
    check_training(network, GaussianDiffusion(), gold, gold["y"], torch.zeros_like(gold["y"]), 1)


def test_plain_sit_runs_backwards_after_conversion(case):
    network, gold = case("sit_plain")
    close(network(gold["x"], 1 - gold["t"], gold["y"], torch.zeros_like(gold["y"])), -gold["out"])


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_outputs_apart_and_in_one_pass(case, name):
    network, gold = case(name)
    inputs, sizes = (gold["x"], gold["t"], gold["y"]), (4, 1, 2)
    for size in sizes:
        close(network(*inputs, gold[f"slots_g{size}"], size), gold[f"out_g{size}"])
    slots = torch.cat([gold[f"slots_g{size}"] for size in sizes])
    together = network(*(torch.cat([a] * 3) for a in inputs), slots, [(len(gold["x"]), size) for size in sizes])
    close(together, torch.cat([gold[f"out_g{size}"] for size in sizes]))


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize(
    ("key", "cond_group_size", "channels"), [("guided_l", 1, None), ("guided_l_3ch", 1, 3), ("guided_f", 4, None)]
)
def test_grouped_guidance(case, name, key, cond_group_size, channels):
    network, gold = case(name)
    guidance = Guidance(SCALE, cond_group_size=cond_group_size, uncond_group_size=4, channels=channels)
    (time,) = gold["guide_t"].unique().tolist()
    close(guided_with_stored_slots(network, gold, guidance)(gold["x"], time, 0.5), gold[key])


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_training(case, name):
    network, gold = case(name)
    null = torch.full_like(gold["y"], network.num_classes)
    check_training(network, process_of(name), gold, null, gold["slots_g4"], 4)


def test_flow_path_target_score_and_times(folder):
    gold, flow = read_arrays(folder / "sit_grouped.npz"), Flow()
    x0, t, noise = gold["x"], gold["loss_t"], gold["loss_noise"]
    close(flow.add_noise(x0, t, noise), gold["loss_xt"])
    assert flow.losses(gold["loss_target"], x0, gold["loss_xt"], t, noise)["mse"].max() < 1e-8
    close(flow.score(gold["out_g4"], gold["x"], gold["t"]), gold["score"])
    close(torch.tensor(sde_times(len(gold["sample_times"]))), gold["sample_times"])


@pytest.mark.parametrize(
    ("name", "sampler", "prefix", "guidance"),
    [
        ("dit_grouped", "ddpm", "sample", Guidance(SCALE, 0.2, 0.8, uncond_group_size=4)),
        ("sit_grouped", "sde-reference", "sample", Guidance(SCALE, 0.25, 0.75, uncond_group_size=4, channels=3)),
        ("sit_grouped", "sde", "sample_wt", Guidance(SCALE, 0.25, 0.75, uncond_group_size=4, channels=3)),
    ],
)
def test_sampler_states(case, name, sampler, prefix, guidance):
    network, gold = case(name)
    draws, expected = iter(gold[f"{prefix}_noise"]), gold[f"{prefix}_states"]
    denoise, steps = guided_with_stored_slots(network, gold, guidance), str(len(expected))
    states = denoising_steps(process_of(name), denoise, gold["x"], sampler, steps, lambda _: next(draws))
    for state, wanted in zip(states, expected, strict=True):
        close_at_scale(state, wanted)


def test_schedule_tables(schedule):
    name, gold = schedule
    tables = diffusion_tables(name, range(len(gold["betas"])))
    for ours, theirs in {
        "beta": "betas",
        "alpha_bar": "alphas_cumprod",
        "posterior_variance": "posterior_variance",
        "posterior_log_variance": "posterior_log_variance_clipped",
        "mean_from_x0": "posterior_mean_coef1",
        "mean_from_xt": "posterior_mean_coef2",
    }.items():
        np.testing.assert_allclose(tables[ours], gold[theirs].numpy(), rtol=1e-8, err_msg=ours)
    for steps in ("10", "250"):
        respaced = diffusion_tables(name, kept_steps(steps))
        np.testing.assert_allclose(respaced["beta"], gold[f"betas_{steps}"].numpy(), rtol=1e-8)


def test_diffusion_loss_and_its_gradient(schedule):
    name, gold = schedule
    process, output = GaussianDiffusion(name), gold["model_out"].requires_grad_()
    x_t = process.add_noise(gold["x0"], gold["t"], gold["noise"])
    close(x_t, gold["x_t"])
    terms = process.losses(output, gold["x0"], x_t, gold["t"], gold["noise"])
    close(terms, {"mse": gold["mse"], "vb": gold["vb"]})
    loss = sum(terms.values())
    close(loss, gold["loss"])
    loss.mean().backward()
    close_at_scale(output.grad, gold["grad_model_out"])


def test_one_reverse_step(schedule):
    name, gold = schedule
    process = GaussianDiffusion(name).respaced("10")
    step = gold["model_out"], gold["x_t"], gold["step_index"]
    assert [process.times[index] for index in gold["step_index"]] == gold["step_t"].tolist()
    prediction = process.predict(*step)
    close(prediction.x0, gold["step_x0"])
    close(prediction.mean, gold["step_mean"])
    close(prediction.log_variance, gold["step_log_variance"])
    close(process.ddpm_step(*step, gold["step_noise"]), gold["step_ddpm"])
    close(process.ddim_step(*step), gold["step_ddim"])


def test_respacing(folder):
    expected = json.loads((folder / "respacing.json").read_text())
    assert expected
    assert {steps: kept_steps(steps) for steps in expected} == expected
