"""`--profile` charges each wait to its phase. Neither it nor counting operations ever harms a run."""

import json
import re
from collections import Counter

import pytest
import torch
from fastai.callback.core import Callback
from support import assert_identical, column, losses
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import researchkit as rk
from researchkit.engine.callbacks import performance as profiling
from researchkit.engine.synthetic import SineFeed, SineFit


def train(out, **settings):
    return rk.learner(SineFit, out=out, **{"steps": 20, "device": "cpu", "profile": True} | settings).run()


def summary(run):
    return (run / "profile" / "summary.txt").read_text()


def test_each_cost_is_charged_to_its_phase(tmp_path, monkeypatch):
    class Clock:
        now = 0.0
        perf_counter = staticmethod(lambda: Clock.now)

    def costing(milliseconds, then=lambda *_: None):
        def spend(*arguments):
            Clock.now += milliseconds / 1000
            return then(*arguments)

        return spend

    class Costs(Callback):
        after_pred, after_backward, before_step, after_batch = costing(10), costing(20), costing(5), costing(3)
        before_validate = costing(1000)

    monkeypatch.setattr(profiling, "time", Clock)
    monkeypatch.setattr(SineFeed, "load", costing(2, SineFeed.load))
    train(tmp_path, cbs=Costs(), micro_batch_size=8, eval_every=8)
    phases = {name: float(ms) for ms, name in re.findall(r"([\d.]+) ms +\d+%  (\w+)\n", summary(tmp_path))[:5]}
    assert phases == {"data": 32, "forward": 20, "backward": 40, "update": 5, "other": 3}


@pytest.mark.parametrize(
    "steps, eval_every, recorded", [(20, 0, 5), (20, 5, 5), (20, 8, 3), (20, 1, 1), (7, 0, 5), (2, 0, 2)]
)
def test_the_trace_holds_the_steps_that_the_summary_counts(tmp_path, steps, eval_every, recorded):
    train(tmp_path, steps=steps, eval_every=eval_every)
    names = Counter(
        event["name"] for event in json.loads((tmp_path / "profile/trace.json").read_text())["traceEvents"]
    )
    assert f"(mean of {recorded})" in summary(tmp_path) and names["backward"] == names["update"] == recorded


def test_a_crash_stops_the_profiler(tmp_path):
    class Crash(Callback):
        def after_backward(self):
            if self.learn.step == 7:
                raise ConnectionError("the machine is gone")

    with pytest.raises(ConnectionError):
        train(tmp_path / "a", cbs=Crash())
    assert not torch.autograd._profiler_enabled()
    train(tmp_path / "a")
    train(tmp_path / "b", profile=False)
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_a_profile_that_cannot_be_written_is_a_warning(tmp_path):
    train(tmp_path, steps=0, profile=False)
    (tmp_path / "profile").write_text("mine")
    train(tmp_path)
    assert max(losses(tmp_path)) == 20 and (tmp_path / "profile").read_text() == "mine"
    assert "cannot write the profile" in (tmp_path / "log.txt").read_text()


def test_counting_leaves_running_statistics_alone(tmp_path):
    def model():
        return nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    for peak in (0, 1):
        torch.manual_seed(0)
        train(tmp_path / str(peak), model=model(), peak_tflops=peak, profile=False)
    assert_identical(tmp_path / "0", tmp_path / "1")
    assert column(tmp_path / "1", "mfu")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_model_that_cannot_be_counted_still_trains(tmp_path):
    class Flexible(nn.Linear):
        def forward(self, x):
            tokens = x.expand(1, 1, -1, 16)
            return super().forward(flex_attention(tokens, tokens, tokens)[0, 0])

    train(tmp_path, model=Flexible(16, 1), peak_tflops=1, profile=False, steps=2)
    assert losses(tmp_path) and not column(tmp_path, "mfu")
