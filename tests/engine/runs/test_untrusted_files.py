"""Files that carry code are refused without running it, and an archive's names never become paths."""

import hashlib
import io
import json
import os
import pickle
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from support import cli, contents, succeed

import researchkit as rk
from researchkit.core.caches import ArrayCache, Chunk, Field
from researchkit.engine.runtime.checkpoints import _digest
from researchkit.engine.synthetic import SineFit
from researchkit.media.shards import ShardIndex, write_shard


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def payload(tmp_path):
    pickle.loads(pickle.dumps(Payload(tmp_path / "proof")))
    yield Payload(tmp_path / "ran")
    assert (tmp_path / "proof").exists() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("write", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
@pytest.mark.parametrize("file", ["weights.safetensors", "optimizer.safetensors", "checkpoint.json"])
def test_a_checkpoint_whose_checksums_were_made_to_fit(tmp_path, payload, file, write):
    rk.learner(SineFit, out=(run := tmp_path / "run"), steps=1).run()
    folder = run / "checkpoints" / "step_00000001"
    record = json.loads((folder / "checkpoint.json").read_text())
    write(payload, folder / file)
    if file in record["files"]:
        record["files"][file]["sha256"] = hashlib.sha256((folder / file).read_bytes()).hexdigest()
        content = {key: value for key, value in record.items() if key not in ("format", "format_version", "sha256")}
        (folder / "checkpoint.json").write_text(json.dumps(record | {"sha256": _digest(content)}))
    with pytest.raises(rk.UserError, match=file):
        rk.learner(SineFit, out=run, steps=2)
    if file != "optimizer.safetensors":
        with pytest.raises(rk.UserError, match=file):
            rk.load(run, recipe=SineFit)


def test_a_model_folder(tmp_path, payload):
    rk.learner(SineFit, out=tmp_path / "run", steps=1).run()
    torch.save(payload, tmp_path / "run" / "model" / "model.safetensors")
    with pytest.raises(rk.UserError, match="model.safetensors"):
        rk.load(tmp_path / "run" / "model", recipe=SineFit)


@pytest.mark.parametrize("same_size", [False, True])
def test_a_cache_of_arrays(tmp_path, payload, same_size):
    def cache():
        return ArrayCache("test", {}, 4, {"x": Field((100,))}, cache_dir=tmp_path / "cache")

    def compute(rows):
        return Chunk({"x": np.ones((4, 100))})

    cache().build(compute)
    size = (file := cache().path / "x.npy").stat().st_size
    np.save(file, np.array([payload]))
    os.truncate(file, size if same_size else file.stat().st_size)
    for use in (lambda: cache().read("x", [0]), lambda: cache().mapped("x")):
        with pytest.raises(rk.UserError, match="x.npy"):
            use()
    cache().build(compute)
    assert cache().read("x", [0]).sum() == 100


def test_a_cached_index_of_a_shard(tmp_path, payload):
    write_shard(tmp_path / "a.tar", [("first", {"txt": b"text"})])
    ShardIndex.open([tmp_path / "a.tar"], tmp_path / "cache")
    (stored,) = (tmp_path / "cache").rglob("*.npz")
    np.savez(stored, **dict.fromkeys(np.load(stored), np.array([payload])))
    assert ShardIndex.open([tmp_path / "a.tar"], tmp_path / "cache").read(0, "txt") == b"text"


def test_no_member_of_an_archive_lands_anywhere(tmp_path, monkeypatch):
    (data := tmp_path / "a" / "b" / "data").mkdir(parents=True)
    monkeypatch.chdir(data.parent)
    Image.new("RGB", (32, 32), "red").save(photo := io.BytesIO(), "png")
    with tarfile.open(data / "shard.tar", "w") as tar:
        link = tarfile.TarInfo("door")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
        for number in range(20):
            key = ["../out", "../../out", f"{tmp_path}/out", "door/out", "in"][number % 5] + str(number)
            for suffix, content in [("png", photo.getvalue()), ("cls", b"%d" % (number % 2))]:
                header = tarfile.TarInfo(f"{key}.{suffix}")
                header.size = len(content)
                tar.addfile(header, io.BytesIO(content))
    before = contents(tmp_path)
    flags = ("--data", data, "--cache-dir", tmp_path / "cache")
    assert cli("encoder", "inspect", *flags, "--out", tmp_path / "look.png", "--json").json()["samples"] >= 12
    succeed(cli("encoder", "train", *flags, "--out", tmp_path / "run", "--steps", 1, "--batch-size", 4))
    made = contents(tmp_path).keys() - before.keys()
    assert {name.split("/")[0] for name in made} == {"cache", "look.png", "run"}
    assert not list(tmp_path.rglob("out[0-9]*"))
