import gzip
import io
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from researchkit.core.errors import Unreadable, UserError
from researchkit.engine.plans import BlockShuffled
from researchkit.media.images import read_image
from researchkit.media.paths import expand_paths
from researchkit.media.shards import ShardIndex, ShardWriter, write_shard

SAMPLES = {f"é.d/{'long' * 30 * (n % 2)}{n}": {"seg.png": bytes([n]) * 300 * n, "txt": b"%d" % n} for n in range(7)}


def write(folder, per_shard=3):
    with ShardWriter(folder, per_shard) as writer:
        for key, members in SAMPLES.items():
            writer.write(key, members)
    return sorted(folder.iterdir())


def contents(index):
    return {index.key(n): {kind: index.read(n, kind) for kind in index.extensions(n)} for n in range(len(index))}


def test_webdataset_reads_ours(tmp_path):
    found = webdataset.WebDataset([str(path) for path in write(tmp_path / "s")], shardshuffle=False)
    assert {s["__key__"]: {k: v for k, v in s.items() if not k.startswith("__")} for s in found} == SAMPLES


def test_we_read_webdatasets(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar"), encoder=False) as writer:
        for key, members in SAMPLES.items():
            writer.write({"__key__": key, **members})
    index = ShardIndex.open(expand_paths([tmp_path / "*.tar"], shards=True), tmp_path / "cache")
    assert contents(pickle.loads(pickle.dumps(index))) == SAMPLES and not index.skipped


def test_writing_is_deterministic_and_atomic(tmp_path):
    first = [path.read_bytes() for path in write(tmp_path / "a")]
    with pytest.raises(KeyError), ShardWriter(tmp_path / "a", 1) as writer:
        writer.write("x", {"txt": b""})
        raise KeyError
    assert [path.read_bytes() for path in sorted((tmp_path / "a").iterdir())] == first
    assert [path.read_bytes() for path in write(tmp_path / "b")] == first
    with pytest.raises(UserError, match="in the way"):
        write(tmp_path)


def test_writing_again_leaves_hidden_files_and_refuses_other_shards(tmp_path):
    (tmp_path / ".notes").write_text("mine")
    for count in (3, 1):
        with ShardWriter(tmp_path, 1) as writer:
            for number in range(count):
                writer.write(str(number), {"txt": b"x"})
    assert sorted(path.name for path in tmp_path.iterdir()) == [".notes", "shard-000000.tar"]
    write_shard(tmp_path / "shard-000007.tar", SAMPLES.items())
    with pytest.raises(UserError, match="would be lost"):
        write(tmp_path)


def test_identity_survives_moving_and_the_cache_may_be_damaged_or_unusable(tmp_path):
    paths = write(tmp_path / "a")
    identity = ShardIndex.open(paths, tmp_path / "cache").identity()
    for stored in (tmp_path / "cache").rglob("*.npz"):
        stored.write_bytes(stored.read_bytes()[:100])
    assert contents(ShardIndex.open(paths, tmp_path / "cache")) == SAMPLES
    moved = sorted(shutil.move(tmp_path / "a", tmp_path / "b").iterdir())
    assert ShardIndex.open(moved, moved[0] / "not a folder").identity() == identity


def test_a_tar_made_from_a_folder(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ["./a.JPG", "./b.jpg", "./._a.jpg", "__MACOSX/a.jpg", "./README", "./a.txt"]:
            header = tarfile.TarInfo(name)
            header.size = len(name)
            tar.addfile(header, io.BytesIO(name.encode()))
        link = tarfile.TarInfo("./b.txt")
        link.type, link.linkname = tarfile.LNKTYPE, "./a.txt"
        tar.addfile(link)
    assert contents(ShardIndex.open([tmp_path / "a.tar"], tmp_path / "cache")) == {
        "a": {"jpg": b"./a.JPG", "txt": b"./a.txt"},
        "b": {"jpg": b"./b.jpg", "txt": b"./a.txt"},
    }


def test_compressed_and_foreign_files(tmp_path):
    (path,) = write(tmp_path / "a", 10)
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UserError, match="unpack"):
        ShardIndex.open([path], tmp_path / "cache")
    path.write_text("<html>")
    index = ShardIndex.open([path, tmp_path / "gone.tar"], tmp_path / "cache")
    assert len(index) == 0 and "not a tar" in index.skipped[0][1] and "cannot open" in index.skipped[1][1]


def test_any_cut_leaves_only_whole_samples(tmp_path):
    (path,) = write(tmp_path / "a", 10)
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        ends = [member.offset_data + member.size for member in tar][1::2]
    for size in range(0, ends[-1] + 512, 311):
        path.write_bytes(whole[:size])
        index = ShardIndex.open([path], path / "no cache")
        kept = sum(end <= size for end in ends)
        assert index.skipped and contents(index) == dict(list(SAMPLES.items())[: len(index)])
        assert len(index) == kept or kept == 1  # one sample alone does not show what a whole one is


def test_images_are_read_from_bytes():
    Image.new("RGB", (3, 2), "red").save(buffer := io.BytesIO(), "PNG")
    assert read_image("a.tar:1", data=buffer.getvalue()).getpixel((2, 1)) == (255, 0, 0)
    with pytest.raises(Unreadable, match="a.tar:1: the file is empty"):
        read_image("a.tar:1", data=b"")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=12).filter(sum), st.integers(1, 5), st.integers(0, 3))
def test_block_shuffling_visits_each_sample_once(sizes, block, epoch):
    sampler, total = BlockShuffled(sizes, 1, seed=0, block=block), sum(sizes)
    order = np.concatenate([sampler(epoch * total + step)["samples"].indices for step in range(total)])
    assert sorted(order) == list(range(total))
