"""Sweeps, a wandb agent, the Hub and a notebook's own loss, in real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import yaml
from servers import Hub, WandbSweep, serving
from small_models import save_autoencoder, save_image_encoder
from support import PATIENCE, assert_agree, assert_identical, cli, column, command, contents, losses, spawn, succeed

import researchkit as rk
from researchkit.core.files import exclusive_lock
from researchkit.engine.recipe import find_recipe

BASE = {"data": "data", "steps": 12, "log_every": 1, "save_every": 3, "eval_every": 12, "device": "cpu"}
PARTS = """
import os, pathlib, signal, time
from fastai.callback.core import Callback

class Wait(Callback):
    '''Stand still once, in the middle of the third point, if a file asks for that.'''
    def after_batch(self):
        asked = pathlib.Path(__file__).with_name("wait")
        if asked.exists() and self.learn.step == 8 and self.learn.config.out.name == "lr=0.01,seed=0":
            asked.rename(asked.with_name("waiting"))
            deadline = time.monotonic() + 240
            while not self.learn.stopping and time.monotonic() < deadline:
                time.sleep(0.01)

class Die(Callback):
    def after_batch(self):
        if self.learn.config.seed == 0:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a sweep's file, beside data and a module. The folder's name would trouble a careless script."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = tmp_path / "it's $HOME 100%"
    settings = find_recipe("groupdiff").example(folder / "data").settings
    (folder / "sweep_parts.py").write_text(PARTS)

    def write(base=(), **rest):
        sweep = {"recipe": "groupdiff", "base": settings | BASE | dict(base), **rest}
        (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep))
        return folder / "sweep.yaml"

    yield write
    sys.modules.pop("sweep_parts", None)


@pytest.mark.parametrize(
    "sweep, expected",
    [
        ({"grid": {"lr": [0.1, -1]}}, "lr cannot be -1"),
        ({"grid": {"lrr": [0.1]}}, "did you mean 'lr'"),
        ({"grid": {"lr": 0.1}}, "must have a list"),
        ({"grid": {"lr": []}}, "must have a list"),
        ({"grid": {"lr": [0.001, "1e-3"]}}, "lr=0.001,seed=0 twice"),
        ({"grid": {"width": [24, 25]}}, "point width=25"),
        ({"grid": {"schedule": ["cosine", "multistep"]}}, "needs --decay-at"),
        ({"grid": {"data": ["data", "dada"]}}, "dada does not exist"),
        ({"grid": {"loss": [None, "sweep_parts:nothing"]}}, "unknown loss 'nothing'"),
        ({"grid": {"preset": ["tiny", "tinny"]}}, "did you mean 'tiny'"),
        ({"grid": {"out": ["a"]}}, "cannot set out"),
        ({"grid": {"seed": [1]}, "seeds": [0]}, "both seed and seeds"),
        ({"seeds": [0, "one"]}, "seed cannot be 'one'"),
        ({"seeds": 3}, "must be a list"),
        ({"gird": {}}, "did you mean 'grid'"),
        ({"recipe": "groupdif"}, "did you mean 'groupdiff'"),
        ({"eval": {"cuont": 3}}, "did you mean 'count'"),
    ],
)
def test_a_sweep_is_checked_whole_before_its_first_run(project, tmp_path, sweep, expected):
    outcome = cli("sweep", project(**sweep), "--out", tmp_path / "runs")
    assert outcome.status == 2 and expected in outcome.err and not (tmp_path / "runs").exists()


def test_a_point_is_the_run_that_train_would_make(project, tmp_path):
    file = project({"steps": 3}, grid={"epochs": [0.5], "betas": [[0.8, 0.9]]}, seeds=[7])
    script = cli("sweep", file, "--out", tmp_path / "runs", "--slurm", "--json").json()["script"]
    assert os.listdir(tmp_path / "runs") == ["sweep.sbatch"]
    name = open(script).read().split("points=(")[1].split()[0]
    succeed(cli("sweep", file, "--out", tmp_path / "runs", "--point", name, "--dry-run"))
    assert not (tmp_path / "runs" / name).exists()
    succeed(cli("sweep", file, "--out", tmp_path / "runs", "--point", name))
    settings = yaml.safe_load(file.read_text())["base"] | {"data": file.parent / "data", "steps": None}
    rk.learner("groupdiff", out=tmp_path / "alone", **settings, epochs=0.5, betas=(0.8, 0.9), seed=7).run()
    assert_identical(tmp_path / "runs" / name, tmp_path / "alone")
    before = contents(tmp_path / "runs" / name)
    assert cli("sweep", file, "--out", tmp_path / "runs", "--json").json()["finished"] == [name]
    assert contents(tmp_path / "runs" / name) == before


@pytest.mark.slow
def test_a_killed_sweep_ends_with_the_table_of_an_unbroken_one(project, tmp_path, typeset):
    file = project({"cbs": "sweep_parts:Wait"}, grid={"lr": [0.001, 0.01]}, seeds=[0, 1])
    unbroken, broken = spawn("sweep", file, "--out", tmp_path / "whole", "--json").json(), tmp_path / "broken"
    for number, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 128 + signal.SIGTERM)]:
        (file.parent / "wait").touch()
        with subprocess.Popen(command("sweep", file, "--out", broken)) as sweep:
            deadline = time.monotonic() + PATIENCE
            while (file.parent / "wait").exists() and sweep.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            sweep.send_signal(number)
        assert sweep.returncode == status
        with exclusive_lock(broken / "lr=0.01,seed=0" / ".lock", timeout=5):  # the point went with its sweep
            saved = max(path.name for path in (broken / "lr=0.01,seed=0" / "checkpoints").glob("step_*"))
        assert (
            saved == f"step_{6 if number == signal.SIGKILL else 8:08d}" and not (broken / "lr=0.01,seed=1").exists()
        )
    assert spawn("sweep", file, "--out", broken, "--json").json() == unbroken
    assert [(row["settings"], len(row["runs"])) for row in unbroken["rows"]] == [
        ({"lr": 0.001}, 2),
        ({"lr": 0.01}, 2),
    ]
    assert all(row["metrics"]["loss"]["std"] > 0 for row in unbroken["rows"])
    for folder in ("whole", "broken"):
        table = cli("compare", tmp_path / folder, "--latex", tmp_path / f"{folder}.tex", "--json").json()
        assert table["rows"] == unbroken["rows"]
    assert contents(tmp_path / "whole.tex") == contents(tmp_path / "broken.tex")
    assert f"{unbroken['rows'][1]['metrics']['loss']['mean']:.4g}" in typeset(tmp_path / "broken.tex")


@pytest.mark.slow
def test_a_pattern_that_only_the_model_can_refute_stops_a_sweep_before_it_trains(project, tmp_path, capfd):
    file = project(grid={"freeze": [[], "blokcs"]}, seeds=[0, 1])
    assert len(cli("sweep", file, "--out", tmp_path / "runs", "--dry-run", "--json").json()["points"]) == 4
    outcome = cli("sweep", file, "--out", tmp_path / "runs")
    assert outcome.status == 2 and "freeze=blokcs,seed=0" in outcome.err and not (tmp_path / "runs").exists()
    assert "did you mean 'blocks'" in capfd.readouterr().err


@pytest.mark.slow
def test_one_failed_point_does_not_stop_the_rest(project, tmp_path):
    scoring = {"extractor": str(save_image_encoder(tmp_path / "extractor"))}
    file = project({"cbs": "sweep_parts:Die", "steps": 2}, seeds=[0, 1], eval=scoring)
    outcome = cli("sweep", file, "--out", tmp_path / "runs", "--json")
    facts = json.loads(outcome.out)
    assert (outcome.status, facts["failed"], facts["finished"]) == (1, ["seed=0"], ["seed=1"])
    assert facts["rows"][0]["metrics"]["eval/fid"]["mean"] > 0


@pytest.mark.slow
def test_a_slurm_task_trains_its_point_on_two_processes(project, tmp_path):
    file, runs = project({"steps": 3}, seeds=[4, 5]), tmp_path / "my runs"
    script = cli("sweep", file, "--out", runs, "--slurm", "--processes", 2, "--json").json()["script"]
    assert "#SBATCH --array=0-1\n" in open(script).read()
    subprocess.run(["bash", script], env=os.environ | {"SLURM_ARRAY_TASK_ID": "1"}, check=True, timeout=PATIENCE)
    assert sorted(os.listdir(runs)) == ["seed=5", "sweep.sbatch"]
    assert json.loads((runs / "seed=5" / "env.json").read_text())["processes"] == 2
    succeed(cli("sweep", file, "--out", tmp_path / "alone", "--point", "seed=5"))
    assert_agree(runs / "seed=5", tmp_path / "alone" / "seed=5")


@pytest.mark.slow
@pytest.mark.parametrize("processes", [None, 2])
def test_a_wandb_agent_drives_train(project, tmp_path, processes):
    file = project({"steps": 3})
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text())["base"]))
    train = command("groupdiff", "train", "--config", file, "--out", tmp_path / "runs", processes=processes)
    trials = {"one": {"lr": 1e-05, "batch_size": 8, "flip": True, "betas": [0.8, 0.9], "schedule": "linear"}}
    trials |= {} if processes else {"two": {"lr": 0.01, "flip": False}}
    with serving(WandbSweep(["${env}", "WANDB_MODE=offline", *train, "${args}"], trials)) as address:
        env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        env |= {"WANDB_BASE_URL": address, "WANDB_API_KEY": "k" * 40, "WANDB_ERROR_REPORTING": "false"}
        env |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
        agent = [sys.executable, "-m", "wandb", "agent", "--count", str(len(trials)), "me/project/sweep"]
        done = subprocess.run(agent, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and sorted(os.listdir(tmp_path / "runs")) == list(trials), done.stderr
    for name, values in trials.items():
        run = tmp_path / "runs" / name
        assert yaml.safe_load((run / "config.yaml").read_text()).items() >= values.items()
        assert json.loads((run / "env.json").read_text())["processes"] == (processes or 1) and max(losses(run)) == 3
        (sent,) = run.glob("wandb/offline-run-*/*.wandb")  # by the main process alone, as the agent's own run
        assert sent.name == f"run-{name}.wandb" and b"grad_norm" in sent.read_bytes(), done.stderr


@pytest.mark.slow
def test_a_model_goes_to_the_hub_and_comes_back_by_name(project, tmp_path):
    file, home, hub = project({"steps": 2, "patch_size": 2}), tmp_path / "home", Hub()
    settings = yaml.safe_load(file.read_text())["base"] | {"data": file.parent / "data"}
    rk.learner("groupdiff", out=home / "run", tokenizer=save_autoencoder(home / "vae"), **settings).run()
    succeed(cli("groupdiff", "predict", home / "run", "--count", 4, "--out", tmp_path / "here"))
    hub.files["them/llm"] = {"config.json": b"{}", "model.safetensors": b"huge"}
    with serving(hub) as address:
        env = {
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
        }
        env |= {
            "HF_TOKEN": hub.token,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        export = ("groupdiff", "export", home / "run", "--out", home / "shared", "--push", "me/digits")
        refused = spawn(*export, env=env | {"HF_TOKEN": (wrong := "hf_" + "w" * 34)})
        assert refused.status == 2 and "cannot upload to me/digits" in refused.err and wrong not in refused.err
        assert spawn(*export, "--json", env=env).json()["uploaded"] == f"{address}/me/digits"
        assert (
            hub.files["me/digits"] == contents(home / "shared")
            and "autoencoder/config.json" in hub.files["me/digits"]
        )
        assert hub.created[0].get("private") or hub.created[0]["visibility"] == "private"
        assert not any(hub.token.encode() in content for content in contents(home).values())
        shutil.rmtree(home)
        succeed(spawn("groupdiff", "predict", "me/digits", "--count", 4, "--out", tmp_path / "there", env=env))
        assert contents(tmp_path / "there") == contents(tmp_path / "here")
        (script := tmp_path / "load.py").write_text(
            "import researchkit as rk\nprint(rk.load('me/digits@main').classes)\n"
            "for name in ('me/digts', 'them/llm'):\n    try: rk.load(name)\n    except rk.UserError as e: print(e)"
        )
        classes, missing, foreign = succeed(spawn(script=script, env=env)).out.splitlines()
    assert classes == "['0', '1', '2']" and "me/digts does not exist" in missing and "not a researchkit" in foreign
    assert "them/llm/model.safetensors" not in hub.fetched


CELLS = """
import researchkit as rk, time, pathlib
from fastai.callback.core import Callback
SCALE = 3
def absolute(output, x0, x_t, t, noise):
    return {"cell": SCALE * (output - (noise - x0)).abs().mean((1, 2, 3))}
class Wait(Callback):
    def after_batch(self):
        if self.learn.step == 5:
            pathlib.Path(f"waiting{self.learn.world.rank}").touch()
            deadline = time.monotonic() + 240
            while not self.learn.stopping and time.monotonic() < deadline:
                time.sleep(0.01)
def launch(out, **more):
    return rk.launch("groupdiff", processes=2, config="run.yaml", out=out, loss=absolute, **more)
"""


@pytest.mark.slow
def test_a_loss_from_a_cell_is_launched_interrupted_resumed_and_reloaded(project):
    from jupyter_client.manager import start_new_kernel

    file = project()
    (folder := file.parent).joinpath("run.yaml").write_text(
        yaml.safe_dump(yaml.safe_load(file.read_text())["base"])
    )
    kernel, client = start_new_kernel(cwd=str(folder))

    def run(cell):
        reply = client.execute_interactive(cell, timeout=PATIENCE, output_hook=lambda _: None)["content"]
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))

    try:
        run(CELLS)
        client.execute("launch('broken', cbs=Wait())", stop_on_error=False)
        deadline = time.monotonic() + PATIENCE
        while len(list(folder.glob("waiting?"))) < 2:
            assert time.monotonic() < deadline, "the ranks never reached step 5"
            time.sleep(0.05)
        kernel.interrupt_kernel()
        assert client.get_shell_msg(timeout=PATIENCE)["content"].get("ename") == "KeyboardInterrupt"
        assert max(losses(folder / "broken")) == 5 and (folder / "broken/checkpoints/step_00000005").exists()
        run("launch('broken')")
        run("launch('whole')")
        run("import numpy as np; np.save('drawn.npy', rk.load('broken').predict('1', 4))")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert_identical(folder / "broken", folder / "whole")
    assert column(folder / "broken", "cell") == pytest.approx(losses(folder / "broken"), rel=1e-5)
    assert (
        len(losses(folder / "broken")) == 12 and "resuming from step 5" in (folder / "broken/log.txt").read_text()
    )
    assert np.array_equal(np.load(folder / "drawn.npy"), rk.load(folder / "whole").predict("1", 4))
