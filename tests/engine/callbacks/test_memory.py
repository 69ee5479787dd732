"""Running out of memory where halving cannot help, and with many gradient buckets under way."""

from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from jobs import on_ranks
from support import assert_agree
from test_conformance_devices import RunsOut
from torch import nn

import researchkit as rk
from researchkit.engine.synthetic import SineFit


class NeverFits(Callback):
    def after_pred(self):
        raise torch.OutOfMemoryError("pretend")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({}, "with 1 samples at once: even one sample"),
        ({"micro_batch_size": 8}, "try --micro-batch-size 4"),
        ({"model": nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))}, "with 16 samples at once: .* BatchNorm"),
    ],
)
def test_a_run_that_cannot_fit_names_what_would_help(tmp_path, settings, message):
    with pytest.raises(rk.UserError, match=message):
        rk.learner(SineFit, out=tmp_path, cbs=NeverFits(), **settings).run()


def wide():
    return nn.Sequential(nn.Linear(1, 2000), *(nn.Linear(2000, 2000) for _ in range(3)), nn.Linear(2000, 1))


def test_one_of_two_processes_fails_at_any_point(tmp_path):
    make = partial(rk.learner, SineFit, model=wide, steps=4, log_every=1, lr=1e-6)
    make(out=tmp_path / "alone").run()

    def train():
        learn = make(
            out=tmp_path / "two", cbs=[RunsOut(0), RunsOut(1, backward=True), RunsOut(2, backward=True)]
        ).run()
        assert learn.micro_batching.size == 1 and learn.micro_batching.buckets > 1

    on_ranks(2, train)
    assert_agree(tmp_path / "two", tmp_path / "alone")
