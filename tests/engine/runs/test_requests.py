"""Requests to the engine take effect or are refused, on the smallest recipe."""

import shutil

import own_parts
import pytest
import torch
from fastai.callback.core import Callback
from support import assert_identical, column, contents, saved_steps
from torch import nn

import researchkit as rk
from researchkit.cli.flags import parse_flags
from researchkit.engine.config import TrainConfig
from researchkit.engine.runs.models import open_model
from researchkit.engine.synthetic import SineFit

BASE = {"steps": 6, "log_every": 1, "eval_every": 2, "save_every": 2, "device": "cpu"}


def start(out, **settings):
    return rk.learner(SineFit, out=out, **BASE | settings)


def resume(out, **settings):
    return rk.learner(SineFit, out=out, **settings)


def test_what_a_command_leaves_out_comes_from_the_run_unless_it_was_for_one_command(tmp_path):
    for_the_run = {"lr": 0.1, "keep_last": 3, "micro_batch_size": 4, "cache_dir": tmp_path}
    first = start(tmp_path / "run", time_limit=9, workers=0, **for_the_run).run()
    later = resume(tmp_path / "run")
    assert later.config == first.config.updated({"time_limit": 0, "workers": None, "device": "auto"})
    assert later.run().outcome()["status"] == "already finished"


def test_a_named_preset_is_the_runs_own_until_another_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(SineFit, "presets", {"tiny": {"lr": 0.3}, "large": {"lr": 0.1}})
    start(tmp_path, preset="large").run()
    SineFit.presets["large"]["lr"] = 0.2
    assert resume(tmp_path).config.lr == resume(tmp_path, preset="large").config.lr == 0.1
    with pytest.raises(rk.UserError, match="lr was 0.1 and is now 0.3"):
        resume(tmp_path, preset="tiny")


def test_the_parts_that_a_run_names_are_imported_only_on_trust(tmp_path):
    start(tmp_path, opt="torch.optim:RMSprop", cbs="own_parts:Plans").run()
    with pytest.raises(rk.UserError, match="the opt was torch.optim:RMSprop"):
        resume(tmp_path, cbs="own_parts:Plans")
    assert isinstance(resume(tmp_path, trust_code=True).plans, own_parts.Plans)


def test_named_callbacks_are_dropped_only_on_purpose(tmp_path):
    start(tmp_path, cbs="own_parts:Plans").run()
    for others in (None, Callback()):
        with pytest.raises(rk.UserError, match="own_parts:Plans; add --trust-code .* --cbs ''"):
            resume(tmp_path, cbs=others)
    assert isinstance(resume(tmp_path, cbs=own_parts.Plans()).plans, own_parts.Plans)
    assert resume(tmp_path, config=tmp_path / "config.yaml").config.cbs == ("own_parts:Plans",)
    (flags,) = parse_flags("train", "", [TrainConfig()], ["--cbs", ""])
    assert resume(tmp_path, **flags).config.cbs == resume(tmp_path, cbs="").config.cbs == ()


def test_steps_that_were_stored_without_a_cycle_learn(tmp_path, monkeypatch):
    start(tmp_path, schedule="cosine").run()
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("researchkit.engine.train.learner.with_new_cycle", lambda config, *_: config)
        resume(tmp_path, steps=12, cbs=own_parts.Stop(8)).run()
    resume(tmp_path, cbs=own_parts.Stop(10)).run()
    resume(tmp_path).run()
    assert list(column(tmp_path, "lr").values())[6:] == pytest.approx(
        [0, 0, 0.02, 0.01707, 0.01, 0.00293], abs=1e-5
    )


def test_a_switch_that_is_off_by_default_can_be_turned_off():
    assert parse_flags("train", "", [TrainConfig()], ["--no-wandb"]) == [{"wandb": False}]


RUN_DOWN = [{"schedule": name} for name in ("linear", "cosine", "polynomial", "onecycle")]
RUN_DOWN += [{"schedule": "step", "decay_every": 2}, {"schedule": "multistep", "decay_at": [2, 4]}]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", RUN_DOWN, ids=lambda settings: settings["schedule"])
def test_any_schedule_that_has_run_down_gets_a_cycle(tmp_path, schedule):
    start(tmp_path, **schedule).run()
    for steps in (8, 10):
        resume(tmp_path, steps=steps).run()
    assert list(column(tmp_path, "lr").values())[6:] == pytest.approx([0.02, 0.01, 0.02, 0.01])


@pytest.mark.parametrize("settings", [{"warmup_steps": 900}, {"schedule": "restarts", "decay_every": 7}])
def test_a_schedule_that_will_rise_just_goes_on(tmp_path, settings):
    start(tmp_path / "extended", **settings).run()
    resume(tmp_path / "extended", steps=10).run()
    start(tmp_path / "whole", steps=10, **settings).run()
    assert_identical(tmp_path / "extended", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"epochs": 3}, {"samples": 288}, {"endless": True}], ids=str)
def test_a_cycle_follows_any_unit_of_length_and_resumes_exactly(tmp_path, length):
    start(tmp_path / "whole", schedule="cosine").run()
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    resume(tmp_path / "whole", cbs=own_parts.Stop(18), **length).run()
    with pytest.raises(ConnectionError):
        resume(tmp_path / "broken", cbs=own_parts.Fail(11), **length).run()
    resume(tmp_path / "broken", cbs=own_parts.Stop(18)).run()
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert min(column(tmp_path / "whole", "lr").values()) > 1e-4


def test_forks_and_repeats_that_outlast_the_schedule_learn(tmp_path):
    start(tmp_path / "parent", schedule="cosine").run()
    resume(tmp_path / "fork", fork_from=tmp_path / "parent", steps=10, keep_every=8).run()
    resume(tmp_path / "repeat", config=tmp_path / "parent" / "config.yaml", steps=10).run()
    assert column(tmp_path / "fork", "lr")[7] == column(tmp_path / "repeat", "lr")[7] == 0.02
    within_the_cycle = tmp_path / "fork" / "checkpoints" / "step_00000008"
    resume(tmp_path / "faster", fork_from=within_the_cycle, lr=0.2).run()
    resume(tmp_path / "flat", fork_from=within_the_cycle, schedule="constant").run()
    assert column(tmp_path / "faster", "lr")[9] == pytest.approx(0.1)
    assert column(tmp_path / "flat", "lr") == {9: 0.02, 10: 0.02}


class Peaked(SineFit):
    directions = {"peak": "max"}

    def scores(self, model, step):
        return {"peak": 5.0 if step == 2 else 1.0 / (1 + step)}


@pytest.mark.slow
@pytest.mark.parametrize("later", [["val/peak:min"], ["val/loss"], []], ids=str)
def test_a_best_checkpoint_stays_whatever_later_commands_say(tmp_path, later):
    rk.learner(Peaked, out=tmp_path, keep_best="val/peak", **BASE).run()
    assert open_model(tmp_path, "best").step == 2
    for steps in (12, 18):
        rk.learner(Peaked, out=tmp_path, keep_best=later, steps=steps).run()
    assert 2 in saved_steps(tmp_path)
    assert (open_model(tmp_path, "best").step == 2) == (not later)


def test_a_best_checkpoint_stays_when_the_score_is_measured_another_way(tmp_path):
    start(tmp_path).run()
    best = open_model(tmp_path, "best").step
    resume(tmp_path, steps=16, max_val_batches=1).run()
    assert best in saved_steps(tmp_path)


def test_a_stored_run_resumes_with_entries_that_a_new_one_may_not_have(tmp_path):
    rk.learner(Peaked, out=tmp_path, keep_best="val/peak", **BASE).run()
    assert resume(tmp_path, keep_best="val/peak", steps=8).run().step == 8


def test_a_callback_may_supply_the_score(tmp_path):
    supply = Callback(after_validate=lambda cb: cb.learn.scores.update({"val/own": float(cb.learn.step == 2)}))
    start(tmp_path / "a", cbs=supply, keep_best="val/own:max").run()
    assert open_model(tmp_path / "a", "best").step == 2
    with pytest.raises(rk.UserError, match="unknown score 'val/other'"):
        start(tmp_path / "b", cbs=Callback(), keep_best="val/other:max").run()


def test_each_fit_is_saved_and_a_rate_search_is_not(tmp_path):
    learn = start(tmp_path)
    learn.lr_find(num_it=4, show_plot=False, suggest_funcs=None)
    assert not (learn.run().folder.path / "fitted").exists()
    learn.fit(1)
    first = contents(learn.run().folder.path / "fitted")
    learn.fit(2)
    fitted = learn.model.network[0].weight.clone()
    learn.run()
    assert torch.equal(open_model(tmp_path / "fitted" / "2").tensors["network.0.weight"], fitted)
    assert first.items() <= contents(tmp_path / "fitted").items()


CHANGES = {
    "metrics=": [lambda learn: setattr(learn, "metrics", [abs]), lambda learn: learn.metrics.append(abs)],
    "add_cb": [lambda learn: setattr(learn, "cbs", [Callback()])],
    "opt=": [lambda learn: setattr(learn, "opt", None), lambda learn: setattr(learn, "splitter", list)],
    "weight_decay=": [lambda learn: setattr(learn, "wd", 0.3)],
    "model=": [lambda learn: setattr(learn.model, "network", nn.Linear(1, 1))],
    "lr=": [lambda learn: setattr(learn, "lr", slice(0.1))],
}


@pytest.mark.parametrize("advice", CHANGES)
def test_a_change_that_the_run_would_pass_over_is_refused(tmp_path, advice):
    for change in CHANGES[advice]:
        learn = start(tmp_path / "run")
        with pytest.raises(rk.UserError, match=advice):
            change(learn)
            learn.run()
        assert not (tmp_path / "run").exists()


def test_an_assigned_rate_makes_the_same_run_as_a_given_one_and_cannot_change_it_later(tmp_path):
    start(tmp_path / "given", lr=0.05).run()
    learn = start(tmp_path / "assigned")
    learn.lr = 0.05
    learn.model = learn.model.to("cpu")
    learn.run()
    assert_identical(tmp_path / "assigned", tmp_path / "given")
    learn.lr = 0.01
    with pytest.raises(rk.UserError, match="lr="):
        learn.run()
