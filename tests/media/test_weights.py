import argparse
import os
import pickle
import re
import zipfile
from pathlib import PosixPath

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from researchkit.core.errors import UserError
from researchkit.media.weights import choose_weights, read_weights

STATE = {"weight": torch.arange(600.0).reshape(20, 30)}
WRITERS = {
    "zip.pt": torch.save,
    "legacy.pth": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "flat.safetensors": save_file,
    "safetensors_by_another_name.pt": save_file,
}


@pytest.mark.parametrize("name", WRITERS)
def test_whole_files_load_and_cut_ones_are_named(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](STATE, path)
    assert_close(read_weights(path), STATE)
    whole = path.read_bytes()
    for length in (0, 1, 9, 40, 200, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"{name} is cut short.*again"):
            read_weights(path)


@pytest.mark.parametrize("numpy_module", [b"numpy.core.multiarray", b"numpy._core.multiarray"])
def test_training_checkpoints_of_either_numpy(tmp_path, numpy_module):
    layer, path = torch.nn.Linear(2, 2), tmp_path / "last.pth"
    optimizer = torch.optim.AdamW(layer.parameters(), np.float64(0.5))
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    args = argparse.Namespace(epochs=np.int64(3), best=np.float32(1.5), done=np.bool_(True), sizes=[1, 2])
    WRITERS["legacy.pth"]({"model": layer.state_dict(), "opt": optimizer.state_dict(), "args": args}, path)
    written = path.read_bytes().replace(b"numpy._core.multiarray", b"numpy.core.multiarray")
    path.write_bytes(written.replace(b"numpy.core.multiarray", numpy_module))
    content = read_weights(path)
    assert content["args"] == args and content["opt"]["param_groups"][0]["lr"] == 0.5
    assert_close(choose_weights(content, None, path)[0], dict(layer.state_dict()))
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


@pytest.mark.parametrize("writer", ["zip.pt", "legacy.pth", "pickle"])
def test_code_is_never_run(tmp_path, monkeypatch, writer):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    content, path = {"model": STATE, "args": argparse.Namespace(extra=MakesFolder())}, tmp_path / "odd.pt"
    WRITERS.get(writer, lambda content, path: path.write_bytes(pickle.dumps(content)))(content, path)
    with pytest.raises(UserError, match=r"odd.pt.*(mkdir|read safely)"):
        read_weights(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (torch.zeros(2), "holds a Tensor"),
        ({"epoch": 3}, "has no tensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (None, "No such file"),
    ],
)
def test_other_things_are_refused(tmp_path, content, message):
    path = tmp_path / "thing.pt"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        torch.save(content, path)
    with pytest.raises(UserError, match=f"thing.pt.*{message}"):
        choose_weights(read_weights(path), None, path)


@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
@pytest.mark.parametrize("kind", ["PosixPath", "WindowsPath", "PurePosixPath"])
def test_a_path_among_the_arguments_is_read_as_text(tmp_path, module, kind):
    torch.save(
        {"model": {"w": torch.ones(2)}, "args": {"from": PosixPath("/runs/a b/latest.pt")}}, tmp_path / "a.pt"
    )
    with zipfile.ZipFile(tmp_path / "a.pt") as saved, zipfile.ZipFile(tmp_path / "b.pt", "w") as other:
        for name in saved.namelist():
            other.writestr(
                name, re.sub(rb"cpathlib[\w.]*\nPosixPath", f"c{module}\n{kind}".encode(), saved.read(name))
            )
    assert read_weights(tmp_path / "b.pt")["args"] == {"from": "/runs/a b/latest.pt"}
