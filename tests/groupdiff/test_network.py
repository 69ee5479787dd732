"""GroupDiT and the conversion of its weights."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from researchkit.core.errors import UserError
from researchkit.groupdiff.model.network import SIZES, GroupDiT, draw_slots
from researchkit.groupdiff.original.weights import convert_weights, load_network, read_architecture

TINY = dict(
    input_size=4,
    patch_size=2,
    channels=3,
    width=16,
    depth=2,
    heads=2,
    num_classes=5,
    num_slots=4,
    learn_variance=True,
)
IMAGENET = dict(input_size=32, patch_size=2, channels=4, num_classes=1000, num_slots=4)
VARIANTS = [{}, {"qk_norm": True, "sequence_length": 5, "learn_variance": False}]
MIXED = ((4, 4), (2, 1))


def random_network(**changes):
    torch.manual_seed(0)
    network = GroupDiT(**TINY | changes)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return network


def inputs_for(network, rows):
    x = torch.randn(rows, *network.input_shape)
    return x, torch.randint(1000, (rows,)), torch.randint(6, (rows,)), torch.randint(4, (rows,))


def gradients(network, output):
    return torch.autograd.grad(output.float().square().mean(), list(network.parameters()))


@pytest.mark.parametrize(
    ("size", "learn_variance", "count"),
    [
        ("small", False, 39_261_200),
        ("base", True, 130_318_880),
        ("base", False, 130_306_576),
        ("large", True, 457_844_768),
        ("large", False, 457_828_368),
        ("xl", True, 674_839_328),
        ("xl", False, 674_820_880),
        ("huge", True, 950_929_952),
    ],
)
def test_parameter_counts(size, learn_variance, count):
    with torch.device("meta"):
        network = GroupDiT(**IMAGENET, **SIZES[size]._asdict(), learn_variance=learn_variance)
    assert sum(parameter.numel() for parameter in network.parameters()) == count
    assert all(tensor.is_meta for tensor in network.state_dict().values())
    assert read_architecture(network.state_dict())["heads"] == SIZES[size].heads


def test_initialisation():
    torch.manual_seed(0)
    for key, value in GroupDiT(**TINY | {"width": 128}).named_parameters():
        if key.endswith("bias") or "adaLN" in key or key.startswith("final_layer"):
            assert not value.any(), key
        elif "embedding_table" in key or key.startswith("t_embedder"):
            assert value.std().item() == pytest.approx(0.02, rel=0.1), key
        else:
            assert value.abs().max().item() == pytest.approx((6 / sum(value.flatten(1).shape)) ** 0.5, rel=0.01), (
                key
            )


@pytest.mark.parametrize("variant", VARIANTS)
def test_reset_fills_a_network_built_on_the_meta_device(variant):
    with torch.device("meta"):
        late = GroupDiT(**TINY | variant)
    for tensor in late.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    direct = GroupDiT(**TINY | variant)
    for network in (late, direct):
        torch.manual_seed(0)
        network.reset_parameters()
    assert_close(late.state_dict(), direct.state_dict(), atol=0, rtol=0)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4)), min_size=1, max_size=4), st.sampled_from(VARIANTS))
def test_mixed_runs_equal_separate_passes(layout, variant):
    network, runs = random_network(**variant), [(count * size, size) for count, size in layout]
    rows = [count for count, _ in runs]
    inputs = inputs_for(network, sum(rows))
    pieces = zip(*(tensor.split(rows) for tensor in inputs), [size for _, size in runs], strict=True)
    together, apart = network(*inputs, runs), torch.cat([network(*piece) for piece in pieces])
    assert_close(together, apart)
    assert_close(gradients(network, together), gradients(network, apart))


@given(st.permutations(range(4)))
def test_the_order_of_a_group_does_not_matter(order):
    network = random_network()
    inputs = inputs_for(network, 4)
    assert_close(network(*(tensor[order] for tensor in inputs), 4), network(*inputs, 4)[order])


def test_a_sequence_is_an_image_of_single_pixel_patches():
    image, sequence = random_network(patch_size=1), random_network(sequence_length=16)
    sequence.pos_embed.copy_(image.pos_embed)
    x, *rest = inputs_for(image, 4)
    assert_close(sequence(x.flatten(2), *rest, 2), image(x, *rest, 2).flatten(2))


def test_qk_norm_ignores_the_size_of_queries_and_keys():
    network = random_network(qk_norm=True)
    inputs = inputs_for(network, 4)
    before = network(*inputs, 2)
    for parameter in network.blocks[0].attn.qkv.parameters():
        parameter.data[: 2 * TINY["width"]] *= 10
    assert_close(network(*inputs, 2), before, atol=1e-4, rtol=1e-4)


def test_checkpointing_recomputes_and_keeps_the_gradients():
    network, calls = random_network(), []
    inputs = inputs_for(network, 6)
    plain = gradients(network, network(*inputs, MIXED))
    network.blocks[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))
    network.set_grad_checkpointing()
    assert_close(gradients(network, network(*inputs, MIXED)), plain, atol=0, rtol=0)
    assert len(calls) == 2


@pytest.mark.parametrize(("variant", "recompute"), [(VARIANTS[0], False), (VARIANTS[1], True)])
@pytest.mark.slow
def test_compiles_to_one_graph_as_the_layout_changes(variant, recompute):
    torch.compiler.reset()
    network = random_network(**variant, depth=1)
    network.set_grad_checkpointing(recompute)
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    for rows, groups in [(6, MIXED), (11, ((8, 4), (3, 1))), (4, 2), (6, 3)]:
        inputs = inputs_for(network, rows)
        assert_close(gradients(network, compiled(*inputs, groups)), gradients(network, network(*inputs, groups)))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_autocast_stays_near_float32(variant, dtype, tolerance):
    network = random_network(**variant)
    inputs = inputs_for(network, 6)
    exact = network(*inputs, MIXED)
    with torch.autocast("cpu", dtype):
        rounded = network(*inputs, MIXED)
    assert rounded.dtype == dtype
    assert (rounded - exact).norm() < tolerance * exact.norm()
    assert all(gradient.isfinite().all() for gradient in gradients(network, rounded))


@pytest.mark.parametrize("groups", [4, 0, ((4, 4),), ((3, 2), (3, 1)), ((8, 1), (-2, 1))])
def test_groups_that_do_not_fit_are_refused(groups):
    network = random_network()
    with pytest.raises(UserError, match="images"):
        network(*inputs_for(network, 6), groups)


@pytest.mark.parametrize("changes", [{"heads": 3}, {"heads": 0}, {"width": 18}, {"patch_size": 3}])
def test_impossible_sizes_are_refused(changes):
    with pytest.raises(UserError, match="multiple"):
        GroupDiT(**TINY | changes)


def test_an_input_of_another_size_is_refused():
    network = random_network()
    with pytest.raises(UserError, match=r"\(3, 4, 4\), not \(3, 5, 5\)"):
        network(torch.zeros(2, 3, 5, 5), *inputs_for(network, 2)[1:])


@given(st.integers(0, 2**32), st.integers(1, 8), st.integers(0, 8))
def test_slots_are_distinct_and_in_range(seed, size, spare):
    slots = draw_slots(np.random.default_rng(seed), size, size + spare)
    assert slots.dtype == np.int64
    assert len(slots) == len(set(slots) & set(range(size + spare))) == size


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_network_is_rebuilt_from_its_weights(variant):
    network = random_network(**variant)
    wrapped = {f"module._orig_mod.denoiser.{key}": value for key, value in network.state_dict().items()}
    inputs = inputs_for(network, 4)
    assert_close(load_network(convert_weights(wrapped, "groupdiff"), heads=2)(*inputs, 2), network(*inputs, 2))


def test_weights_that_do_not_fit_are_refused_by_name():
    weights, bias = random_network().state_dict(), "blocks.1.mlp.fc1.bias"
    for damaged in (
        {key: value for key, value in weights.items() if key != bias},
        weights | {bias: torch.zeros(3)},
    ):
        with pytest.raises(UserError, match=bias):
            load_network(damaged, heads=2)
    with pytest.raises(UserError, match="projector"):
        load_network(weights | {"projector.weight": torch.zeros(3)}, heads=2)
    with pytest.raises(UserError, match="number of attention heads"):
        load_network(weights)
    with pytest.raises(UserError, match="use source 'groupdiff'"):
        convert_weights(weights, "sit")
