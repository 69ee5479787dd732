import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from researchkit.core.errors import UserError
from researchkit.groupdiff.data.caches import store_features
from researchkit.groupdiff.data.groups import _ExactSearch, claim_groups, neighbour_table


def stored(values, root):
    return store_features({"x": values.tobytes().hex()}, values.shape, lambda rows: (values[rows], {}), root)


def clustered(count, width=16, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(20, width))[rng.integers(20, size=count)] + 0.5 * rng.normal(size=(count, width))


def full_cosines(features):
    cosines = features.features.astype(float) @ features.features.T
    cosines[~features.usable] = cosines[:, ~features.usable] = -np.inf
    np.fill_diagonal(cosines, -np.inf)
    return np.asarray(cosines)


def assert_exact(table, features, threshold=-2):
    """Compared by cosine, since ties may come in any order."""
    cosines = full_cosines(features)
    best = np.pad(-np.sort(-cosines), [(0, 0), (0, table.shape[1])], constant_values=-np.inf)[:, : table.shape[1]]
    found = np.where(table >= 0, np.take_along_axis(cosines, table, 1), -9)
    np.testing.assert_allclose(found, np.where(best >= threshold, best, -9), atol=1e-5)
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in np.asarray(table))


@pytest.fixture
def faiss(unavailable):
    try:
        import faiss
    except ImportError:
        unavailable("faiss-cpu is not installed")
    return faiss


@pytest.mark.parametrize(("count", "k", "threshold"), [(2100, 5, None), (60, 10, 0.7), (6, 10, None), (6, 10, -1)])
def test_exact_search(tmp_path, count, k, threshold):
    values = clustered(count)
    values[2], values[3] = 0, values[4]
    features = stored(values, tmp_path)
    table = neighbour_table(features, k, threshold, tmp_path)
    assert table.dtype == np.int32 and table.shape == (count, k) and len(pickle.dumps(table)) < 600
    assert_exact(table, features, threshold or -2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("block_rows", [3, 17, 49])
def test_blocks_of_columns_merge(tmp_path, block_rows, device):
    values = clustered(50)
    values[[0, 20]] = 0
    features = stored(values, tmp_path)
    _, found = _ExactSearch(features, torch.device(device), block_rows)(range(21, 45), 7)
    np.testing.assert_array_equal(found, np.argsort(-full_cosines(features))[21:45, :7])


@pytest.mark.parametrize(("kind", "recall"), [("flat", 0.999), ("ivf", 0.95), ("hnsw", 0.95), ("ivfpq", 0.7)])
def test_built_indexes(tmp_path, faiss, kind, recall):
    values = clustered(600)
    values[9] = 0
    features = stored(values, tmp_path)
    exact, table = (neighbour_table(features, 8, None, tmp_path, faiss_kind=which) for which in (None, kind))
    assert (table[:, :, None] == exact[:, None]).any(2).mean() > recall
    assert (table[9] == -1).all() and not (table == 9).any() and not (table == np.arange(600)[:, None]).any()
    assert not list(tmp_path.rglob("*.faiss"))


@pytest.mark.parametrize("layout", ["Flat", "IVF4,Flat", "HNSW32"])
def test_an_existing_index_of_distances(tmp_path, faiss, layout):
    values, path = clustered(200), tmp_path / "ünï.faiss"
    whole, index = stored(values, tmp_path), faiss.index_factory(16, layout)
    index.train(whole.features)
    index.add(whole.features)
    faiss.write_index(index, str(path))
    assert_exact(neighbour_table(whole, 5, 0.8, tmp_path, faiss_index=path), whole, 0.8)
    rows = np.random.default_rng(0).permutation(200)[:120]
    part = stored(values[rows], tmp_path)
    assert_exact(neighbour_table(part, 5, None, tmp_path, faiss_index=path, rows=rows, index_size=200), part)

    for features, options, message in [
        (part, {}, "holds 200 vectors, but the data lists 120"),
        (part, {"rows": rows + 100}, "holds 200 vectors"),
        (part, {"rows": rows, "index_size": 201}, "lists 201"),
        (stored(values[:, :8], tmp_path), {}, "width 16, but the features have 8"),
        (stored(clustered(200, seed=1), tmp_path), {}, "other features"),
    ]:
        with pytest.raises(UserError, match=f"ünï.faiss.*{message}"):
            neighbour_table(features, 5, None, tmp_path, faiss_index=path, **options)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match="cut short"):
        neighbour_table(whole, 5, 0.8, tmp_path, faiss_index=path)


def test_bad_settings_and_a_missing_faiss(tmp_path, monkeypatch):
    features = stored(clustered(30), tmp_path)
    monkeypatch.setitem(sys.modules, "faiss", None)
    for options, message in [
        ({"faiss_kind": "flat"}, r"pip install '\.\[faiss\]'"),
        ({"faiss_kind": "hsnw"}, "did you mean 'hnsw'"),
        ({"faiss_kind": "ivfpq"}, "needs 256 images"),
        ({"faiss_index": tmp_path / "absent.faiss"}, "absent.faiss: No such file"),
        ({"threshold": 70}, "from -1 to 1"),
    ]:
        with pytest.raises(UserError, match=message):
            neighbour_table(features, cache_dir=tmp_path, **options)
    assert_exact(neighbour_table(features, 3, cache_dir=tmp_path), features)


def plain_loop(neighbours, rng, count, size, random_members):
    total = len(neighbours)
    anchors = rng.choice(total, min(int(1.5 * count), total // size), replace=False).tolist()
    free, groups = set(range(total)) - set(anchors), []
    for anchor in anchors:
        candidates = rng.permutation(neighbours[anchor]) if random_members else neighbours[anchor]
        members = [other for other in dict.fromkeys(candidates.tolist()) if other in free][: size - 1]
        if len(members) == size - 1:
            free -= set(members)
            groups.append([anchor, *members])
        else:
            free.add(anchor)
    return groups[:count]


def assert_as_plain_loop(total, k, count, size, random_members, seed):
    neighbours = np.random.default_rng(seed).integers(-1, total, size=(total, k), dtype=np.int32)
    groups = claim_groups(neighbours, np.random.default_rng(seed), count, size, random_members)
    assert groups.tolist() == plain_loop(neighbours, np.random.default_rng(seed), count, size, random_members)
    assert groups.dtype == np.int64 and groups.shape[1] == size and len(np.unique(groups)) == groups.size


@given(
    st.integers(1, 90), st.integers(1, 9), st.integers(0, 30), st.integers(1, 5), st.booleans(), st.integers(0, 99)
)
def test_claiming_equals_the_plain_loop(total, k, count, size, random_members, seed):
    assert_as_plain_loop(total, k, count, size, random_members, seed)


@pytest.mark.parametrize("random_members", [False, True])
@pytest.mark.parametrize("count", [2500, 10000])
def test_claiming_across_blocks_of_anchors(count, random_members):
    assert_as_plain_loop(40000, 6, count, 4, random_members, 0)
