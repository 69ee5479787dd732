"""The recipes' own batch plans, cameras and rotations, over many shapes."""

from collections import Counter

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from researchkit.encoder.data.feed import MixedPass, MixedPlan, Stream
from researchkit.engine.plans import Shuffled
from researchkit.groupdiff.data.groups import ByClass, EpochPlan, GroupedPass
from researchkit.motion.model.skeleton import from_6d, resample, shortest_arc, to_6d
from researchkit.views.model.cameras import cameras_from, pluecker_rays

few, seeds = settings(max_examples=30), st.integers(0, 2**32)
labels = st.lists(st.integers(0, 3), min_size=1, max_size=40).map(np.array)


def rows_of(plan):
    return [int(index) for rows in plan.values() for index in rows.indices]


@few
@given(labels, st.integers(2, 4), st.integers(0, 3), st.integers(1, 4), seeds, st.integers(0, 10**6))
def test_an_epoch_of_groups_is_full_and_even_and_needs_no_replay(labels, size, groups, singles, seed, epoch):
    def made():
        return EpochPlan(len(labels), size * groups + singles, size, groups, seed, [ByClass(labels)])

    plan = made()
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    batches = [rows_of(plan(step)) for step in steps]
    assert {len(batch) for batch in batches} == {plan.batch_size}
    assert max(Counter(sum(batches, [])).values()) == -(-plan.batch_size // len(labels))
    assert rows_of(made()(steps[-1])) == batches[-1]


@few
@given(labels, st.integers(1, 12), st.integers(2, 4))
def test_validation_sees_each_image_once_in_as_many_groups_as_its_class_allows(labels, batch_size, size):
    whole = GroupedPass(labels, batch_size, size)
    plans = [whole(step) for step in range(whole.steps_per_epoch)]
    assert sorted(sum(map(rows_of, plans), [])) == list(range(len(labels)))
    groups = [group for plan in plans if "groups" in plan for group in plan["groups"].indices.reshape(-1, size)]
    assert all(len(set(labels[group])) == 1 for group in groups)
    assert len(groups) == (np.bincount(labels) // size).sum()


@few
@given(st.integers(1, 20), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.floats(0, 0.6), seeds)
def test_a_stream_of_clips_goes_through_all_before_it_repeats_one(samples, rows, codec_ratio, seed):
    plan = MixedPlan({"clips": Stream(Shuffled(samples, 1, seed), samples, rows, True)}, codec_ratio, 0.4, seed)
    seen = Counter(dict.fromkeys(range(samples), 0))
    for step in range(12):
        parts = plan(step)
        seen.update(batch := rows_of(parts))
        assert len(batch) == rows[step % len(rows)] and max(seen.values()) - min(seen.values()) <= 1
        assert (
            abs(len(parts["clips/codec"].indices if "clips/codec" in parts else []) - codec_ratio * len(batch)) <= 1
        )


@few
@given(st.dictionaries(st.sampled_from("abc"), st.integers(0, 20)), st.integers(1, 9))
def test_a_pass_over_several_sets_sees_each_sample_once(samples, batch_size):
    whole = MixedPass(samples, batch_size)
    seen = [
        (part, n) for step in range(whole.steps_per_epoch) for part, own in whole(step).items() for n in own.indices
    ]
    assert sorted(seen) == sorted((part, n) for part, count in samples.items() for n in range(count))


@few
@given(seeds, st.integers(2, 5), st.integers(2, 5))
def test_cameras_compose_as_matrices_and_rays_pass_through_their_pixels(seed, height, width):
    rng = np.random.default_rng(seed)
    camera, origin = (cameras_from(torch.tensor(rng.normal(size=6)), torch.tensor(rng.normal())) for _ in range(2))
    pose, relative = camera.matrices().numpy(), camera.relative_to(origin)
    np.testing.assert_allclose(relative.matrices(), np.linalg.inv(origin.matrices().numpy()) @ pose, atol=1e-9)
    np.testing.assert_allclose(relative.placed_at(origin).matrices(), pose, atol=1e-9)

    directions, moments = np.split(pluecker_rays(camera, height, width, torch.float64).numpy(), 2, -1)
    np.testing.assert_allclose(moments, np.cross(pose[:3, 3], directions), atol=1e-9)
    own, focal = directions @ pose[:3, :3], float(camera.f) * (min(height, width) - 1) / 2
    pixels = focal * own[..., :2] / own[..., 2:] + [(width - 1) / 2, (height - 1) / 2]
    np.testing.assert_allclose(pixels, np.stack(np.meshgrid(range(width), range(height)), -1), atol=1e-9)


directions = st.tuples(*[st.integers(-2, 2)] * 3).filter(any).map(lambda xyz: np.array(xyz) / np.linalg.norm(xyz))


@given(directions, directions, st.booleans())
def test_the_shortest_arc_arrives_and_turns_no_further_than_needed(start, end, opposite):
    end = -start if opposite else end
    turn = shortest_arc(start, end)
    np.testing.assert_allclose(turn @ start, end, atol=1e-9)
    np.testing.assert_allclose(np.cos(Rotation.from_matrix(turn).magnitude()), start @ end, atol=1e-9)
    np.testing.assert_allclose(from_6d(3 * to_6d(turn)), turn, atol=1e-9)


@few
@given(st.integers(1, 50), st.sampled_from([10, 20, 29.97, 120]), st.sampled_from([20, 30]), seeds)
def test_resampling_is_linear_interpolation_over_the_whole_take(frames, fps, to_fps, seed):
    values = np.random.default_rng(seed).normal(size=frames)
    times = np.arange(len(found := resample(values, fps, to_fps))) / to_fps
    np.testing.assert_allclose(found, np.interp(times, np.arange(frames) / fps, values), atol=1e-9)
    assert -1e-6 < (frames - 1) / fps - times[-1] < 1 / to_fps
