import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close
from torch.utils.data import default_collate

from researchkit.core.errors import UserError
from researchkit.groupdiff.model.mar import (
    MAR,
    MAR_SIZES,
    draw_mask_count,
    draw_training_noise,
    plan_rounds,
    sample_mar,
    to_tokens,
)
from researchkit.groupdiff.model.sampling import sample_ddpm

TINY = dict(input_size=6, patch_size=2, channels=2, width=16, depth=1, heads=2, num_classes=3)
TINY |= dict(head_width=12, head_depth=2, class_copies=2, dropout=0.0)


def random_network(**changes):
    torch.manual_seed(0)
    network = MAR(**TINY | changes)
    for parameter in network.parameters():
        parameter.detach().normal_(std=0.2)
    return network


def batch_for(network, masked=7):
    rng = np.random.default_rng(0)
    draws = default_collate(
        [draw_training_noise(rng, network.tokens, network.token_size, masked) for _ in range(3)]
    )
    return {"x": torch.randn(3, *network.input_shape), "y": torch.tensor([0, 3, 2]), **draws}


def gradients(network, batch):
    network.zero_grad()
    torch.manual_seed(1)
    sum(network(**batch).values()).mean().backward()
    return {name: parameter.grad for name, parameter in network.named_parameters()}


def states_of(network, labels, seeds, **settings):
    rngs = [np.random.default_rng(seed) for seed in seeds]
    orders = torch.tensor(np.stack([rng.permutation(network.tokens) for rng in rngs]))

    def noise(shape):
        assert shape[0] == len(labels)
        return torch.tensor(np.stack([rng.standard_normal(shape[1:]) for rng in rngs]))

    settings = dict(rounds=3, steps="4", clip=2.0) | settings
    return orders, list(sample_mar(network, torch.tensor(labels), orders=orders, noise=noise, **settings))


@pytest.mark.parametrize(("name", "millions"), [("base", 208), ("large", 479), ("huge", 943)])
def test_published_sizes(name, millions):
    with torch.device("meta"):
        network = MAR(input_size=16, patch_size=1, channels=16, num_classes=1000, **MAR_SIZES[name]._asdict())
    assert np.ceil(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == millions


def test_mask_share_is_a_truncated_normal():
    rng = np.random.default_rng(0)
    shares = [draw_mask_count(rng, 10**6) / 10**6 for _ in range(4000)]
    assert stats.kstest(shares, stats.truncnorm(-1.2, 0, loc=1, scale=0.25).cdf).pvalue > 0.01


@pytest.mark.parametrize("masked", [1, 7, 9])
def test_an_image_has_the_same_loss_alone_and_every_parameter_a_gradient(masked):
    network = random_network()
    batch = batch_for(network, masked)
    alone = network(**{key: value[1:2] for key, value in batch.items()})
    assert_close(alone, {name: term[1:2] for name, term in network(**batch).items()})
    assert all(
        gradient is not None and gradient.isfinite().all() for gradient in gradients(network, batch).values()
    )


def test_checkpointing_keeps_gradients_under_dropout():
    network = random_network(dropout=0.1)
    batch = batch_for(network)
    expected = gradients(network, batch)
    network.set_grad_checkpointing()
    assert_close(gradients(network, batch), expected)


def test_compiles_as_one_graph():
    network = random_network()
    batch = batch_for(network)
    assert_close(torch.compile(network, backend="eager", fullgraph=True)(**batch), network(**batch))


def test_losses_stay_float32_under_autocast():
    network = random_network()
    batch = batch_for(network)
    with torch.autocast("cpu", torch.bfloat16):
        mse = network(**batch)["mse"]
    assert_close(mse, network(**batch)["mse"], atol=0.02, rtol=0.02)


def test_reset_after_to_empty_sets_every_tensor():
    fresh = MAR(**TINY)
    with torch.device("meta"):
        empty = MAR(**TINY).to_empty(device="cpu")
    for tensor in (*empty.parameters(), *empty.buffers()):
        tensor.detach().fill_(torch.nan)
    empty.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in empty.parameters())
    assert_close(dict(empty.named_buffers()), dict(fresh.named_buffers()))


@given(st.integers(1, 300), st.integers(1, 400))
def test_rounds_draw_every_token_once(tokens, rounds):
    plan = plan_rounds(tokens, rounds)
    assert len(plan) == min(tokens, rounds) and all(start < stop for start, stop, _ in plan)
    assert [place for start, stop, _ in plan[::-1] for place in range(start, stop)] == list(range(tokens))


@pytest.mark.parametrize(("guidance", "temperature"), [(1.0, 1.0), (3.0, 0.7)])
def test_sampler_equals_a_plain_loop_over_the_image_sampler(guidance, temperature):
    network, label = random_network().eval(), torch.tensor([1])
    steps = "3,1"  # starts half-way, where an untrained head does not explode and hide small errors
    (order,), states = states_of(
        network, [1], [5], steps=steps, guidance=guidance, temperature=temperature, clip=None
    )
    rng, size = np.random.default_rng(5), network.token_size
    rng.permutation(network.tokens)
    tokens = torch.zeros(1, network.tokens, size)
    for (start, stop, scale), state in zip(plan_rounds(network.tokens, 3, guidance), states, strict=True):
        new, visible = order[start:stop], order[None, stop:].sort().values
        z = [network.decode(network.encode(tokens, y, visible), visible)[0, new] for y in (label, label + 2)]

        def denoise(x, time, _, z=z, scale=scale):
            cond, uncond = (network.diffloss.net(x, torch.full((len(x),), time), branch) for branch in z)
            return torch.cat([(uncond + scale * (cond - uncond))[:, :size], cond[:, size:]], dim=1)

        first, *rest = torch.tensor(rng.standard_normal((4, len(new), size))).float()
        process = network.diffloss.process.respaced(steps)
        *_, tokens[0, new] = sample_ddpm(process, denoise, first, lambda _, rest=rest: temperature * rest.pop(0))
        assert_close(to_tokens(state, 2), tokens, atol=1e-4, rtol=1e-4)


def test_temperature_scales_the_step_noise_alone():
    head, z, noise = random_network().diffloss, torch.randn(5, 16), torch.randn(4, 5, 8)
    process, cooled = head.process.respaced("4"), torch.cat([noise[:1], 0.5 * noise[1:]])
    sample = head.sample(process, z, noise, temperature=0.5, clip=3.0)
    assert_close(sample, head.sample(process, z, cooled, clip=3.0))
    assert not torch.allclose(sample, head.sample(process, z, noise, clip=3.0))


def test_a_sample_depends_on_neither_its_batch_nor_the_training_mode():
    network = random_network(dropout=0.5)
    _, together = states_of(network, [0, 2, 1], [7, 8, 9], guidance=2.0)
    _, alone = states_of(copy.deepcopy(network).eval(), [2], [8], guidance=2.0)
    assert network.training and torch.is_grad_enabled() and not together[-1].requires_grad
    assert_close([state[1:2] for state in together], alone, atol=1e-3, rtol=0)
    assert together[-1].abs().max() <= 2


@pytest.mark.parametrize(
    "setting",
    [{"rounds": 0}, {"steps": "1"}, {"steps": "x"}, {"guidance": np.nan}, {"temperature": -1}, {"clip": 0}],
)
def test_bad_settings_are_refused_before_sampling(setting):
    with pytest.raises(UserError):
        sample_mar(random_network(), torch.tensor([0]), orders=torch.arange(9)[None], noise=torch.randn, **setting)
