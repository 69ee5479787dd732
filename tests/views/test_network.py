import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import devices
from torch.nn import functional as F

import researchkit as rk
from researchkit.views.discs import disc_clip
from researchkit.views.model import blocks as attention
from researchkit.views.model.blocks import across_views, view_rule, visible_inputs, within_windows
from researchkit.views.model.cameras import Cameras
from researchkit.views.objective import reconstruct

CPU = torch.device("cpu")


def window_mask(height, width):
    def axis(n):
        return np.array([[n <= 7 or abs(min(max(i, 3), n - 4) - k) <= 3 for k in range(n)] for i in range(n)])

    return torch.tensor(np.kron(axis(height), axis(width)))


def view_mask(inputs, targets, tokens, next_frame):
    mask = np.eye(inputs + targets, dtype=bool)
    mask[:inputs, :inputs] |= np.tri(inputs, dtype=bool)
    for target in range(targets):
        mask[inputs + target, : target + 1 if next_frame else inputs] = True
    return torch.tensor(np.kron(mask, np.ones((tokens, tokens), bool)))


def masked(mask, q, k, v):
    """Plain attention over the last axes but heads and channels; views are merged if the mask spans them."""
    flat = [x if mask.shape[1] == k.shape[2] else x.flatten(1, 2)[:, None] for x in (q, k, v)]
    scores = torch.einsum("bvqhc,bvkhc->bvhqk", *flat[:2]).masked_fill(~mask.to(q.device), -torch.inf)
    return torch.einsum("bvhqk,bvkhc->bvqhc", scores.softmax(-1), flat[2]).reshape(q.shape)


def assert_attends(attend, mask, views, tokens, queried=None, device=CPU, backward=True):
    torch.manual_seed(0)
    qkv = (torch.randn(3, 2, views, tokens, 2, 64, device=device) / 2).requires_grad_(backward)
    q, k, v = qkv[0, :, -(queried or views) :], qkv[1], qkv[2]
    ours, theirs = attend(q, k, v), masked(mask, q, k, v)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
    if backward:
        pull = torch.randn_like(ours)
        gradients = [torch.autograd.grad(result, qkv, pull, retain_graph=True)[0] for result in (ours, theirs)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@settings(max_examples=25)
@given(st.integers(1, 26), st.integers(1, 19))
def test_tiled_windows_equal_a_dense_mask(height, width):
    assert_attends(within_windows(height, width, CPU, False), window_mask(height, width), 1, height * width)


@settings(max_examples=25)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 6), st.booleans(), st.booleans())
def test_view_by_view_equals_a_dense_mask(inputs, targets, tokens, next_frame, only_targets):
    views, queried = inputs + targets, targets if only_targets else inputs + targets
    attend = across_views(visible_inputs(inputs, targets, next_frame)[-queried:], views, tokens, CPU, False)
    assert_attends(
        attend, view_mask(inputs, targets, tokens, next_frame)[-queried * tokens :], views, tokens, queried
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "where",
    ["eager", pytest.param("compiled", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_flex_attention_equals_a_dense_mask(where, monkeypatch):
    """Only a compiled kernel skips blocks, and only on CUDA is there a backward pass."""
    if where == "compiled":
        monkeypatch.setattr(attention, "flex_attention", attention._compiled_flex())
    how = {"device": torch.device("cuda" if where == "cuda" else "cpu"), "backward": where == "cuda"}
    assert_attends(within_windows(22, 13, how["device"], True), window_mask(22, 13), 2, 22 * 13, **how)
    for next_frame, queried in [(True, 6), (False, 3)]:
        attend = across_views(visible_inputs(3, 3, next_frame)[-queried:], 6, 65, how["device"], True)
        assert_attends(attend, view_mask(3, 3, 65, next_frame)[-queried * 65 :], 6, 65, queried, **how)


@pytest.mark.slow
@devices
@pytest.mark.parametrize("masks", ["given", "made in the graph"])
def test_flex_attention_compiles_into_its_caller(device, masks):
    """A compiled block is given its patterns, and a network that is compiled whole makes them."""
    how = {"device": torch.device(device), "backward": device == "cuda"}
    patterns = [
        (partial(within_windows, 22, 13), window_mask(22, 13), 2, 22 * 13),
        (partial(across_views, visible_inputs(3, 3, True), 6, 65), view_mask(3, 3, 65, True), 6, 65),
    ]

    def attend(pattern, q, k, v):
        return (pattern if masks == "given" else pattern(q.device, True))(q, k, v)

    for make, *expected in patterns:
        torch.compiler.reset()
        pattern = make(how["device"], True) if masks == "given" else make
        assert_attends(partial(torch.compile(attend, fullgraph=True), pattern), *expected, **how)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8), st.integers(0, 3))
def test_the_rule_gives_any_view_its_own_count(sees, earlier):
    views = len(sees) + earlier
    found = view_rule(tuple(sees), views, 1)(torch.arange(len(sees))[:, None], torch.arange(views))
    assert found.tolist() == [
        [key < count or key == earlier + view for key in range(views)] for view, count in enumerate(sees)
    ]


def test_block_masks_are_kept_and_list_exactly_the_blocks_in_use():
    sees = visible_inputs(5, 5, True)
    assert across_views(sees, 10, 257, CPU, True) is across_views(sees, 10, 257, CPU, True)
    blocks = attention.block_mask(view_rule(sees, 10, 257), 2570, 2570, CPU).to_dense()[0]
    assert torch.equal(
        blocks.bool(), F.max_pool2d(view_mask(5, 5, 257, True)[None].float(), 128, ceil_mode=True).bool()
    )


def test_the_portable_paths_compute_few_forbidden_scores(monkeypatch):
    scores, plain = [], F.scaled_dot_product_attention

    def counting(q, k, *arguments, **options):
        scores.append(q.shape[:-1].numel() * k.shape[-2])
        return plain(q, k, *arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    across_views(visible_inputs(5, 5, True), 10, 17, CPU, False)(*torch.zeros(3, 1, 10, 17, 1, 64))
    assert sum(scores) == view_mask(5, 5, 17, True).sum()
    within_windows(64, 64, CPU, False)(*torch.zeros(3, 1, 1, 64 * 64, 1, 64))
    assert scores[-1] == 64 * 64 * 14 * 14


@pytest.fixture
def clip():
    return torch.rand(1, 5, 16, 40, 3, generator=torch.Generator().manual_seed(1)) * 2 - 1


class Pinned:
    """The network with its first pass answered in advance, so that it passes no pixel on."""

    def __init__(self, network, cameras, state):
        self.network, self.estimate = network, lambda frames: (cameras, state)

    def __call__(self, *arguments):
        return self.network(*arguments)


@pytest.mark.parametrize("inputs", [None, 1, 2, 4])
@torch.no_grad()
def test_what_reaches_each_target(shaken, clip, inputs):
    cameras, state = shaken.network.estimate(clip)

    def paint(frames=clip, cameras=cameras, state=state):
        return reconstruct(Pinned(shaken.network, cameras, state), frames, inputs, torch.ones(1, 5))[0]

    usual, targets = paint(), range(inputs or 1, 5)

    def moved(other):
        return [
            target
            for target, one, two in zip(targets, usual[0], other[0], strict=True)
            if not torch.equal(one, two)
        ]

    for frame in range(5):
        here = (torch.arange(5) == frame)[None, :, None]
        readers = [target for target in targets if frame < (inputs or target)]
        itself = [frame] * (frame in targets)
        assert moved(paint(frames=torch.where(here[..., None, None], -clip, clip))) == readers
        assert moved(paint(cameras=Cameras(cameras.R, cameras.t + here, cameras.f))) == itself + readers
        assert moved(paint(state=state + here)) == itself


@pytest.mark.parametrize("inputs", [1, 4])
@pytest.mark.parametrize("chunk", [1, 3, 7])
@torch.no_grad()
def test_cached_rendering_equals_uncached(shaken, inputs, chunk):
    frames = torch.randn(2, inputs + 7, 16, 40, 3, generator=torch.Generator().manual_seed(2))
    network = shaken.network
    cameras, state = network.estimate(frames)
    cache = network.prefill(frames[:, :inputs], cameras[:, :inputs])
    parts = [slice(start, start + chunk) for start in range(inputs, inputs + 7, chunk)]
    cached = torch.cat([network.render(cache, cameras[:, part], state[:, part]) for part in parts], 1)
    torch.testing.assert_close(cached, network(frames[:, :inputs], cameras, state[:, inputs:]), atol=2e-5, rtol=0)


def test_discarded_work_is_never_done(shaken, clip):
    network, calls = copy.deepcopy(shaken.network), []
    for layer in (network.backbone.mid_level[-1].ff, network.backbone.up_levels[0][0].ff):
        layer.register_forward_hook(lambda _, given, result: calls.append(tuple(result.shape[1:3])))
    reconstruct(network, clip, 3)
    assert calls == [(5, 1), (2, 2 * 5 + 1), (2, 4 * 10)]  # five registers; then the two targets only


def test_a_negative_attention_scale_is_harmless(shaken, clip):
    network = copy.deepcopy(shaken.network)
    network.backbone.mid_level[0].global_attn.scale.data.fill_(-1)
    assert reconstruct(network, clip)[0].isfinite().all()


@torch.no_grad()
def test_float32_cameras_paint_the_same(shaken, clip):
    cameras, _ = shaken.network.estimate(clip)
    single = shaken.network(clip[:, :3], cameras.map(torch.Tensor.float))
    torch.testing.assert_close(single, shaken.network(clip[:, :3], cameras), atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gpu_agrees_with_the_cpu(shaken, clip, device):
    gradients = []
    for place in ("cpu", device):
        network = copy.deepcopy(shaken.network).to(place)
        reconstruct(network, clip.to(place), None, torch.ones(1, 5, device=place))[0].square().mean().backward()
        gradients.append({name: weight.grad.cpu() for name, weight in network.named_parameters()})
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


@pytest.mark.slow
def test_xs_takes_real_steps():
    rng = np.random.default_rng(0)
    clips = [disc_clip(rng, rng.uniform(-20, 20, (6, 2)), 128)]
    settings = {"batch_size": 1, "warmup_steps": 0, "jitter": "none", "image_size": 64}
    learn = rk.learner("views", preset="XS", dataset={"train": clips, "val": clips}, **settings)
    assert sum(weight.numel() for weight in learn.model.parameters()) == 59_213_361
    before = learn.validate()["val/loss"]
    learn.fit(2)
    assert learn.validate()["val/loss"] < before
    assert learn.model.network.intrinsics_head.out_proj.weight.any()
