"""Which runs `compare` takes for seeds of one experiment, and what becomes of secrets in a user's code."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from support import cli, contents

import researchkit as rk
from researchkit.core.secrets import redact, secret_line
from researchkit.engine.runs.folder import command_line
from researchkit.engine.synthetic import SineFit
from researchkit.engine.train.launch import pickled
from researchkit.engine.verbs.export import export_model


def train(out, seed=0, recipe=SineFit, steps=2, **more):
    return rk.learner(recipe, out=out, seed=seed, steps=steps, log_every=1, eval_every=0, **more).run()


def rows(*runs):
    return sorted(rk.compare(*runs)["runs"])


def cell(source, **values):
    """The names that a notebook's cell defines."""
    names = {"__name__": "__main__", **values}
    exec("import argparse, torch\nfrom fastai.callback.core import Callback\n" + source, names)
    return names


CELLS = {
    "a number": "def loss(a, b): return {} * (a - b) ** 2",
    "a global": "SCALE = {}\ndef loss(a, b): return SCALE * (a - b) ** 2",
    "a helper": "def power(x): return x.abs() ** {}\ndef loss(a, b): return power(a - b)",
    "a default": "def loss(a, b, scale={}): return scale * (a - b) ** 2",
    "a closure": "loss = (lambda w: lambda a, b: w * (a - b) ** 2)(torch.tensor({}.0))",
    "a decorated function": "@torch.enable_grad()\ndef loss(a, b): return {} * (a - b) ** 2",
    "a namespace": "args = argparse.Namespace(seed=seed, w={})\ndef loss(a, b): return args.w * (a - b) ** 2",
    "a library's loss": "loss = torch.nn.HuberLoss('none', delta={})",
    "a moved attribute": """
class Loss(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.w = torch.tensor(weight)
    def forward(self, a, b):
        self.w = self.w.to(a.device)
        return self.w * (a - b) ** 2
loss = Loss({}.0)""",
    "a network": """
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x) * {}
model = Net(1, 1)""",
    "a callback": """
seen = []
class Damp(Callback):
    def __init__(self, by): self.by, self.calls = by, 0
    def after_backward(self):
        self.calls += 1
        seen.append(self.by)
cbs = Damp({})""",
    "a recipe": """
from researchkit.engine.synthetic import SineFit
class Mine(SineFit):
    def param_options(self, name, parameter): return super().param_options(name, parameter * {})
recipe = Mine""",
}


def parts_of(kind, value, seed):
    names = cell(CELLS[kind].format(value), seed=seed)
    return {name: names[name] for name in ("loss", "model", "cbs", "recipe") if name in names}


QUICK = ("a global", "a helper", "a closure", "a recipe")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in CELLS]
)
def test_cells_are_pooled_only_if_they_compute_the_same(kind, tmp_path):
    train(tmp_path / "a", 0, **parts_of(kind, 1, 0))
    train(tmp_path / "b", 1, **pickle.loads(pickled(parts_of(kind, 1, 1))))  # as `rk.launch` sends them
    train(tmp_path / "c", 2, **parts_of(kind, 2, 2))
    assert rows(tmp_path) == ["a, b", "c"]


def test_resuming_parts_a_run_only_if_its_code_has_changed(tmp_path):
    train(tmp_path / "a", 0, steps=4, **parts_of("a callback", 1, 0))
    parts = parts_of("a callback", 1, 1)
    for steps in (2, 4):
        train(tmp_path / "b", 1, steps=steps, schedule_steps=4, **parts)
        train(tmp_path / "c", 2, steps=steps, schedule_steps=4, **parts_of("a callback", steps // 2, 2))
    assert rows(tmp_path) == ["a, b", "c"]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """`write(name=source)` makes modules, as a new process would find them."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_modules(**sources):
        for name, source in sources.items():
            (folder / f"{name}.py").write_text(source)
        for path in folder.glob("*.py"):
            sys.modules.pop(path.stem, None)

    yield write_modules
    write_modules()


def as_first_release_stored(run):
    (run / "code.json").unlink()
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["reader_version"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))


def test_modules_count_with_what_they_import(write, tmp_path):
    source = "def loss(a, b):\n    from my_scale import SCALE\n    return SCALE * (a - b) ** 2"
    for seed, scale in enumerate(["1", "1  # a comment", "100", "100"]):
        write(my_loss=source, my_scale=f"SCALE = {scale}")
        train(tmp_path / "runs" / str(seed), seed, loss="my_loss:loss")
    assert rows(tmp_path / "runs") == ["0, 1", "2, 3"]
    for seed in "023":
        as_first_release_stored(tmp_path / "runs" / seed)
    frame = rk.compare(tmp_path / "runs")
    assert frame[["reader_version", "runs"]].values.tolist() == [[1, "0"], [1, "2, 3"], [2, "1"]]


@pytest.mark.slow
def test_forks_of_other_code_are_not_repeats(tmp_path):
    for seed, value in enumerate([1, 1, 2]):
        train(tmp_path / str(seed), seed, **parts_of("a number", value, seed))
        fork = {"fork_from": tmp_path / str(seed), **parts_of("a number", 1, seed)}
        train(tmp_path / "forks" / str(seed), seed, steps=3, **fork)
    assert rows(tmp_path / "forks") == ["0, 1", "2"]


@pytest.mark.slow
def test_starting_weights_are_known_by_their_values(tmp_path):
    for seed, (source, place) in enumerate([(0, "here"), (0, "there"), (1, "here")]):
        train(tmp_path / f"source{source}", source)
        export_model(SineFit, tmp_path / f"source{source}", tmp_path / place)
        train(tmp_path / "runs" / str(seed), seed, init_from=tmp_path / place)
    assert rows(tmp_path / "runs") == ["0, 1", "2"]


def test_runs_of_one_seed_count_as_one(tmp_path):
    train(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (row,) = cli("compare", tmp_path, "--json").json()["rows"]
    assert row["metrics"]["loss"]["std"] is None and row["n"] == 1
    train(tmp_path / "c", seed=1)
    assert rk.compare(tmp_path)["loss std"][0] == rk.compare(tmp_path / "a", tmp_path / "c")["loss std"][0]


def test_a_protocol_reaches_every_form_of_the_table(tmp_path):
    train(run := tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 2, "val/fid": 1.0, "val/protocol": "on training data"}) + "\n")
    files = {"csv": tmp_path / "t.csv", "latex": tmp_path / "t.tex", "curves": tmp_path / "t.svg"}
    assert rk.compare(run, **files)["val/fid protocol"].tolist() == ["on training data"]
    assert all("on training data" in file.read_text() for file in files.values())


NETWORK = "import torch\n{}\nclass Net(torch.nn.Linear):\n    def __init__(self): super().__init__(1, 1)"


@pytest.mark.parametrize(
    "line, expected", [("import my_helper", "imports my_helper"), ("KEY = 'REDACTED'", "line 2, was altered")]
)
def test_an_older_runs_copy_is_not_shipped_incomplete_or_altered(write, tmp_path, line, expected):
    write(my_network=NETWORK.format(line), my_helper="")
    train(run := tmp_path / "run", model="my_network:Net")
    as_first_release_stored(run)
    (run / "code" / "my_helper.py").unlink(missing_ok=True)
    with pytest.raises(rk.UserError, match=expected):
        export_model(SineFit, run, tmp_path / "exported")


@pytest.mark.slow
def test_a_run_whose_copy_lacks_a_module_opens_with_the_users_own(write, tmp_path):
    write(my_network=NETWORK.format("import my_helper"), my_helper=f"HUB = 'hf_{'a' * 34}'")
    learn = train(tmp_path / "run", model="my_network:Net")
    write()
    assert torch.equal(rk.load(tmp_path / "run", recipe=SineFit, trust_code=True).predict([1]), learn.predict([1]))
    with pytest.raises(rk.UserError, match="my_helper.py, line 1, holds a secret"):
        export_model(SineFit, tmp_path / "run", tmp_path / "exported")


RANDOM = "a1B2c3D4e5" * 4
SECRETS = [
    ("x = '{}'", "hf_" + RANDOM[:34]),
    ("# {}", "ghp_" + RANDOM[:36]),
    ("x = '{}'", "github_pat_" + RANDOM),
    ("x = '{}'", "sk-" + "proj-" + RANDOM),
    ("x = '{}'", "AKIA" + RANDOM[:16].upper()),
    ("aws_secret_access_key='{}'", "wJalr/" + RANDOM[:34]),
    ("wandb.login(key='{}')", "3f" * 20),
    ("os.environ['WANDB_API_KEY'] = '{}'", "3f" * 20),
    ("os.environ.setdefault('WANDB_API_KEY', '{}')", "3f" * 20),
    ("password: str = '{}'", "sword" + "fish"),
    ("url = 'https://ada:{}@example.org/a.pt'", "p@ss" + "word1"),
    ("url = 'https://example.org/a.pt?token={}'", RANDOM),
    ("Net(token='{}')", RANDOM[:16]),
    ("WANDB = '{}'", "3f" * 20),
    ("Notify(url='https://hooks.slack.com/services/{}')", "T0123/B0456/" + RANDOM[:24]),
]


@pytest.mark.parametrize("line, secret", SECRETS, ids=[line for line, _ in SECRETS])
def test_secrets_are_found(line, secret):
    text = line.format(secret)
    assert secret_line(f"import os\n{text}") == 2
    assert redact(text) == line.format("REDACTED") == redact(redact(text))
    assert secret not in command_line(["train", "--model", text])


def test_a_key_that_was_not_stored_is_not_replaced_by_its_default(write, tmp_path):
    write(keyed="import torch\ndef net(feature_key='plain'):\n    return torch.nn.Linear(1, 1)")
    train(tmp_path / "run", model=f"keyed:net(feature_key='{RANDOM}')")
    with pytest.raises(rk.UserError, match="feature_key of net looked like a secret"):
        rk.load(tmp_path / "run", recipe=SineFit, trust_code=True)


def test_ordinary_code_holds_no_secret():
    ordinary = """
POOL_KEY = "mean_of_all_patch_tokens"
Net(feature_key='resnet50x16layer4', weights_key="efficientnetb7ns600", RUN_KEY="run20240115143000")
key = "model.diffusion_model.input_blocks.0.0.weight"
load(revision="0123456789abcdef0123456789abcdef01234567", token=os.environ["HF_TOKEN"], pad_token="<|endoftext|>")
hf_hub_download_with_a_very_long_name_indeed(password=arguments.password, url=f"https://{user}:{password}@host")
"""
    assert secret_line(ordinary) is None
    for path in Path(rk.__file__).parent.rglob("*.py"):
        assert secret_line(path.read_text()) is None, path


def test_a_companion_travels_without_the_place_that_it_was_loaded_from(tmp_path):
    from researchkit.engine.verbs.export import _copy_pretrained

    (tmp_path / "vae").mkdir()
    (tmp_path / "vae" / "config.json").write_text(json.dumps({"_name_or_path": f"{Path.home()}/vae"}))
    _copy_pretrained(tmp_path / "vae", tmp_path / "copy")
    assert json.loads(contents(tmp_path / "copy")["config.json"]) == {"_name_or_path": "~/vae"}
