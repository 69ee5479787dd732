import os
import pickle
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

from researchkit.core.errors import Unreadable, UserError
from researchkit.engine.runtime.distributed import CacheBuilder, World
from researchkit.groupdiff.data.caches import feature_cache, latent_cache
from researchkit.groupdiff.model.tokenizers import SequenceTokenizer, Tokenizer, open_tokenizer
from researchkit.layers.image_features import FeatureEncoder
from researchkit.media.folders import scan_class_folders
from researchkit.media.images import center_crop, read_image, to_array

COUNT, BAD = 300, [5, 299]


class Noisy(Tokenizer):
    def __init__(self, seed=0):
        super().__init__("noisy")
        torch.manual_seed(seed)
        self.layer = torch.nn.Conv2d(3, 4, 2, 2).requires_grad_(False)
        self.channels, self.stride, self.stochastic, self.calls = 2, 2, True, 0

    def encode(self, images):
        self.calls += 1
        mean, log_std = self.layer(images).chunk(2, 1)
        return mean, log_std.exp()


class Linear(FeatureEncoder):
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__("linear", torch.nn.Linear(48, 6), 6, 4, {})

    def embed(self, pixels):
        return self.model(pixels.flatten(1) / 255)


def listed(folder):
    return scan_class_folders([str(folder)]).splits["train"]


def crop(path, size):
    return torch.tensor(to_array(center_crop(read_image(path, size), size), 3))[None]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(COUNT):
        image = Image.fromarray(rng.integers(256, size=(40, 33 + number % 20, 3), dtype=np.uint8))
        image.convert("RGB" if number % 9 else "L").save(folder / f"{number:03}.{'bmp' if number % 2 else 'jpg'}")
    for number in BAD:
        os.truncate(folder / f"{number:03}.bmp", 100)
    return folder


def test_latents_are_the_posteriors_of_both_flips(photos, tmp_path):
    files, tokenizer = listed(photos), Noisy()
    cache = pickle.loads(pickle.dumps(latent_cache(files, 8, tokenizer, CacheBuilder(tmp_path))))
    assert (len(cache), cache.shape, list(cache.unreadable)) == (COUNT, (2, 4, 4), BAD)
    for index in (0, 4, 6, 255, 256, 298):
        image = crop(files.path(index), 8).permute(0, 3, 1, 2) / 127.5 - 1
        for flip in (False, True):
            mean, std = (x[0].numpy() for x in tokenizer.encode(image.flip(3) if flip else image))
            noise = np.random.default_rng(index).standard_normal(mean.shape, dtype=np.float32)
            np.testing.assert_allclose(cache.draw(index, None, flip), mean, atol=1e-6)
            drawn = cache.draw(np.int64(index), np.random.default_rng(index), flip)
            np.testing.assert_allclose(drawn, mean + std * noise, atol=1e-5, strict=True)
    with pytest.raises(Unreadable, match="cut short") as caught:
        cache.draw(5, None, False)
    assert caught.value.path == str(photos / "005.bmp")


def test_threads_ranks_and_autocast_change_no_byte(photos, tmp_path):
    plain, filters = latent_cache(listed(photos), 8, Noisy(), CacheBuilder(tmp_path / "a")), list(warnings.filters)
    with torch.autocast("cpu"):
        other = latent_cache(
            listed(photos), 8, Noisy(), CacheBuilder(tmp_path / "b", World(rank=1, size=2)), workers=3
        )
    assert (other.path / "mirrored.npy").read_bytes() == (plain.path / "mirrored.npy").read_bytes()
    assert other.unreadable == plain.unreadable and warnings.filters == filters


def test_two_processes_build_what_one_does(photos, tmp_path):
    script = """
import sys
from researchkit.engine.runtime.distributed import CacheBuilder
from researchkit.engine.runtime.distributed import World
from researchkit.groupdiff.data.caches import latent_cache
from researchkit.groupdiff.model.tokenizers import open_tokenizer
from researchkit.media.folders import scan_class_folders
files = scan_class_folders([sys.argv[1]]).splits["train"]
latent_cache(files, 8, open_tokenizer("pixels"), CacheBuilder(sys.argv[2], World(rank=int(sys.argv[3]), size=2)))
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script, photos, tmp_path / "two", rank]) for rank in "01"]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    alone = latent_cache(listed(photos), 8, open_tokenizer("pixels"), CacheBuilder(tmp_path / "one")).path
    assert (tmp_path / "two" / alone.name / "plain.npy").read_bytes() == (alone / "plain.npy").read_bytes()


def test_copies_share_a_cache_and_changes_do_not(photos, tmp_path):
    def cache_of(folder, tokenizer=None, size=8):
        return latent_cache(listed(folder), size, tokenizer or Noisy(), CacheBuilder(tmp_path / "caches"))

    first, copy, tokenizer = cache_of(photos), shutil.copytree(photos, tmp_path / "copy"), Noisy()
    shared = cache_of(copy, tokenizer)
    assert (shared.path, tokenizer.calls, shared.unreadable[5][0]) == (first.path, 0, str(copy / "005.bmp"))

    edited = copy / "013.bmp"  # not among the files that `identity` samples
    status = edited.stat()
    edited.write_bytes(edited.read_bytes()[:-2000] + bytes(2000))
    os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert listed(copy).identity() == listed(photos).identity()
    assert not np.array_equal(cache_of(copy).draw(13, None), first.draw(13, None))
    assert len({first.path, cache_of(photos, Noisy(seed=1)).path, cache_of(photos, size=4).path}) == 3


def test_deterministic_grey_sequences(photos, tmp_path):
    files = listed(photos).subset([9])
    cache = latent_cache(files, 4, SequenceTokenizer(open_tokenizer("pixels", 1), 4), CacheBuilder(tmp_path))
    expected = crop(files.path(0), 4)[..., 0].flip(2).reshape(1, 16) / 127.5 - 1
    np.testing.assert_array_equal(cache.draw(0, np.random.default_rng(0), True), expected)


def test_a_broken_tokenizer_is_not_cached(photos, tmp_path):
    tokenizer = Noisy()
    tokenizer.layer.bias[0] = torch.nan
    with pytest.raises(UserError, match="noisy gives NaN .*000.jpg"):
        latent_cache(listed(photos), 8, tokenizer, CacheBuilder(tmp_path), workers=2)


def test_features(photos, tmp_path):
    files, encoder = listed(photos), Linear()
    cache = feature_cache(files, encoder, CacheBuilder(tmp_path), workers=2)
    assert np.flatnonzero(~cache.usable).tolist() == BAD and not cache.features[BAD].any()
    for index in (0, 6, 298):
        feature = encoder(crop(files.path(index), 4))[0]
        np.testing.assert_allclose(cache.features[index], feature / feature.norm(), atol=1e-6)
    assert len(pickle.dumps(cache)) < cache.features.nbytes / 4
    assert feature_cache(files, Linear(seed=1), CacheBuilder(tmp_path)).path != cache.path
