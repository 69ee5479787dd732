"""Decoded frames and listed times are cached without changing any result."""

import numpy as np
import pytest
from support import assert_identical

import researchkit as rk
from researchkit.core.caches import Field
from researchkit.engine.recipe import find_recipe
from researchkit.groupdiff.demo import write_digits
from researchkit.media.fingerprints import fingerprint
from researchkit.media.folders import scan_class_folders
from researchkit.media.frame_cache import FrameCache


@pytest.mark.parametrize("recipe", ["encoder", "views"])
def test_a_run_is_the_same_with_and_without_the_cache(tmp_path, recipe):
    example = find_recipe(recipe).example(tmp_path / "data")
    settings = example.settings | {"data": example.data, "steps": 24, "eval_every": 0, "device": "cpu"}
    for room in (0, 1):
        cache = tmp_path / f"cache{room}"
        rk.learner(recipe, out=tmp_path / f"run{room}", cache_dir=cache, frame_cache=room, **settings).run()
        assert len(list(cache.glob("frames-*"))) == room
    assert_identical(tmp_path / "run0", tmp_path / "run1")


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    cache = FrameCache({}, np.array([3]), Field((), "int64"), tmp_path / "file")
    cache.build(lambda video, frames: frames)
    assert cache.read(0, np.array([1])) is None


def test_a_file_that_changes_in_place_gets_a_new_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr("researchkit.media.fingerprints._WORTH_CACHING", 0)
    data = write_digits(tmp_path / "digits", 300)
    file = min(data.rglob("*.png"))
    for content in (file.read_bytes(), file.read_bytes()[::-1]):
        file.write_bytes(content)
        contents = scan_class_folders([str(data)]).index(tmp_path / "cache").contents
        assert contents.fingerprints(np.arange(300))[0] == fingerprint(content)
    assert len(list(tmp_path.glob("cache/fingerprints-*"))) == 2
