"""Packing, caching and batching are shortcuts; each must give what the long way gives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import researchkit as rk
from researchkit.core.errors import UserError
from researchkit.motion.config import MotionConfig, SamplingOptions
from researchkit.motion.inference import MotionModel, describe
from researchkit.motion.model.network import frame_mask, random_denoiser
from researchkit.motion.model.sampling import FeatureStream, GuidedDenoiser, Sampler, sample
from researchkit.motion.model.schedule import Flow, TimestepSchedule, band_at, draw_clocks, pack
from researchkit.motion.model.skeleton import T_POSE
from researchkit.motion.objective import MotionObjective

NOISES, PREDICTIONS = ["linear", "exponential", "exponential_rev", "diffusion"], ["vel", "x0", "eps"]


def random_model(channels=263, **changes):
    config = MotionConfig(text_encoder="words", band=3, representation="humanml3d263", fps=20).updated(changes)
    network = random_denoiser(
        channels,
        path_channels=3 * config.follow_path,
        spatial_shape=config.spatial_shape,
        rope_split=config.rope_split,
    )
    return MotionModel(describe(config, channels, 64, T_POSE), network)


MODEL = random_model(6)
MODELS = st.sampled_from([MODEL, random_model(6, spatial_shape=(2, 3), rope_split=(2, 1, 1))])


@settings(max_examples=20)
@given(
    st.integers(1, 16),
    st.integers(1, 5),
    st.integers(1, 5),
    st.sampled_from(PREDICTIONS),
    st.integers(0, 99),
    MODELS,
    st.booleans(),
)
def test_packed_windows_give_the_loss_of_separate_passes(
    frames, band, windows, prediction, seed, model, cross_rope
):
    rng, flow = np.random.default_rng(seed), Flow("linear", prediction)
    clean, noise = torch.tensor(rng.normal(size=(2, frames, 6))).float()
    clocks, sentence = draw_clocks(frames, band, windows, rng), torch.tensor(np.sort(rng.integers(2, size=frames)))
    text, errors = model.network.read(model.text_of([["walk on", "stop"]])), []
    for clock in clocks:
        start, end = band_at(clock, frames, band)
        numbers = torch.arange(end)
        levels = (clock - numbers / band).clamp(0, 1).float()
        levels[:start] = 1
        x, mask = (
            flow.noised(clean[:end], noise[:end], levels[:, None]),
            frame_mask("partial", numbers, numbers, start),
        )
        ages = numbers - sentence[:end] * (sentence == 0).sum()
        more = {"ages": ages[None]} if cross_rope else {}
        out = model.network(x[None], levels[None], numbers[None], mask[None], text, sentence[None, :end], **more)[0]
        errors.append((out - flow.target(clean[:end], noise[:end], levels[:, None]))[start:])
    clips = {name: torch.tensor(value)[None] for name, value in pack(frames, band, clocks)._asdict().items()}
    clips |= {"features": clean[None], "noise": noise[None], "sentence": sentence[None], "weight": torch.ones(1)}
    clips |= {"levels": clips["levels"].float(), "texts": [["walk on", "stop"]]}
    packed = MotionObjective(model, MotionConfig(prediction=prediction, cross_rope=cross_rope))({"samples": clips})[
        "denoising"
    ].total
    torch.testing.assert_close(packed, torch.cat(errors).square().mean())


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["walk on", "stop", ""]), min_size=1, max_size=10),
    st.builds(lambda band, pace: TimestepSchedule(band, band * pace), st.integers(1, 4), st.integers(1, 2)),
    st.builds(Flow, st.sampled_from(NOISES), st.sampled_from(PREDICTIONS)),
    st.sampled_from(["partial", "causal", "full"]),
    st.sampled_from([1.0, 2.5]),
    st.sampled_from([0.0, 0.5]),
    MODELS,
    st.booleans(),
)
def test_cached_streaming_equals_offline_sampling(
    prompts, clock, flow, attention, guidance, churn, model, cross_rope
):
    def kicks(step, count):
        return torch.randn(count, 6, generator=torch.Generator().manual_seed(step))

    sampler, noise = (
        Sampler(clock, flow, attention, guidance, None, 10, churn, cross_rope),
        kicks(999, len(prompts)),
    )
    stream = FeatureStream(GuidedDenoiser(model.network, model.encode, sampler), lambda *key: kicks(*key)[None])
    out = [stream.push((text,), frame[None]) for text, frame in zip(prompts, noise, strict=True)]
    assert sum(piece.shape[1] for piece in out) == max(len(prompts) - clock.band + 1, 0)
    expected = sample(model.network, model.encode, sampler, prompts, noise, kicks=kicks)
    torch.testing.assert_close(torch.cat([*out, stream.flush()], 1)[0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("churn", [0.0, 1.0])
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("noise_type", NOISES)
def test_the_exact_predictor_of_a_gaussian_samples_that_gaussian(noise_type, prediction, churn):
    flow, steps, one, zero = Flow(noise_type, prediction), 400, torch.ones(1), torch.zeros(1)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4000, 1, generator=generator)
    for step in range(steps):
        level = torch.tensor([step / steps])
        alpha, beta = flow.noised(one, zero, level), flow.noised(zero, one, level)
        scaled = (x - alpha * 0.5) / (alpha**2 * 0.7**2 + beta**2)
        predicted = flow.target(0.5 + alpha * 0.7**2 * scaled, beta * scaled, level)
        x = flow.step(
            x, predicted, level, steps, churn, torch.randn(x.shape, generator=generator) if churn else None
        )
    assert abs(x.mean() - 0.5) < 0.08 and abs(x.std() - 0.7) < 0.08


def test_a_clip_does_not_depend_on_its_neighbours():
    model, options = random_model(), SamplingOptions(churn=0.3)
    own, other = ["walk"] * 3 + ["sit down slowly"] * 4, ["a much longer sentence than that", "x"] * 3 + ["y"]
    together = model.generate([other, own, own], [5, 7, 8], options)
    np.testing.assert_allclose(together[1], model.generate([own], [7], options)[0], atol=1e-4)
    assert np.abs(together[1] - together[2]).mean() > 0.1


def test_a_stream_in_any_pieces_is_the_predicted_motion():
    model = random_model()
    stream = model.stream(seed=3, smoothing=0.3)
    pieces = [stream.push("walk", 1), stream.push("walk", 9), stream.push("sit", 4), stream.flush()]
    assert [len(piece) for piece in pieces] == [0, 8, 4, 2]
    whole = model.predict(["walk", "sit"], [0.5, 0.2], seed=3, smoothing=0.3).joints
    np.testing.assert_allclose(np.concatenate(pieces), whole, atol=1e-4)
    with pytest.raises(UserError, match="flushed"):
        stream.push("walk")


def test_history_is_kept_and_matters():
    model, history = random_model(), np.random.default_rng(0).normal(size=(2, 5, 263)).astype(np.float32)
    first, second = (model.predict("walk", 0.2, history=one).features for one in history)
    np.testing.assert_allclose(first[:5], history[0], atol=1e-6)
    assert len(first) == 9 and np.abs(first[5:] - second[5:]).max() > 1e-3


def test_a_path_is_followed_exactly():
    model, path = random_model(follow_path=True), np.linspace([0, 0, 0], [0.02, 0, 0.1], 8)
    np.testing.assert_allclose(model.predict("walk", 0.4, path).features[:, :3], path, atol=1e-6)
    with pytest.raises(UserError, match="follows a path"):
        model.predict("walk", 0.4)


@pytest.mark.parametrize("end", [[0, 0, 2], [2, 0, 0]], ids=["forward", "sideways"])
def test_positions_are_not_taken_for_steps(end):
    model, line = random_model(follow_path=True), np.linspace([0, 0, 0], end, 80)
    with pytest.raises(UserError, match="not positions"):
        model.predict("walk", 4, line)
    stream = model.stream()
    with pytest.raises(UserError, match="not positions"):
        for step in line:
            stream.push("walk", path=step)


def test_a_path_is_held_against_the_speeds_that_the_model_knows():
    model = random_model(follow_path=True)
    model.mean[:3], model.std[:3] = torch.tensor([0, 0, 0.06]), 0.02  # it has seen walks of 1.2 m/s
    assert len(model.predict("run", 1, np.tile([0, 0, 0.19], (20, 1))).features) == 20
    with pytest.raises(UserError, match="not positions"):
        model.predict("walk", 4, np.linspace([0, 0, 0], [0, 0, 0.5], 80))


def test_a_motion_past_the_limit_is_refused():
    model = random_model()
    for attempt in (lambda: model.predict(["walk", "run"], 30_000), lambda: model.stream().push("walk", 10**7)):
        with pytest.raises(UserError, match="over the limit of 1,000,000 frames"):
            attempt()


def test_what_a_stream_holds_is_bounded(run):
    def held():
        frames = stream.source.frames
        return frames.x.numel(), len(frames.prompts), sum(cache.held.numel() for cache in frames.denoiser.caches)

    stream, sizes = rk.load(run, device="cpu").stream(), []
    for number in range(1100):  # past frame 1,024, where the original's positions wrap round
        assert np.isfinite(stream.push(f"sentence {number // 7}")).all()
        sizes.append(held())
    assert np.array_equal(np.max(sizes[:100], 0), np.max(sizes[1000:], 0))


@pytest.mark.parametrize("noise_type", NOISES[1:])
def test_a_path_follows_its_constants(noise_type):
    flow, level = Flow(noise_type, "vel", 3.0, (0.5, 8.0)), torch.tensor([0.3, 0.6], dtype=torch.float64)
    table = torch.linspace(0.5 / 10_000, 8 / 10_000, 10_000, dtype=torch.float64)
    alpha = {
        "exponential": (-3 * (1 - level)).exp(),
        "exponential_rev": 1 - (-3 * level).exp(),
        "diffusion": (1 - table).cumprod(0).sqrt()[[6999, 3999]],
    }
    at, later = flow.at(level), flow.at(level + 1e-7)
    torch.testing.assert_close(at.alpha, alpha[noise_type], atol=1e-3, rtol=0)
    slopes = torch.stack([later.alpha - at.alpha, later.beta - at.beta]) / 1e-7
    torch.testing.assert_close(torch.stack([at.d_alpha, at.d_beta]), slopes, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change", [{"cross_rope": True}, {"rope_split": (1, 1, 0)}, {"noise_rate": 2}, {"extra_frames": 2}]
)
def test_a_stored_setting_reaches_the_sampler(change):
    plain, changed = (
        random_model(6, noise_type="exponential", prediction="x0", **own).generate(
            [["walk on"] * 6], [0], SamplingOptions()
        )
        for own in ({}, change)
    )
    assert plain.shape == changed.shape and np.abs(plain - changed).max() > 1e-3
