"""FSDP makes the same run as one process, and checkpoints move freely between the two and DDP."""

import math

import pytest
import torch
from demanding_recipe import Demanding
from fastai.callback import core
from fastai.callback.core import Callback
from jobs import on_ranks
from safetensors.torch import load_file
from support import assert_agree, column, losses
from torch import nn

import researchkit as rk
from researchkit.engine.checkpoints import Checkpoint
from researchkit.engine.optimizers import Treatment
from researchkit.engine.synthetic import Curve, SineFit


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.never = nn.Linear(4, 7), nn.Linear(7, 4), nn.Linear(4, 4)
        self.gate = nn.Linear(4, 1)  # one row, so that some processes hold none

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.gate(x).sigmoid()


class Deep(Demanding):
    """Its two blocks share a weight, and so stay with the rest, which each process may call as it likes."""

    @classmethod
    def build_model(cls, description, network=None):
        model = nn.Sequential(*super().build_model(description), Block(), Block())
        model[3].up.weight = model[2].up.weight
        return model

    def treat(self, name, parameter):
        return Treatment(weight_decay=0.1, hidden=name.startswith("model") and parameter.ndim == 2)

    def preview(self, model):
        assert model(torch.ones(3)).shape == (4,)  # on the main process alone
        return {}


class Expert(Block):
    def forward(self, x):
        chosen = x[:, :1] > 0.9  # so that in most steps some processes use `never`, and in some none does
        return super().forward(x) + (self.never(x) * chosen if chosen.any() else 0)


class Experts(SineFit):
    presets = {"tiny": Demanding.presets["tiny"] | {"batch_size": 7}}

    @classmethod
    def build_model(cls, description, network=None):
        first = nn.Linear(1, 4).requires_grad_(False)
        first.weight.fill_(1), first.bias.zero_()
        return Curve(nn.Sequential(first, Expert(), Block(), nn.Linear(4, 1)))


def at_step(step, event, act):
    return Callback(**{event: lambda cb: cb.learn.training and cb.learn.step == step and act(cb.learn)})


def cancel(learn):
    raise core.CancelBatchException  # by name, as fastai makes it in a way that does not survive pickling


def poison(learn):
    if learn.world.rank == learn.world.size - 1:
        next(iter(learn.xb[0].values()))["x"][0] = math.nan


VARIANTS = {
    "plain": lambda: {},
    "micro_batches": lambda: {"micro_batch_size": 2, "clip_per_module": True},
    "experts": lambda: {"recipe": Experts},
    "sgd": lambda: {"optimizer": "sgd"},
    "muon": lambda: {"optimizer": "muon", "lr": 0.01},
    "adagrad": lambda: {"opt": torch.optim.Adagrad},
    "faults": lambda: {"cbs": [at_step(2, "after_loss", cancel), at_step(5, "before_batch", poison)]},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("fsdp")

    def train(name, recipe=Deep, **settings):
        return rk.learner(recipe, out=root / name, **{"parallel": "fsdp", "keep_last": 9} | settings).run()

    def on_two():
        train("moving", schedule_steps=20, steps=8, parallel="ddp")
        train("moving", schedule_steps=20, steps=10)
        with pytest.raises(rk.UserError, match="Adafactor would see only some rows"):
            train("refused", opt=torch.optim.Adafactor)

    def on_three():
        for name, settings in VARIANTS.items():
            train(f"{name}_3", **settings())
        train("fp16_3", precision="fp16")
        train("moving", schedule_steps=20, steps=14)
        train("moving", schedule_steps=20, steps=16, parallel="ddp")
        train("moving", schedule_steps=20, steps=18)
        train("resumed_3", steps=5)
        learn = rk.learner(Deep, out=root / "resumed_3", parallel="fsdp")
        learn.lr_find(num_it=5, show_plot=False, suggest_funcs=None)
        assert learn.run().validate()["val/loss"] == column(root / "resumed_3", "val/loss")[12]
        with pytest.raises(rk.UserError, match="rk.load"):
            learn.save("rows")

    for name, settings in VARIANTS.items():
        train(f"{name}_1", **settings())
    train("unmoved", schedule_steps=20, steps=20)
    train("moving", schedule_steps=20, steps=4)
    on_ranks(2, on_two)
    on_ranks(3, on_three)
    train("moving", schedule_steps=20, steps=20)
    return root


def everything(run, step):
    return Checkpoint(run / "checkpoints" / f"step_{step:08d}").whole


@pytest.mark.parametrize("name", VARIANTS)
def test_three_sharded_processes_agree_with_one(runs, name):
    sharded, alone = runs / f"{name}_3", runs / f"{name}_1"
    for key in ("val/loss", "samples_seen", "skipped_updates", *(("loss", "grad_norm") * (name != "faults"))):
        assert_agree(sharded, alone, key)
    for prefix in ("weights/", "optimizer/", "ema/"):
        torch.testing.assert_close(
            everything(sharded, 12)(prefix), everything(alone, 12)(prefix), atol=1e-4, rtol=1e-3
        )
    torch.testing.assert_close(
        *(load_file(run / "model/model.safetensors") for run in (sharded, alone)), atol=1e-4, rtol=0
    )


def test_each_process_holds_and_saves_only_its_rows(runs):
    last = runs / "plain_3" / "checkpoints" / "step_00000012"
    for name in ("weights/model.2.up.weight", "optimizer/model.2.up.weight/exp_avg", "ema/2.up.weight"):
        files = sorted(last.glob(f"{name.split('/')[0]}.shard_*"))
        assert [len(load_file(file)[name]) for file in files] == [3, 3, 1]
    assert list(load_file(last / "weights.safetensors")) == ["weights/sometimes"]


def test_a_block_is_whole_only_while_it_runs():
    def train():
        learn, seen = rk.learner(Experts, parallel="fsdp"), set()
        blocks = learn.model.network[1:3]

        def look(*_):
            seen.add(tuple(len(getattr(block.up.weight, "_local_tensor", block.up.weight)) for block in blocks))

        for layer in (blocks[0].down, blocks[1].down, learn.model.network[3]):
            layer.register_forward_hook(lambda *_: look() if learn.training else None)
        learn.fit(1)
        look()
        own = 4 - learn.world.rank
        assert seen == {(7, own), (own, 7), (own, own)}

    on_ranks(2, train)


def test_a_weight_that_no_process_used_is_not_stepped(runs):
    steps = everything(runs / "experts_3", 12)("optimizer/model.network.")
    assert 0 < steps["1.never.weight/step"] < steps["1.up.weight/step"] and "2.never.weight/step" not in steps


def test_one_run_goes_from_one_process_to_two_to_three_to_one_and_between_ddp_and_fsdp(runs):
    for key in ("loss", "lr", "grad_norm", "pair", "frame"):
        assert_agree(runs / "moving", runs / "unmoved", key)
    for key in ("samples_seen", "skipped"):
        assert column(runs / "moving", key) == column(runs / "unmoved", key)
    for prefix in ("weights/", "optimizer/", "ema/"):
        moved, unmoved = (everything(runs / run, 20)(prefix) for run in ("moving", "unmoved"))
        torch.testing.assert_close(moved, unmoved, atol=1e-4, rtol=1e-3)


def test_a_sharded_run_resumes_bit_for_bit_after_an_experiment(runs):
    assert losses(runs / "resumed_3") == losses(runs / "plain_3")
    for prefix in ("weights/", "optimizer/", "ema/"):
        resumed, whole = (everything(runs / run, 12)(prefix) for run in ("resumed_3", "plain_3"))
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_fp16_skips_the_same_steps_on_every_shard(runs):
    norms = column(runs / "fp16_3", "grad_norm").values()
    assert None in norms, "nothing overflowed, so nothing was tested"
    moments = everything(runs / "fp16_3", 12)("optimizer/")
    assert moments["table/step"] == moments["model.1.bias/step"] == sum(norm is not None for norm in norms)
    assert all(tensor.isfinite().all() for tensor in moments.values())
