"""Runs that earlier releases wrote must resume and load. Each archive in stored_runs/ holds one, with its data.

Never make one anew to get a test to pass. For a new recipe, or a new format, add one:

    PYTHONPATH=tests python tests/test_stored_runs.py RECIPE
"""

import csv
import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from dataclasses import make_dataclass
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from support import cli, column, contents, make_twins, succeed

import researchkit as rk
from researchkit.cli.flags import as_flags
from researchkit.engine.recipe import find_recipe

FOLDER = Path(__file__).with_name("stored_runs")
STORED, RESUMED = 4, 8  # steps
KEYS = ("loss", "lr", "grad_norm", "samples_seen", "val/loss")
SETTINGS = {
    "encoder": {"val_share": 0.3},
    "groupdiff": {"val_share": 0.3},
    "grasp": {"image_encoder": "clip", "image_width": 2, "encoder_norm": "frozen", "vocabulary": 100},
    "views": {"ema_decay": 0.0, "middle_patch": 1, "val_share": 0.3},
}


def summary(model):
    return {
        name: tensor.double().abs().mean().item() for name, tensor in model.state_dict().items() if tensor.numel()
    }


def go_on(command):
    """Resume the run in the working folder, and say what it logged and what its model was before and after."""
    before = summary(rk.load("run/model"))
    assert summary(rk.load("run")) == before
    assert f"resuming from step {STORED}" in succeed(cli(*command)).err
    logged = {f"{key} {step}": value for key in KEYS for step, value in column("run", key).items()}
    return {"before": before, "logged": logged, "after": summary(rk.load("run/model"))}


@pytest.fixture(params=sorted(FOLDER.glob("*.tar.xz")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """What the release that stored the run made of it. The run and its data are in the working folder."""
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_goes_on(command, expected):
    for name, values in go_on(command).items():
        assert values == pytest.approx(expected[name], rel=1e-3, abs=1e-4), name


def test_a_stored_run_loads_and_its_original_command_resumes_it(expected):
    succeed(cli(expected["recipe"], "predict", "run/model", *expected["predict"]))
    assert contents(expected["predict"][-1])
    assert_goes_on(expected["command"], expected)


def test_a_fork_of_a_stored_run_validates_on_nothing_that_it_trained_on(expected):
    def bytes_of(learn, name):
        splits = learn.recipe.sample_splits()
        return {
            json.dumps(sorted(map(repr, contents(splits.index.where(row)).values()))) for row in splits.rows[name]
        }

    for file in Path("data").rglob("*.heic"):
        file.unlink()
    data = expected["command"][expected["command"].index("--data") + 1]
    parent = rk.learner(expected["recipe"], data=data, out="run")
    fork = rk.learner(expected["recipe"], data=data, fork_from="run", out="fork", steps=STORED + 1).run()
    assert bytes_of(parent, "train") & bytes_of(parent, "val") and fork.config.reader_version == 2
    assert not bytes_of(parent, "train") & bytes_of(fork, "val")
    assert rk.learner(expected["recipe"], out="fork").identity == fork.identity
    assert "was not checked" in " ".join(cli("compare", "run", "--json").json()["notes"])


def test_a_stored_run_resumes_from_its_config(expected):
    assert_goes_on([expected["recipe"], "train", "--config", "run/config.yaml"], expected)


def as_a_later_release(recipe, monkeypatch):
    """Change the recipe's defaults and its presets, in settings that its command does and does not name."""
    kind = find_recipe(recipe)
    defaults = {"seed": 7, "momentum": 0.5, "decay_power": 3.0, "keep_every": 1, "max_val_batches": 0}
    fields = [(name, kind.config_class.hints()[name], value) for name, value in defaults.items()]
    later = make_dataclass("Later", fields, bases=(kind.config_class,), frozen=True, kw_only=True)
    changes = {"lr": 0.5, "batch_size": 6, "schedule": "onecycle", "epochs": 3, "clip_norm": 0.01, "ema_decay": 0.1}
    tiny = {name: value for name, value in kind.presets["tiny"].items() if name != "steps"}
    monkeypatch.setattr(kind, "config_class", later)
    monkeypatch.setattr(kind, "presets", {**kind.presets, "tiny": tiny | changes})


def test_a_stored_run_outlives_its_preset_and_its_defaults(expected, monkeypatch):
    as_a_later_release(expected["recipe"], monkeypatch)
    assert_goes_on([*expected["command"], "--preset", "tiny"], expected)
    assert Path("run/log.txt").read_text().count("keeps the earlier rules") == 1
    assert cli(expected["recipe"], "train", "--out", "run", "--json").json()["status"] == "already finished"


def test_every_recipe_has_one():
    stored = {path.name.split("-")[0] for path in FOLDER.glob("*.tar.xz")}
    ours = [entry for entry in entry_points(group="researchkit.recipes") if entry.module.startswith("researchkit.")]
    assert stored == {entry.name for entry in ours}


def anonymous(header):
    return header.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


class Stop(Callback):
    def after_batch(self):
        self.learn.stopping |= self.training and self.learn.step == STORED


def rewrite_table(path, change):
    with path.open(newline="", encoding="utf-8") as file:
        rows = [row | change(number, row) for number, row in enumerate(csv.DictReader(file))]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def made_untidy(recipe, data):
    """Give the data what one release may read otherwise than another: copies, HEIC, spans, other languages."""
    data = data / "train" if recipe == "encoder" else data
    make_twins(data)
    if recipe == "motion":
        rewrite_table(data / "captions.csv", lambda number, row: {"start": 0, "end": 0.3})
    elif recipe == "grasp":
        rewrite_table(
            data / "grasps.csv", lambda number, row: {"text": f"{row['text']} 左边"} if number % 2 else {}
        )
    else:
        max(data.rglob("*.png")).with_name("phone.heic").write_bytes(b"never read")
    return data


def store(recipe):
    archive = FOLDER / f"{recipe}-{rk.__version__}.tar.xz"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        example = find_recipe(recipe).example(Path("data"))
        settings = {"steps": RESUMED, "log_every": 1, "eval_every": STORED, "ema_decay": 0.9, "device": "cpu"}
        settings = example.settings | settings | SETTINGS.get(recipe, {})
        settings |= {"data": str(made_untidy(recipe, example.data)), "out": "run"}
        flat = {name: np.ravel(value).tolist() for name, value in settings.items() if isinstance(value, list)}
        command = [recipe, "train", *as_flags(settings | flat)]
        rk.learner(recipe, cbs=Stop(), **settings).run()
        shutil.rmtree("run/code")
        for name in ("env.json", "log.txt", ".lock"):
            Path("run", name).unlink()
        config = Path("run/config.yaml")
        config.write_text(config.read_text().replace(str(Path.cwd()), ".."))
        with tarfile.open(archive, "x:xz") as tar:
            for name in ("data", "run"):
                tar.add(name, filter=anonymous)
            predict = [*example.predict_flags, "--out", example.predict_out]
            expected = {"recipe": recipe, "predict": predict, "command": command, **go_on(command)}
            Path("expected.json").write_text(json.dumps(expected))
            tar.add("expected.json", filter=anonymous)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        store(name)
