"""Checkpoints, resuming and logging, on the smallest recipe."""

import json
import math
import resource
import shutil
from functools import partial

import pytest
import torch
from fastai.callback.core import (
    Callback,
    CancelBackwardException,
    CancelBatchException,
    CancelFitException,
    CancelStepException,
    CancelTrainException,
)
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation
from support import assert_identical, column, contents, losses, records, saved_steps
from torch import nn

import researchkit as rk
from researchkit.engine.plans import Shuffled
from researchkit.engine.runs.models import open_model
from researchkit.engine.synthetic import SineFit

BASE = {"steps": 24, "log_every": 1, "eval_every": 6, "save_every": 4, "ema_decay": 0.9, "device": "cpu"}


def learner(out, **settings):
    return rk.learner(SineFit, out=out, **BASE | settings)


def stop_at(step, error=KeyboardInterrupt, event="after_step"):
    def stop(cb):
        if cb.learn.step == step and cb.learn.training:
            raise error

    return Callback(**{event: stop})


@pytest.fixture
def run(tmp_path):
    learner(tmp_path / "run").run()
    return tmp_path / "run"


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd"])
def test_a_run_equals_a_loop_written_by_hand(tmp_path, optimizer):
    settings = {"optimizer": optimizer, "clip_norm": 0.3, "schedule": "cosine", "weight_decay": 0.1}
    learn = learner(tmp_path, micro_batch_size=5, **settings)
    network = learn.recipe.build_model({"width": 32})
    network.load_state_dict(learn.model.state_dict())
    average = {name: value.clone() for name, value in network.state_dict().items()}
    matrices, vectors = ([p for p in network.parameters() if p.ndim == ndim] for ndim in (2, 1))
    kinds = {
        "adamw": torch.optim.AdamW,
        "adam": torch.optim.Adam,
        "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    }
    opt = kinds[optimizer](
        [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}], lr=0.02
    )
    schedule, expected = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 24), []
    for step in range(24):
        parts = [micro["samples"] for micro in learn.dls.train.one_batch(step).micro_batches]
        x, y = (torch.cat([part[key] for part in parts]) for key in "xy")
        loss = nn.functional.mse_loss(network(x), y)
        opt.zero_grad()
        loss.backward()
        expected.append((loss.item(), nn.utils.clip_grad_norm_(network.parameters(), 0.3).item()))
        opt.step()
        schedule.step()
        decay = min(0.9, (step + 2) / (step + 11))
        average = {
            name: decay * average[name] + (1 - decay) * value for name, value in network.state_dict().items()
        }
    learn.run()
    logged = list(zip(losses(tmp_path).values(), column(tmp_path, "grad_norm").values(), strict=True))
    torch.testing.assert_close(logged, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(open_model(tmp_path, weights="raw").tensors, dict(network.state_dict()))
    torch.testing.assert_close(open_model(tmp_path).tensors, average)


def test_dropout_and_a_callbacks_state_resume_exactly(tmp_path):
    class Total(Callback):
        def __init__(self):
            self.sum, self.seen = torch.zeros(()), 0

        def after_step(self):
            self.sum, self.seen = self.sum + self.learn.loss, self.seen + 1

        def state_dict(self):
            return {"sum": self.sum, "seen": self.seen}

        def load_state_dict(self, state):
            self.sum, self.seen = state["sum"], state["seen"]

    def start(name, *cbs):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(1, 16), nn.Dropout(), nn.Linear(16, 1))
        return learner(tmp_path / name, model=network, micro_batch_size=8, cbs=[Total(), *cbs])

    whole = start("whole").run()
    with pytest.raises(KeyboardInterrupt):
        start("broken", stop_at(15)).run()
    resumed = start("broken").run()
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert (resumed.total.seen, resumed.total.sum) == (24, whole.total.sum)


def test_the_same_learner_goes_on_after_an_interrupt(tmp_path, run):
    interrupt = stop_at(15, event="after_backward")
    learn = learner(tmp_path / "broken", cbs=interrupt)
    with pytest.raises(KeyboardInterrupt):
        learn.run()
    learn.remove_cb(interrupt).run()
    assert_identical(tmp_path / "broken", run)


@pytest.mark.parametrize("event", ["before_batch", "after_loss", "after_step", "after_batch"])
@pytest.mark.parametrize("step", [5, 6])
def test_a_callback_may_stop_the_run_at_any_event(tmp_path, run, event, step):
    learner(tmp_path / "stopped", cbs=stop_at(step, CancelFitException, event)).run()
    assert open_model(tmp_path / "stopped" / "model").step == step
    learner(tmp_path / "stopped").run()
    assert_identical(tmp_path / "stopped", run)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "error, event",
    [(CancelBatchException, "before_batch"), (CancelBatchException, "before_step")]
    + [(CancelStepException, "before_step"), (CancelBackwardException, "before_backward")],
)
def test_a_callback_may_skip_an_update(tmp_path, error, event, precision):
    runs = [
        learner(tmp_path / str(step), precision=precision, cbs=stop_at(step, error, event)).run()
        for step in (20, 99)
    ]
    skipping, whole = (learn.state()["optimizer/model.network.0.bias/step"] for learn in runs)
    assert runs[0].step == 24 and skipping == whole - 1


def test_a_penalty_from_a_callback_is_trained_and_logged(tmp_path, run):
    def penalise(cb):
        cb.learn.loss_grad = cb.learn.loss_grad + (cb.model.network[2].bias - 5).square().sum()

    learn = learner(tmp_path / "penalised", cbs=Callback(after_loss=penalise)).run()
    assert losses(tmp_path / "penalised")[1] > losses(run)[1] + 20
    assert learn.model.network[2].bias > open_model(run, weights="raw").tensors["network.2.bias"] + 0.2


def test_fastais_csv_logger(tmp_path):
    learner(tmp_path / "run", cbs=CSVLogger(tmp_path / "history.csv")).run()
    header, *rows = (tmp_path / "history.csv").read_text().splitlines()
    assert header == "epoch,train_loss,valid_loss,time"
    assert [float(row.split(",")[2]) for row in rows] == list(column(tmp_path / "run", "val/loss").values())


@pytest.mark.parametrize("done", [0, 12])
def test_experiments_do_not_leak_into_the_run(tmp_path, run, done):
    if done:
        learner(tmp_path / "later", steps=done).run()
    learn = learner(tmp_path / "later")
    learn.fit_one_cycle(1, 0.1, wd=0.5)
    learn.run()
    assert_identical(tmp_path / "later", run)


def test_reloading_the_best_weights_does_not_reach_the_last_checkpoint(tmp_path, run):
    learn = learner(tmp_path / "saving", save_every=0, cbs=SaveModelCallback(min_delta=100))
    learn.path = tmp_path
    learn.run()
    assert_identical(tmp_path / "saving", run)
    assert learn.validate() == learner(tmp_path / "six", steps=6, ema_decay=0).run().scores


def test_a_rate_lowered_by_a_callback_stays_lowered_through_a_restart(tmp_path):
    def halve(cb):
        cb.opt.set_hyper("lr", cb.opt.hypers[-1]["lr"] / 2)

    for steps in (12, 18):
        learner(tmp_path, steps=steps, cbs=Callback(after_epoch=halve)).run()
    assert list(column(tmp_path, "lr").values()) == [0.02] * 6 + [0.01] * 6 + [0.005] * 6


def test_callbacks_named_like_the_learners_attributes(tmp_path, run):
    names = ("StepCallback", "StoppingCallback", "RunCallback", "ConfigCallback")
    cbs = [type(name, (Callback,), {})() for name in names]
    learner(tmp_path / "named", cbs=cbs).remove_cb(cbs[0]).run()
    assert_identical(tmp_path / "named", run)


def test_short_epochs_skip_no_batch(tmp_path, run):
    def cut(cb):
        if cb.training and cb.iter == 2:
            raise CancelTrainException

    learner(tmp_path / "short", cbs=Callback(before_batch=cut)).run()
    assert losses(tmp_path / "short") == losses(run)


def test_many_micro_batches_need_few_open_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        assert learner(tmp_path, steps=2, batch_size=256, micro_batch_size=1, workers=1).run().step == 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_moved_run_resumes_from_its_own_config(tmp_path, run):
    moved = run.rename(tmp_path / "moved")
    assert rk.learner(SineFit, config=moved / "config.yaml", steps=25).run().recorder.lrs == [0.02]
    assert not run.exists()


def test_what_does_not_fit_says_what_to_use(tmp_path):
    for attempt, advice in [
        (lambda learn: learn.get_preds(), "learn.predict"),
        (lambda learn: learn.freeze(), "freeze=PATTERN"),
        (lambda learn: learn.add_cb(GradientAccumulation()), "micro_batch_size"),
    ]:
        with pytest.raises(rk.UserError, match=advice):
            attempt(learner(tmp_path))


def test_one_lambda_is_not_another(tmp_path):
    learner(tmp_path, opt=lambda groups, lr: torch.optim.Adam(groups, lr)).run()
    with pytest.raises(rk.UserError, match="Adam and is now .*RMSprop"):
        learner(tmp_path, opt=lambda groups, lr: torch.optim.RMSprop(groups, lr))


def test_swapped_parts_are_used_and_needed_to_resume(tmp_path):
    parts = {"opt": torch.optim.RMSprop, "sampler": Shuffled(8, 4, seed=1)}
    learn = learner(tmp_path, **parts).run()
    assert "optimizer/model.network.0.bias/square_avg" in learn.state()
    assert column(tmp_path, "samples_seen")[24] == 24 * 4
    with pytest.raises(rk.UserError, match="the opt was RMSprop and is now the recipe's own"):
        learner(tmp_path, steps=30)


@pytest.mark.parametrize("length, steps", [({"epochs": 1.5}, 9), ({"samples": 100}, 7)])
def test_other_units_of_length(tmp_path, length, steps):
    assert rk.learner(SineFit, out=tmp_path, **length).run().step == steps


def test_an_endless_run_ends_only_when_stopped(tmp_path):
    learn = rk.learner(SineFit, out=tmp_path, endless=True, cbs=stop_at(333, CancelFitException, "after_batch"))
    assert learn.run().step == 333


def test_extensions_keep_the_schedule_and_the_stored_config_repeats_them(tmp_path):
    run, cosine = tmp_path / "run", {"schedule": "cosine", "min_lr": 0.001}
    learner(run, steps=12, **cosine).run()
    learner(run, steps=18, **cosine).run()
    learner(run, steps=24, cycle_start=18, cycle_lr=0.01, **cosine).run()
    learner(run, steps=30, cycle_start=24, **cosine).run()

    def cycle(peak, length):
        return [0.001 + (peak - 0.001) * (1 + math.cos(math.pi * k / length)) / 2 for k in range(length)]

    # A floor of a twentieth of the peak still learns, and so is held.
    expected = cycle(0.02, 12) + [0.001] * 6 + cycle(0.01, 6) + cycle(0.02, 6)
    assert list(column(run, "lr").values()) == pytest.approx(expected)
    rk.learner(SineFit, config=run / "config.yaml", out=tmp_path / "again").run()
    assert_identical(tmp_path / "again", run)


def test_the_best_of_each_score_survives_pruning_and_restarts(tmp_path):
    keeping = {"keep_best": ["val/loss", "val/mae:max"], "eval_every": 3, "keep_every": 10}
    for steps in (12, 24):
        learner(tmp_path, steps=steps, **keeping).run()
    loss, mae = column(tmp_path, "val/loss"), column(tmp_path, "val/mae")
    lowest, highest = min(loss, key=loss.get), max(mae, key=mae.get)
    assert open_model(tmp_path, "best").step == lowest and open_model(tmp_path, "best:val/mae").step == highest
    assert {10, 20, 24, lowest, highest} <= set(saved_steps(tmp_path)) <= {10, 20, 21, 24, lowest, highest}


def test_zero_disables(tmp_path):
    learner(tmp_path, log_every=0, eval_every=0, save_every=0).run()
    assert records(tmp_path) == [] and saved_steps(tmp_path) == [24]


@pytest.mark.parametrize(
    "file", ["weights.safetensors", "optimizer.safetensors", "ema.safetensors", "checkpoint.json"]
)
@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, run, file, damage):
    broken = shutil.copytree(run, tmp_path / "broken")
    path = broken / "checkpoints" / "step_00000024" / file
    content = bytearray(path.read_bytes())
    content[content.rindex(b"0.02") + 3 if file.endswith("json") else -1] ^= 1
    path.unlink()
    if damage != "delete":
        path.write_bytes(content[: len(content) // 2] if damage == "truncate" else content)
    learner(broken).run()
    assert_identical(broken, run)
    assert (broken / "checkpoints" / "damaged_step_00000024").exists() and file in (broken / "log.txt").read_text()


def test_a_run_never_starts_over_on_top_of_itself(run):
    for weights in run.glob("checkpoints/*/weights.safetensors"):
        weights.write_bytes(b"")
    with pytest.raises(rk.UserError, match="weights.safetensors is damaged"):
        learner(run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(rk.UserError, match="its checkpoints are gone"):
        learner(run)
    assert open_model(run).step == 24


def test_what_a_kill_left_half_done_is_finished(run):
    expected = contents(run / "model")
    (run / "model").rename(run / ".partial-model")
    (run / "checkpoints" / ".partial-123").mkdir()
    learner(run).run()
    assert contents(run / "model") == expected and not list(run.rglob(".partial*"))


@pytest.mark.parametrize("record", ["run.json", "checkpoints/step_00000024/checkpoint.json", "model/config.json"])
def test_newer_formats_are_refused_by_name(run, record):
    (run / record).write_text(json.dumps(json.loads((run / record).read_text()) | {"format_version": 99}))
    with pytest.raises(rk.UserError, match="format version 99"):
        rk.load(run / "model", recipe=SineFit) if record.startswith("model") else learner(run)
    assert 24 in saved_steps(run)


def test_other_peoples_files_are_never_replaced(tmp_path, run):
    (tmp_path / "project" / "code").mkdir(parents=True)
    with pytest.raises(rk.UserError, match="its code would be lost"):
        learner(tmp_path / "project")
    for folder in (tmp_path / "project", run):
        with pytest.raises(rk.UserError, match="holds other files"):
            open_model(run).write(folder)


def test_nothing_is_pickled(run):
    suffixes = {
        path.suffix for folder in ("checkpoints", "model") for path in (run / folder).rglob("*") if path.is_file()
    }
    assert suffixes == {".json", ".safetensors"}
