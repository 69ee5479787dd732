import json
import pickle
import shutil

import numpy as np
import pytest

from researchkit.core.errors import Unreadable, UserError
from researchkit.groupdiff.data.caches import OriginalCache, is_original_cache

LABELS = [0, 0, 0, 1, 1, 1, 1, 2, 2, 2]


def extract(root, form="trainer", shape=(4, 2, 2), labels=LABELS, total=None, index_of=lambda turn: turn // 4):
    """Ten images, each latent filled with its number. The extractor's four ranks repeat two, and list by rank."""
    samples = []
    for turn in range(10) if form == "trainer" else sorted(range(12), key=lambda turn: turn % 4):
        image, name = turn % 10, f"{index_of(turn)}_rank_{turn % 4}.npy"
        arrays = {"vae-256": np.full((1, *shape), image, np.float16), "dinov2-l": np.array([[1.0, image]])}
        for entry, array in arrays.items():
            (root / entry).mkdir(parents=True, exist_ok=True)
            np.save(root / entry / name, array)
        if form == "trainer":
            features = {entry: f"{entry}/{name}" for entry in arrays}
            samples.append({"id": f"é/{image}.JPEG", "class": str(labels[image]), "features": features})
        else:
            features = {entry: {"shape": array.shape, "path": name} for entry, array in arrays.items()}
            samples.append(
                {"index": index_of(turn), "rank": turn % 4, "label": labels[image], "features": features}
            )
    extra = {} if form == "trainer" else {"num_ranks": 4, "total_samples": total or 12}
    metadata = {"samples": samples, "class_to_idx": {"c": 2, "a": 0, "b": 1}} | extra
    (root / "metadata.json").write_text(json.dumps(metadata, ensure_ascii=False), encoding="utf-8-sig")
    return metadata


def images_of(cache):
    return [int(cache.draw(index, None, False).mean()) for index in range(len(cache))]


@pytest.mark.parametrize("shape", [(4, 2, 2), (1, 3, 3), (16, 5)])
@pytest.mark.parametrize("form", ["trainer", "extractor"])
def test_both_forms(tmp_path, form, shape):
    root = tmp_path / "data"
    extract(root, form, shape)
    assert is_original_cache(root) and is_original_cache(root / "metadata.json")
    cache = pickle.loads(pickle.dumps(OriginalCache(root)))
    images = images_of(cache)
    assert (cache.classes, cache.shape, sorted(images)) == (["a", "b", "c"], shape, list(range(10)))
    assert cache.labels.tolist() == [LABELS[image] for image in images] and cache.draw(0).dtype == np.float32
    part = cache.subset([7, 2, 4]).subset([True, False, True])
    assert (images_of(part), part.name(1)) == ([images[7], images[4]], cache.name(4))
    assert part.labels.tolist() == cache.labels[[7, 4]].tolist() and len(cache.subset([])) == 0
    features = part.feature_cache("dinov2-l", tmp_path / "caches").features
    np.testing.assert_allclose(features[:, 1] / features[:, 0], images_of(part), rtol=1e-6)
    assert OriginalCache(shutil.copytree(root, tmp_path / "copy")).identity() == cache.identity() != part.identity()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"index_of": lambda turn: turn}, 10),  # by their labels
        ({"index_of": lambda turn: turn % 10, "labels": [0] * 10}, 10),  # by their index
        ({"total": 10, "labels": [0] * 10}, 10),  # by the total
        ({"labels": [0] * 10}, 12),  # nothing tells
        ({"labels": [2, 0, 1, 0, 2, 1, 1, 0, 2, 0]}, 12),  # labels of shuffled images prove nothing
    ],
)
def test_padding(tmp_path, options, kept):
    extract(tmp_path, "extractor", **options)
    cache = OriginalCache(tmp_path)
    assert (len(cache), set(images_of(cache)), cache.listed) == (kept, set(range(10)), 12)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-2]), "cut short"),
        (lambda path: np.save(path, np.zeros((1, 4, 3, 3))), "shape is"),
        (lambda path: np.save(path, np.array([{}]), allow_pickle=True), "pickles are never loaded"),
        (lambda path: np.save(path, np.load(path) * np.nan), "finite"),
    ],
)
def test_a_bad_first_file_costs_only_its_row(tmp_path, damage, reason):
    root = tmp_path / "data"
    extract(root)
    intact = OriginalCache(root).feature_cache("dinov2-l", tmp_path)
    for entry in ("vae-256", "dinov2-l"):
        damage(root / entry / "0_rank_0.npy")
    cache = OriginalCache(root)
    with pytest.raises(Unreadable, match=f"0_rank_0.npy: .*{reason}"):
        cache.draw(0)
    assert images_of(cache.subset(range(1, 10))) == list(range(1, 10)) and cache.labels.tolist() == LABELS
    features = cache.feature_cache("dinov2-l", tmp_path)
    assert features.usable.tolist() == [False] + [True] * 9
    np.testing.assert_array_equal(features.features[1:], intact.features[1:])


def test_an_unlisted_latent_and_a_repeated_id(tmp_path):
    metadata = extract(tmp_path)
    del metadata["samples"][3]["features"]["vae-256"]
    metadata["samples"].insert(5, metadata["samples"][0])
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    cache = OriginalCache(tmp_path)
    assert cache.rows.tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10] and cache.identity()["samples"] == 10
    with pytest.raises(Unreadable, match="3.JPEG has no vae-256"):
        cache.draw(3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": {"vae-256": "../outside.npy"}}, "out of the folder"),
        ({"features": {"vae-256": "/outside.npy"}}, "out of the folder"),
        ({"features": {"..": {"path": "outside.npy"}}}, "out of the folder"),
        ({"features": {"vae-256": {}}}, "'path' is missing"),
        ({"features": []}, "not a usable list"),
        ({"class": 7}, "'7' is not in class_to_idx"),
    ],
)
def test_bad_metadata(tmp_path, change, message):
    metadata = extract(tmp_path)
    metadata["samples"][4] |= change
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(UserError, match=f"metadata.json.*{message}"):
        OriginalCache(tmp_path)


def test_wrong_entries_and_folders(tmp_path):
    assert not is_original_cache(tmp_path)
    (tmp_path / "metadata.json").write_text('{"title": "my photos"}')
    assert not is_original_cache(tmp_path)
    extract(tmp_path)
    with pytest.raises(UserError, match="did you mean 'vae-256'"):
        OriginalCache(tmp_path, "vae-512")
    with pytest.raises(UserError, match="holds no latents"):
        OriginalCache(tmp_path, "dinov2-l")
    shutil.rmtree(tmp_path / "vae-256")
    with pytest.raises(UserError, match="no readable vae-256"):
        OriginalCache(tmp_path)
