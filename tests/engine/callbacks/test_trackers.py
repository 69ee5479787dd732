"""The real wandb client, offline: what it is given, and that it can fail without harm."""

import json
import struct

import numpy as np
import psutil
import pytest
import yaml
from fastai.callback.core import Callback
from jobs import on_ranks
from support import column, contents, losses, spawn, succeed

import researchkit as rk
from researchkit.engine.synthetic import SineFit

KEY = "0123456789abcdef" * 2 + "01234567"
SCRIPT = f"""
import sys
import researchkit as rk
from researchkit.engine.synthetic import SineFit

API_KEY = "{KEY}"

class Mine(SineFit):
    pass

rk.learner(Mine, out=sys.argv[1], steps=10, wandb=True, tensorboard=True).run()
"""


@pytest.fixture
def offline(tmp_path):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    return {"WANDB_MODE": "offline", "WANDB_API_KEY": KEY, "WANDB_ERROR_REPORTING": "false", **folders}


def wandb_records(file):
    """The messages of an offline log: LevelDB's format, in which they are cut to fit blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message, at = message + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # a whole message, or its last part
            yield Record.FromString(message)
            message = b""


def history(records):
    rows = [record.history.item for record in records if record.HasField("history")]
    return [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


class Pictures(SineFit):
    def preview(self, model):
        frames = np.random.default_rng(0).integers(0, 255, (3, 16, 16, 3), "uint8")
        return {"grey": frames[0, ..., :1], "clip": frames}


def test_restarts_make_one_run_on_our_axis_with_pictures_and_videos(tmp_path, offline):
    run, logs = tmp_path / "run", []
    settings = {"out": run, "eval_every": 10, "log_every": 5, "wandb": True, "wandb_group": "trial"}
    for processes, steps in [(1, 10), (2, 20)]:
        on_ranks(processes, lambda steps=steps: rk.learner(Pictures, steps=steps, **settings).run(), offline)
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        logs.append(list(wandb_records(file)))
    opened = [record.run for log in logs for record in log if record.HasField("run")]
    assert len(logs) == 2
    assert {(one.run_id, one.run_group) for one in opened} == {
        (json.loads((run / "run.json").read_text())["id"], "trial")
    }
    assert all(any((r.metric.glob_name, r.metric.step_metric) == ("*", "step") for r in log) for log in logs)
    rows = history(logs[0] + logs[1])
    for key in ("loss", "lr", "val/mae"):
        assert [(row["step"], row[key]) for row in rows if key in row] == list(column(run, key).items())
    for name, kind in [("grey", "image-file"), ("clip", "video-file")]:
        shown = [row for row in rows if row.get(f"{name}/_type") == kind]
        assert [row["step"] for row in shown] == [10, 20]
        assert all(list(run.glob(f"wandb/offline-run-*/files/{row[f'{name}/path']}")) for row in shown)


def test_a_key_in_the_environment_the_command_and_the_source_is_nowhere_in_the_folder(tmp_path, offline):
    (tmp_path / "mine.py").write_text(SCRIPT)
    assert (
        "failed" not in succeed(spawn(run := tmp_path / "run", KEY, script=tmp_path / "mine.py", env=offline)).err
    )
    assert "mine.py is not copied" in (run / "log.txt").read_text() and list(run.glob("wandb/*/*.wandb"))
    assert [name for name, content in contents(run).items() if KEY.encode() in content] == []
    assert yaml.safe_load((run / "config.yaml").read_text())["wandb"]


def test_training_outlives_the_clients_service(tmp_path, offline):
    def kill_service(cb):
        if cb.learn.step == 10:
            (service,) = [child for child in psutil.Process().children() if "wandb-core" in child.name()]
            service.kill()
            service.wait()

    settings = {"out": tmp_path / "run", "steps": 30, "log_every": 1, "wandb": True}
    on_ranks(1, lambda: rk.learner(SineFit, cbs=Callback(after_step=kill_service), **settings).run(), offline)
    assert list(losses(tmp_path / "run")) == list(range(1, 31)) and (tmp_path / "run" / "model").exists()
    assert "Wandb failed, and training goes on without it" in (tmp_path / "run" / "log.txt").read_text()


def test_a_client_that_cannot_start_does_not_stop_training(tmp_path, monkeypatch):
    import wandb

    def refuse(**_):
        raise ConnectionError("no network")

    monkeypatch.setattr(wandb, "init", refuse)
    assert rk.learner(SineFit, out=tmp_path, steps=24, wandb=True).run().step == 24
    assert "Wandb failed, and training goes on without it: no network" in (tmp_path / "log.txt").read_text()
