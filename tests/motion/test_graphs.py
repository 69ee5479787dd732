"""Steps of a fixed shape, recorded or compiled, give the frames of the plain guide."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import devices

from researchkit.motion.config import MotionConfig
from researchkit.motion.inference import MotionModel, describe
from researchkit.motion.model.network import random_denoiser
from researchkit.motion.model.sampling import FeatureStream, GuidedDenoiser, Sampler, StaticGuidedDenoiser
from researchkit.motion.model.schedule import TimestepSchedule
from researchkit.motion.model.skeleton import T_POSE

LONG = " ".join(f"word{number}" for number in range(40))  # more tokens than the first bucket holds


def random_model(channels=263):
    config = MotionConfig(text_encoder="words", band=3, representation="humanml3d263", fps=20, window_length=12)
    return MotionModel(describe(config, channels, 64, T_POSE), random_denoiser(channels))


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(["walk on", "", LONG]), min_size=1, max_size=6),
    st.builds(lambda band, pace: TimestepSchedule(band, band * pace), st.integers(1, 8), st.integers(1, 2)),
    st.sampled_from(["partial", "causal"]),
    st.sampled_from([1.0, 2.5]),
    st.sampled_from([8, 9, 15]),
    st.sampled_from([0, 2, 20]),
)
def test_fixed_shapes_change_nothing(texts, clock, attention, guidance, context, history):
    model, sampler = random_model(6), Sampler(clock, attention=attention, guidance=guidance, context=context)
    noise, clean = torch.randn(2, 6 * len(texts), 2, 6, generator=torch.Generator().manual_seed(0))
    results = []
    for kind in (GuidedDenoiser, StaticGuidedDenoiser):
        stream = FeatureStream(kind(model.network, model.encode, sampler))
        pieces = [
            stream.push((texts[n // 6], "stop"), frame, given=clean[n] if n < history else None)
            for n, frame in enumerate(noise)
        ]
        results.append(torch.cat([*pieces, stream.flush()], 1))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def motion_of(model, **options):
    history = np.random.default_rng(0).normal(size=(9, 263)).astype(np.float32)
    return model.predict(["walk", LONG, "sit down"], 0.8, history=history, churn=0.3, **options).features


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compiled", [False, True])
def test_replayed_graphs_give_the_motion_of_the_cpu(device, compiled):
    model = random_model()
    expected = motion_of(model)
    np.testing.assert_allclose(motion_of(model.to(device), compile=compiled), expected, atol=5e-3)
    stream = model.stream()
    stream.push("walk", 5), stream.push(LONG, 5)
    assert list(stream.source.frames.denoiser.graphs) == [32, 64]


@devices
def test_16_bits_are_kept_from_when_the_stream_was_made(device):
    model, noise = random_model(6).to(device), torch.randn(20, 1, 6, device=device)
    sampler = Sampler(TimestepSchedule(3, 3), guidance=1, context=12)

    def frames(guide):
        stream = FeatureStream(guide)
        return torch.cat([stream.push(("walk",), frame) for frame in noise], 1)

    exact = frames(GuidedDenoiser(model.network, model.encode, sampler))
    with torch.autocast(device, torch.bfloat16):
        guide = StaticGuidedDenoiser(model.network, model.encode, sampler, recorded=device == "cuda")
    assert 1e-4 < (frames(guide) - exact).norm() / exact.norm() < 0.03
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


@devices
def test_a_dropped_stream_frees_its_memory_at_once(device):
    stream = random_model().to(device).stream()
    stream.push("walk", 5)
    guide = weakref.ref(stream.source.frames.denoiser)
    gc.disable()
    try:
        del stream
        assert guide() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_compiled_stream_is_one_graph_for_each_length_of_text(monkeypatch):
    graphs, original = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda work, **how: original(work, backend=counting, fullgraph=True, **how)
    )
    model = random_model()
    for _ in range(2):
        np.testing.assert_allclose(motion_of(model, compile=True), motion_of(model), atol=1e-3)
    assert len(graphs) == 2
