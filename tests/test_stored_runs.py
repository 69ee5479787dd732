"""Runs that earlier releases wrote must resume and load. Each archive in stored_runs/ holds one, with its data.

Never make one anew to get a test to pass. For a new recipe, or a new format, add one:

    PYTHONPATH=tests python tests/test_stored_runs.py RECIPE
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
from support import cli, column, contents, succeed

import researchkit as rk
from researchkit.engine.recipe import find_recipe

FOLDER = Path(__file__).with_name("stored_runs")
STORED, RESUMED = 4, 8  # steps
KEYS = ("loss", "lr", "grad_norm", "samples_seen", "val/loss")
SMALLER = {
    "grasp": {"image_encoder": "clip", "image_width": 2, "encoder_norm": "frozen", "vocabulary": 100},
    "views": {"ema_decay": 0.0, "middle_patch": 1},
}


def summary(model):
    return {
        name: tensor.double().abs().mean().item() for name, tensor in model.state_dict().items() if tensor.numel()
    }


def go_on(recipe):
    """Resume the run in the working folder, and say what it logged and what its model was before and after."""
    before = summary(rk.load("run/model"))
    assert summary(rk.load("run")) == before
    resumed = succeed(cli(recipe, "train", "--config", "run/config.yaml", "--steps", RESUMED))
    assert f"resuming from step {STORED}" in resumed.err
    logged = {f"{key} {step}": value for key in KEYS for step, value in column("run", key).items()}
    return {"before": before, "logged": logged, "after": summary(rk.load("run/model"))}


@pytest.mark.parametrize("archive", sorted(FOLDER.glob("*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_run_loads_and_resumes(archive, tmp_path, monkeypatch):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    succeed(cli(expected["recipe"], "predict", "run/model", *expected["predict"]))
    assert contents(expected["predict"][-1])
    for name, values in go_on(expected["recipe"]).items():
        assert values == pytest.approx(expected[name], rel=1e-3, abs=1e-4), name


def test_every_recipe_has_one():
    stored = {path.name.split("-")[0] for path in FOLDER.glob("*.tar.xz")}
    ours = [entry for entry in entry_points(group="researchkit.recipes") if entry.module.startswith("researchkit.")]
    assert stored == {entry.name for entry in ours}


def anonymous(header):
    return header.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def store(recipe):
    archive = FOLDER / f"{recipe}-{rk.__version__}.tar.xz"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        example = find_recipe(recipe).example(Path("data"))
        settings = {"steps": STORED, "log_every": 1, "eval_every": STORED, "ema_decay": 0.9, "device": "cpu"}
        settings = example.settings | settings | SMALLER.get(recipe, {})
        rk.learner(recipe, data=example.data, out="run", **settings).run()
        shutil.rmtree("run/code")
        for name in ("env.json", "log.txt", ".lock"):
            Path("run", name).unlink()
        config = Path("run/config.yaml")
        config.write_text(config.read_text().replace(str(Path.cwd()), ".."))
        with tarfile.open(archive, "x:xz") as tar:
            for name in ("data", "run"):
                tar.add(name, filter=anonymous)
            predict = [*example.predict_flags, "--out", example.predict_out]
            Path("expected.json").write_text(json.dumps({"recipe": recipe, "predict": predict, **go_on(recipe)}))
            tar.add("expected.json", filter=anonymous)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        store(name)
