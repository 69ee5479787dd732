"""An update that is not finite is never made, and a run that makes no others stops and can be replayed."""

import math

import pytest
import torch
from demanding_recipe import Demanding
from fastai.callback.core import Callback, CancelStepException
from jobs import job, on_ranks
from support import cli, column, final_tensors, train_small_groupdiff
from torch import nn

import researchkit as rk
from researchkit.engine.optim import ParamOptions
from researchkit.engine.recipe import find_recipe
from researchkit.engine.synthetic import SineFit


class Hidden(SineFit):
    def param_options(self, name, parameter):
        return ParamOptions(weight_decay=0.1, hidden=parameter.ndim == 2)


def spoil(what, steps, rank=0):
    """Make one rank's input, loss or one of its gradients infinite or NaN at those `steps`."""

    def act(cb):
        learn = cb.learn
        if learn.training and learn.step + 1 in steps and learn.world.rank == rank:
            if what == "input":
                next(iter(learn.xb[0].values()))["x"][0] = math.nan
            elif what == "loss":
                learn.loss_grad = learn.loss_grad + math.inf  # which leaves the gradient finite
            else:
                learn.wrapper.get_parameter(what).grad[0] = math.inf

    return Callback(**{{"input": "before_batch", "loss": "after_loss"}.get(what, "before_step"): act})


def without_updates(steps):
    def cancel(cb):
        if cb.learn.step + 1 in steps:
            raise CancelStepException

    return Callback(before_step=cancel)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
@pytest.mark.parametrize("what", ["input", "loss", "model.network.0.weight"])
def test_a_bad_step_is_as_if_its_update_were_left_out(tmp_path, optimizer, what):
    for name, callback in [("bad", spoil(what, {1, 4})), ("left out", without_updates({1, 4}))]:
        rk.learner(Hidden, out=tmp_path / name, steps=6, log_every=3, optimizer=optimizer, cbs=callback).run()
    torch.testing.assert_close(
        final_tensors(tmp_path / "bad"), final_tensors(tmp_path / "left out"), rtol=0, atol=0
    )
    assert column(tmp_path / "bad", "skipped_updates") == {3: 1, 6: 2}
    assert "step 4 is skipped" in (tmp_path / "bad" / "log.txt").read_text()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_batch_norm_forgets_a_bad_batch_and_fp16s_overflows_are_no_faults(tmp_path, precision):
    network = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    settings = {"steps": 12, "log_every": 1, "precision": precision, "device": "cpu", "max_nonfinite": 1}
    learn = rk.learner(SineFit, out=tmp_path, model=network, cbs=spoil("input", {9}), **settings).run()
    assert all(tensor.isfinite().all() for tensor in final_tensors(tmp_path).values())
    assert learn.guard.skipped == 1 and all(map(math.isfinite, learn.recorder.losses))
    assert (column(tmp_path, "grad_norm")[1] is None) == (precision == "fp16")


def test_nan_on_one_rank_leaves_all_weights_finite_and_equal(tmp_path):
    def train():
        faults = [spoil("input", {2}, 1), spoil("loss", {4}, 2), spoil("table", {6}, 2)]
        learn = rk.learner(Demanding, out=tmp_path, cbs=[*faults, spoil("model.1.bias", {8}, 1)]).run()
        assert all(parameter.isfinite().all() for parameter in learn.wrapper.parameters())
        print([parameter.tolist() for parameter in learn.model.parameters()])

    assert len({outcome.out for outcome in on_ranks(3, train)}) == 1
    steps = [value for name, value in final_tensors(tmp_path).items() if name.endswith(("table/step", "bias/step"))]
    assert steps == [8, 8]


def test_all_ranks_stop_when_it_persists(tmp_path):
    def train():
        rk.learner(Demanding, out=tmp_path, max_nonfinite=2, cbs=spoil("input", range(5, 99), 1)).run()

    with job(train, 2) as started:
        outcomes = started.finish()
    first = rk.learner(Demanding).dls.train.dataset.sampler(4)["pairs"].indices[0]
    assert all(f"not finite at step 5 and after; it holds pairs[{first}], " in one.err for one in outcomes)
    stopped, before = (rk.load(tmp_path, step, "raw", recipe=Demanding).state_dict() for step in (7, 4))
    torch.testing.assert_close(stopped, before, rtol=0, atol=0)
    assert not (tmp_path / "model").exists()


def test_replay_finds_the_sample_whose_gradient_alone_is_not_finite(tmp_path):
    class Root(nn.Linear):
        def forward(self, x):
            return (self.weight * (x + 1)).abs().sqrt()  # infinitely steep for point 0, which lies at -1

    learn = rk.learner(SineFit, out=tmp_path, model=Root(1, 1, bias=False), log_every=1, max_nonfinite=0)
    with pytest.raises(rk.UserError, match=r"samples\[0\]"):
        learn.run()
    found = rk.learner(SineFit, out=tmp_path, model=Root(1, 1, bias=False)).replay(learn.step)
    assert found == [{"samples": "samples[0]", "first in": "the gradient of model.network.weight"}]


def test_the_command_in_the_message_replays_the_step(tmp_path):
    data = find_recipe("groupdiff").example(tmp_path / "data").data
    wild = ("--lr", 1e30, "--max-nonfinite", 1, "--eval-every", 0)
    stopped = train_small_groupdiff(data, tmp_path / "run", *wild, steps=20)
    assert stopped.status == 2 and ".png, " in stopped.err
    (command,) = [line.split()[1:] for line in stopped.err.splitlines() if " replay --config" in line]
    facts = cli(*command, "--json").json()
    assert facts["faults"] and facts["weights_of_step"] == facts["step"] + 1
    assert cli(*command[:-2], "--json").json() == facts
