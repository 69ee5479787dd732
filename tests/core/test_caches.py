import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import platformdirs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli

from researchkit.core.caches import ArrayCache, Chunk, Field, cache_root
from researchkit.core.errors import UserError
from researchkit.core.files import NewerFormat

ROWS = 50
BUILDER = """
import os, signal, sys, time
from pathlib import Path
import numpy as np
from researchkit.core.caches import ArrayCache, Chunk, Field

root, rank, processes, mode = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]

def compute(rows):
    with open(root / "computed", "a") as log:
        print(rows.start, file=log)
    if mode == "hang":
        print("computing", flush=True)
        time.sleep(60)
    if mode == "die" and rows.start == 12:  # with this chunk's rows written, but not its mark
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.03)
    return Chunk({"x": np.outer(rows, [1, 2, 3])}, {row: "bad" for row in rows if row % 20 == 7})

cache = ArrayCache("test", {"a": 1}, 50, {"x": Field((3,))}, 4, root)
print("ready", flush=True)
sys.stdin.read()
cache.build(compute, rank, processes)
assert cache.read("x", range(50))[:, 0].tolist() == list(range(50))
"""


def make(root, rows=ROWS):
    return ArrayCache("test", {"a": 1}, rows, {"x": Field((3,))}, 4, root)


def compute(rows):
    return Chunk({"x": np.outer(rows, [1, 2, 3])}, {row: "bad" for row in rows if row % 20 == 7})


def assert_right(cache):
    np.testing.assert_array_equal(np.load(cache.path / "x.npy"), np.outer(range(ROWS), [1, 2, 3]))
    assert cache.failures() == {7: "bad", 27: "bad", 47: "bad"}


def computed(root):
    return sorted(map(int, (root / "computed").read_text().split()))


@pytest.fixture
def start(tmp_path):
    """Start builders, given as (rank, processes, mode), and release them at the same moment."""
    started = []

    def start(*builders):
        commands = [[sys.executable, "-c", BUILDER, tmp_path, *map(str, builder)] for builder in builders]
        new = [subprocess.Popen(c, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for c in commands]
        started.extend(new)
        assert [process.stdout.readline() for process in new] == ["ready\n"] * len(new)
        for process in new:
            process.stdin.close()
        return new

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def built(tmp_path):
    cache = make(tmp_path)
    cache.build(compute)
    return cache


def test_ten_ranks_and_strangers_compute_each_chunk_once(tmp_path, start):
    builders = start((0, 2, "run"), (1, 2, "run"), *[(0, 1, "run")] * 8)
    assert [builder.wait(60) for builder in builders] == [0] * 10
    assert computed(tmp_path) == list(range(0, ROWS, 4))
    assert_right(make(tmp_path))
    assert {file.name for file in make(tmp_path).path.iterdir()} == {
        "cache.json",
        "x.npy",
        "done.log",
        ".write.lock",
    }


def test_a_killed_build_resumes(tmp_path, start):
    assert start((0, 1, "die"))[0].wait(60) == -signal.SIGKILL
    with pytest.raises(UserError, match=r"unfinished \(12 of 50 rows\); run prepare"):
        make(tmp_path).mapped("x")
    assert start((1, 3, "run"))[0].wait(60) == 0
    assert computed(tmp_path) == sorted([*range(0, ROWS, 4), 12])
    assert_right(make(tmp_path))


def test_a_waiting_builder_takes_over_from_a_killed_one(tmp_path, start):
    (stuck,) = start((0, 2, "hang"))
    assert stuck.stdout.readline() == "computing\n"
    (other,) = start((1, 2, "run"))
    while len(computed(tmp_path)) < 13:
        assert other.poll() is None
    with pytest.raises(subprocess.TimeoutExpired):
        other.wait(0.4)
    stuck.kill()
    assert other.wait(60) == 0
    assert computed(tmp_path) == [0, *range(0, ROWS, 4)]
    assert_right(make(tmp_path))


def test_threads_compute_each_chunk_once(tmp_path):
    asked = []
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(lambda _: make(tmp_path).build(lambda rows: asked.append(rows.start) or compute(rows)), "abc")
        )
    assert sorted(asked) == list(range(0, ROWS, 4))


@settings(max_examples=20)
@given(st.integers(0, 12), st.integers(1, 7), st.sampled_from([(), (3,), (2, 2)]), st.sampled_from(["uint8", "f2"]))
def test_any_layout_round_trips(rows, chunk_rows, shape, dtype):
    values = np.random.default_rng(rows).integers(200, size=(rows, *shape)).astype(dtype)
    with tempfile.TemporaryDirectory() as root:
        cache = ArrayCache("test", {}, rows, {"x": Field(shape, dtype)}, chunk_rows, Path(root))
        cache.build(lambda span: Chunk({"x": values[span]}), rank=1, processes=3)
        for found in (cache.read("x", range(rows)), cache.mapped("x"), np.load(cache.path / "x.npy")):
            np.testing.assert_array_equal(np.asarray(found), values, strict=True)


@pytest.mark.parametrize("name", ["x.npy", "cache.json", "done.log"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, path.stat().st_size - 3)])
def test_damage_is_named_and_mended(tmp_path, built, name, damage):
    damage(built.path / name)
    with pytest.raises(UserError, match=f"{'unfinished' if name == 'done.log' else name}.*run prepare"):
        make(tmp_path).read("x", [0])
    make(tmp_path).build(compute)
    assert_right(make(tmp_path))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [({"format_version": 99}, NewerFormat, "upgrade"), ({"key": {"a": 2}}, UserError, "'key' differs.*delete")],
)
def test_other_records_are_refused_and_left_alone(tmp_path, built, change, error, message):
    record = built.path / "cache.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    before = {file: file.read_bytes() for file in built.path.iterdir()}
    for use in (make(tmp_path).check, lambda: make(tmp_path).build(compute)):
        with pytest.raises(error, match=f"cache.json.*{message}"):
            use()
    assert {file: file.read_bytes() for file in built.path.iterdir()} == before


def test_truncation_under_a_reader_is_an_error(built):
    built.read("x", [0])
    os.truncate(built.path / "x.npy", 4200)
    with pytest.raises(UserError, match="x.npy is cut short"):
        built.read("x", [40])


def test_a_disk_that_fills_up_loses_one_chunk(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_up(rows):
        if rows.start == 8:
            monkeypatch.setattr(os, "fsync", full)
        return compute(rows)

    with pytest.raises(UserError, match="No space left.*--cache-dir"):
        make(tmp_path).build(fill_up)
    monkeypatch.undo()
    asked = []
    make(tmp_path).build(lambda rows: asked.append(rows.start) or compute(rows))
    assert asked == list(range(8, ROWS, 4))
    assert_right(make(tmp_path))


def test_unusable_places_are_refused_before_any_work(tmp_path):
    with pytest.raises(UserError, match="needs .* GB.*--cache-dir"):
        ArrayCache("test", {}, 1000, {"x": Field((2**48,))}, cache_dir=tmp_path).build(pytest.fail)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Not a directory.*--cache-dir"):
        make(tmp_path / "file").build(pytest.fail)


def test_mistakes_in_code_are_not_stored(tmp_path, built):
    with pytest.raises(ValueError, match=r"computed \(3, 3\) for 4 rows"):
        make(tmp_path, rows=8).build(lambda rows: compute(rows[1:]))
    for row in (-1, ROWS):
        with pytest.raises(IndexError):
            built.read("x", [row])


def test_pickles_hold_no_data_but_slices_do(tmp_path):
    cache = ArrayCache("test", {}, 4, {"x": Field((10000,))}, cache_dir=tmp_path)
    cache.build(lambda rows: Chunk({"x": np.arange(40000).reshape(4, -1)}))
    whole, _ = cache.mapped("x"), cache.read("x", [0])
    assert len(pickle.dumps([cache, whole], protocol=5)) < 2000
    assert pickle.loads(pickle.dumps(cache)).read("x", [3])[0, 1] == 30001
    for array in (whole, whole[1:], whole[::-1], whole[[2]], whole + 1):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(array)), array)


def test_only_rank_0_reports_and_only_when_there_is_work(tmp_path, capsys):
    make(tmp_path / "a").build(compute, 1, 2, "rows")
    make(tmp_path / "a").build(compute, 0, 2, "rows")
    assert capsys.readouterr() == ("", "")
    make(tmp_path / "b").build(compute, 0, 2, "rows")
    assert capsys.readouterr() == ("", "rows: 0/50\nrows: 50/50\n")


def test_cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("RESEARCHKIT_CACHE", str(tmp_path / "env"))
    assert (cache_root(tmp_path), cache_root(None)) == (tmp_path, tmp_path / "env")
    monkeypatch.setenv("RESEARCHKIT_CACHE", "")
    assert cache_root(None) == platformdirs.user_cache_path("researchkit")


def test_pruning_spares_what_is_in_use_and_what_is_not_a_cache(tmp_path):
    code = (
        "import sys, numpy as np; from researchkit.core.caches import *\n"
        "cache = ArrayCache(sys.argv[1], {}, 1000, {'x': Field((250,))}, 1000, sys.argv[2])\n"
        "cache.build(lambda rows: Chunk({'x': np.ones((1000, 250))})); print(flush=True); sys.stdin.read()"
    )

    def user(kind):
        process = subprocess.Popen(
            [sys.executable, "-c", code, kind, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        process.stdout.readline()
        return process

    def left(*flags):
        return [
            row["name"].partition("-")[0]
            for row in cli("cache", *flags, "--cache-dir", tmp_path, "--json").json()["caches"]
        ]

    (tmp_path / "mine").mkdir()
    with user("busy"):
        for kind in ("first", "second", "first"):
            user(kind).communicate()
        assert left("list") == left("prune", "--older-than", 1) == ["busy", "second", "first"]
        assert left("prune", "--max-size", 0.0025) == ["busy", "first"]
        assert left("prune", "--older-than", 0) == ["busy"]
    assert left("prune", "--max-size", 0) == [] and (tmp_path / "mine").exists()
    assert cli("cache", "prune").status == 2
