"""Diffusion, flow, guidance and samplers, without the golden arrays."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from researchkit.core.errors import UserError
from researchkit.groupdiff.model.diffusion import Flow, GaussianDiffusion, kept_steps
from researchkit.groupdiff.model.network import GroupDiT
from researchkit.groupdiff.model.sampling import (
    DIFFUSION_SAMPLERS,
    FLOW_SAMPLERS,
    Guidance,
    check_sampler,
    denoising_steps,
    guided,
)

DIFFUSION, FLOW = GaussianDiffusion(), Flow()
both_processes = pytest.mark.parametrize("process", [DIFFUSION, FLOW], ids=["diffusion", "flow"])
every_sampler = pytest.mark.parametrize("sampler", DIFFUSION_SAMPLERS + FLOW_SAMPLERS)


def batch_for(process, *shape):
    """The arguments of `losses`, with both ends of time among the rows."""
    torch.manual_seed(0)
    t = torch.tensor([0, 1, 500, 999])
    t = t if process.learns_variance else t / 1000
    x0, noise = torch.rand(4, *shape) * 2 - 1, torch.randn(4, *shape)
    output = torch.randn(4, shape[0] * (1 + process.learns_variance), *shape[1:])
    return output, x0, process.add_noise(x0, t, noise), t, noise


@both_processes
@given(shape=st.lists(st.integers(1, 3), min_size=1, max_size=4))
def test_losses_depend_on_neither_rank_nor_other_rows(process, shape):
    batch = batch_for(process, *shape)
    terms = process.losses(*batch)
    for row in range(4):
        alone = process.losses(*(a[row : row + 1].flatten(1) if a.ndim > 1 else a[row : row + 1] for a in batch))
        assert_close(alone, {name: term[row : row + 1] for name, term in terms.items()}, atol=1e-4, rtol=1e-4)


@both_processes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_losses_are_float32_under_autocast(process, dtype):
    output, *rest = batch_for(process, 3, 4, 4)
    output = output.to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        terms = process.losses(output, *rest)
    assert_close(terms, process.losses(output.float(), *rest), atol=0, rtol=0)
    assert torch.autograd.grad(sum(terms.values()).mean(), output)[0].isfinite().all()


@both_processes
def test_losses_compile_to_one_graph(process):
    def loss(output, x0, _, t, noise):
        return process.losses(output, x0, process.add_noise(x0, t, noise), t, noise)

    batch = batch_for(process, 3, 4, 4)
    assert_close(torch.compile(loss, fullgraph=True, backend="eager")(*batch), process.losses(*batch))


@both_processes
def test_a_network_for_the_other_process_is_refused(process):
    _, *rest = batch_for(process, 1, 4)
    with pytest.raises(UserError, match=f"learn_variance={process.learns_variance}"):
        process.losses(torch.zeros(4, 1 if process.learns_variance else 2, 4), *rest)


def test_tables_are_float32_and_not_saved():
    assert {table.dtype for table in DIFFUSION.buffers()} == {torch.float32}
    assert not DIFFUSION.state_dict()


@both_processes
@given(seed=st.integers(0, 2**32), size=st.integers(1, 16), offset=st.floats(0, 2))
def test_a_groups_times_are_valid_and_close(process, seed, size, offset):
    times = process.draw_times(np.random.default_rng(seed), size, offset)
    assert (times.shape, times.dtype) == ((size,), np.int64 if process.learns_variance else np.float32)
    fractions = times / 1000 if process.learns_variance else times
    assert 0 <= fractions.min() and fractions.max() <= 0.999 + 1e-6
    assert np.ptp(fractions) <= 2 * offset + 1e-6


@both_processes
def test_shared_times_are_uniform(process):
    rng = np.random.default_rng(0)
    times = np.sort([process.draw_times(rng, 1, 0.0)[0] for _ in range(4000)])
    assert np.abs(times / (1000 if process.learns_variance else 1) - np.linspace(0, 1, 4000)).max() < 0.03


@given(st.lists(st.integers(1, 200), min_size=1, max_size=5))
def test_respacing_keeps_the_count_and_the_noise_levels(counts):
    short = DIFFUSION.respaced(", ".join(map(str, counts)))
    assert short.times == sorted(set(short.times)) and len(short.times) == sum(counts)
    assert_close(torch.cumprod(1 - short.beta, 0), DIFFUSION.alpha_bar[short.times])
    assert all(table.isfinite().all() for table in short.buffers())


@given(st.text("0123456789dim, -.²", max_size=8))
def test_any_steps_string_is_read_or_refused(text):
    try:
        kept = kept_steps(text)
    except UserError as error:
        assert repr(text) in str(error)
    else:
        assert kept == sorted(set(kept)) and kept[0] == 0 and kept[-1] < 1000


@pytest.mark.parametrize(
    ("process", "sampler", "steps", "advice"),
    [
        (DIFFUSION, "euler", "10", "choose from: ddpm, ddim"),
        (DIFFUSION, "ddpm", "1", "2 or more"),
        (DIFFUSION, "ddpm", "0", "use 1 to 1000"),
        (DIFFUSION, "ddpm", "10,600", "use 1 to 500"),
        (DIFFUSION, "ddim", "ddim999", "ddim1000"),
        (DIFFUSION, "ddim", "", "write a count"),
        (FLOW, "ddpm", "10", "choose from: sde"),
        (FLOW, "huen", "10", "did you mean 'heun'"),
        (FLOW, "sde", "1", "2 or more"),
        (FLOW, "sde", "0", "at least 1"),
        (FLOW, "sde", "10,20", "plain count"),
    ],
)
def test_bad_sampler_settings_are_refused_before_sampling(process, sampler, steps, advice):
    with pytest.raises(UserError, match=advice):
        check_sampler(process, sampler, steps)
    with pytest.raises(UserError, match=advice):
        denoising_steps(process, None, torch.zeros(1, 1), sampler, steps, None)


@pytest.mark.parametrize(
    "settings", [{"scale": float("nan")}, {"high": 750}, {"low": -0.1}, {"uncond_group_size": 0}, {"channels": 0}]
)
def test_bad_guidance_is_refused(settings):
    with pytest.raises(UserError, match="guidance"):
        Guidance(**settings)


@every_sampler
def test_samplers_reach_a_gaussian_from_its_exact_denoiser(sampler):
    process, mean, std = DIFFUSION if sampler in DIFFUSION_SAMPLERS else FLOW, 1.5, 0.5

    def denoise(x, time, fraction):
        assert fraction == (time / 1000 if process.learns_variance else time)
        if process.learns_variance:
            a, b = process.signal_scale[time], process.noise_scale[time]
        else:
            a, b = 1 - time, time
        pull = (x - a * mean) / ((a * std) ** 2 + b**2)
        noise, data = b * pull, mean + a * std**2 * pull
        return torch.cat([noise, torch.zeros_like(x)], dim=1) if process.learns_variance else noise - data

    torch.manual_seed(0)
    *_, samples = denoising_steps(process, denoise, torch.randn(100, 1, 100), sampler, "250", torch.randn_like)
    assert [samples.mean().item(), samples.std().item()] == pytest.approx([mean, std], abs=0.02)


@every_sampler
@pytest.mark.parametrize("device", ["cpu", "meta"])  # meta tensors hold no values, so reading one back would raise
def test_sampling_a_half_precision_network_keeps_a_float32_state(sampler, device):
    process = DIFFUSION if sampler in DIFFUSION_SAMPLERS else FLOW
    sizes = dict(input_size=2, patch_size=1, channels=1, width=8, depth=1, heads=1, num_classes=2, num_slots=2)
    network = GroupDiT(**sizes, learn_variance=process.learns_variance).to(device)
    guidance = Guidance(2.0, low=0.2, high=0.8, uncond_group_size=2)
    denoise = guided(network, torch.tensor([1, 1]), guidance, lambda rows, size: torch.arange(rows) % size, 2)
    x = torch.randn(2, 1, 2, 2, dtype=torch.bfloat16, device=device)
    with torch.autocast("cpu", torch.bfloat16):
        states = denoising_steps(process, denoise, x, sampler, "3", torch.randn_like)
        seen = [(state.dtype, state.shape, state.requires_grad, torch.is_grad_enabled()) for state in states]
    assert seen == [(torch.float32, x.shape, False, True)] * 3
