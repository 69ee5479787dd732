import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial, stats

from researchkit.core.errors import UserError
from researchkit.groupdiff.metrics import (
    Statistics,
    inception_score,
    precision_recall,
    read_statistics,
    write_samples,
    write_statistics,
)
from researchkit.layers.frechet import Moments, frechet_distance

seeds = st.integers(0, 1000)


@given(seeds, st.integers(0, 20))
def test_moments_add_up_however_they_are_split(seed, cut):
    features = torch.tensor(np.random.default_rng(seed).normal(50, 2, (20, 3))).bfloat16()
    parts, rows = [Moments.of(features[:cut]), Moments.of(features[cut:])], features.double().numpy()
    for whole in (parts[0] + parts[1], Moments.unpack(sum(torch.from_numpy(part.pack()) for part in parts))):
        assert whole.count == 20
        np.testing.assert_allclose(whole.mean, rows.mean(0))
        np.testing.assert_allclose(whole.covariance, np.cov(rows.T), atol=1e-9)


@given(seeds, st.integers(2, 30), st.integers(2, 30), st.integers(1, 12))
def test_frechet_distance_equals_its_form_in_singular_values(seed, n, m, size):
    rng = np.random.default_rng(seed)
    sets = [rng.normal(size=(count, size)) @ rng.normal(size=(size, size)) for count in (n, m)]
    a, b = ((rows - rows.mean(0)) / np.sqrt(len(rows) - 1) for rows in sets)
    spread = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    one, two = map(Moments.of, sets)
    distance = frechet_distance(one.mean, one.covariance, two.mean, two.covariance)
    assert distance == pytest.approx(np.square(one.mean - two.mean).sum() + spread, abs=1e-4)


def test_unusable_statistics_are_refused():
    with pytest.raises(UserError, match="at least 2 samples"):
        _ = Moments.of(np.ones((1, 3))).covariance
    with pytest.raises(UserError, match="same feature extractor"):
        frechet_distance(np.zeros(2), np.eye(2), np.zeros(3), np.eye(3))
    with pytest.raises(UserError, match="NaN"):
        frechet_distance([np.nan], [[1]], [0], [[1]])


@pytest.mark.parametrize(("count", "parts"), [(7, 1), (30, 3), (12, 2)])
def test_inception_score_equals_scipys_divergence(count, parts):
    p = np.random.default_rng(0).dirichlet([0.3] * 6, count)
    scores = [np.exp(np.mean([stats.entropy(row, part.mean(0)) for row in part])) for part in np.split(p, parts)]
    assert inception_score(p, chunk=10) == pytest.approx(np.mean(scores))


@given(seeds, st.integers(1, 4), st.integers(1, 50))
def test_precision_and_recall_equal_the_full_matrices(seed, k, chunk):
    rng = np.random.default_rng(seed)
    real, fake = (rng.normal(shift, 1, (count, 4)).astype(np.float32) for shift, count in ((500, 40), (500.7, 25)))

    def fraction_inside(points, others):
        radii = np.sort(spatial.distance.cdist(others, others))[:, k]
        return (spatial.distance.cdist(points, others) <= radii).any(1).mean()

    assert precision_recall(real, fake, k, chunk) == (fraction_inside(fake, real), fraction_inside(real, fake))


def test_precision_needs_more_images_than_neighbours():
    with pytest.raises(UserError, match="3 generated"):
        precision_recall(np.eye(5), np.eye(5)[:3])


def test_statistics_in_the_usual_layout(tmp_path):
    usual = dict(mu=np.ones(2), sigma=np.eye(2), mu_s=np.zeros(3), sigma_s=2 * np.eye(3, dtype=np.float32))
    usual["arr_0"] = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    np.savez_compressed(tmp_path / "theirs.npz", **usual, unused=np.array([{}]))
    write_statistics(tmp_path / "ours", read_statistics(tmp_path / "theirs.npz"))
    with np.load(tmp_path / "ours") as file:
        np.testing.assert_equal(dict(file), usual)
    assert read_statistics(tmp_path / "ours", images=False).images is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma": np.eye(3)}, "shapes"),
        ({"mu": np.array([0, np.inf])}, "finite"),
        ({"mu": np.array(["a", "b"])}, "finite"),
        ({"mu": np.array([{}, {}])}, "pickles are never loaded"),
        ({"mu_s": np.zeros(2)}, "no 'sigma_s'"),
        ({"arr_0": np.zeros((2, 3, 8, 8), np.uint8)}, "uint8"),
    ],
)
def test_bad_statistics_are_named(tmp_path, change, message):
    np.savez(tmp_path / "bad.npz", **dict(mu=np.zeros(2), sigma=np.eye(2)) | change)
    with pytest.raises(UserError, match=f"bad.npz.*{message}"):
        read_statistics(tmp_path / "bad.npz")


def test_missing_and_cut_statistics_are_named(tmp_path):
    path = tmp_path / "real.npz"
    with pytest.raises(UserError, match="real.npz: No such file"):
        read_statistics(path)
    write_statistics(path, Statistics(np.zeros(2), np.eye(2)))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match="real.npz is cut short"):
        read_statistics(path)


def test_samples_are_streamed(tmp_path):
    def chunk(seed):
        return np.random.default_rng(seed).integers(256, size=(10, 3, 64, 64), dtype=np.uint8).transpose(0, 2, 3, 1)

    tracemalloc.start()
    write_samples(tmp_path / "samples.npz", map(chunk, range(60)), 585)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    expected = np.concatenate([chunk(seed) for seed in range(60)])[:585]
    with np.load(tmp_path / "samples.npz") as file:
        assert np.array_equal(file["arr_0"], expected)
    assert peak < expected.nbytes / 5


@pytest.mark.parametrize("shapes", [[], [(2, 4, 4, 3)], [(2, 4, 4, 3), (2, 4, 4, 1)]])
def test_too_few_or_mixed_samples_leave_no_file(tmp_path, shapes):
    with pytest.raises(ValueError, match="expected"):
        write_samples(tmp_path / "samples.npz", [np.zeros(shape, np.uint8) for shape in shapes], 4)
    assert not list(tmp_path.iterdir())
