"""FSDP makes the same run as one process, and checkpoints move freely between the two and DDP."""

import math
import os
import random
import signal

import pytest
import torch
from demanding_recipe import Demanding
from fastai.callback.core import Callback, CancelBatchException
from jobs import job, on_ranks
from kills import Killer
from safetensors.torch import load_file
from support import assert_agree, assert_identical, column, losses
from torch import nn

import researchkit as rk
from researchkit.engine.callbacks.parallel import has_fsdp
from researchkit.engine.optim import ParamOptions
from researchkit.engine.recipe import find_recipe
from researchkit.engine.runtime.checkpoints import Checkpoint
from researchkit.engine.synthetic import Curve, SineFit

pytestmark = pytest.mark.skipif(not has_fsdp(), reason="this torch is too old for fsdp, and a run refuses it")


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

    def param_options(self, name, parameter):
        return ParamOptions(weight_decay=0.1, hidden=name.startswith("model") and parameter.ndim == 2)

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
    raise CancelBatchException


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
        learn = rk.learner(Deep, out=root / "resumed_3", parallel="fsdp", steps=12)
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


def assert_same_state(run, other, step, atol=1e-4):
    for prefix in ("weights/", "optimizer/", "ema/"):
        ours, theirs = (everything(one, step)(prefix) for one in (run, other))
        torch.testing.assert_close(ours, theirs, atol=atol, rtol=10 * atol)


@pytest.mark.parametrize("name", VARIANTS)
def test_three_sharded_processes_agree_with_one(runs, name):
    sharded, alone = runs / f"{name}_3", runs / f"{name}_1"
    for key in ("val/loss", "samples_seen", "skipped_updates", *(("loss", "grad_norm") * (name != "faults"))):
        assert_agree(sharded, alone, key)
    assert_same_state(sharded, alone, 12)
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
    assert_same_state(runs / "moving", runs / "unmoved", 20)


def test_a_sharded_run_resumes_bit_for_bit_after_an_experiment(runs):
    assert losses(runs / "resumed_3") == losses(runs / "plain_3")
    assert_same_state(runs / "resumed_3", runs / "plain_3", 12, atol=0)


def test_fp16_skips_the_same_steps_on_every_shard(runs):
    norms = column(runs / "fp16_3", "grad_norm").values()
    assert None in norms, "nothing overflowed, so nothing was tested"
    moments = everything(runs / "fp16_3", 12)("optimizer/")
    assert moments["table/step"] == moments["model.1.bias/step"] == sum(norm is not None for norm in norms)
    assert all(tensor.isfinite().all() for tensor in moments.values())


@pytest.mark.slow
def test_compiled_wrapped_and_plain_models_load_each_others_checkpoints(runs, tmp_path):
    def train(*legs):
        for steps, compiled, parallel in legs:
            settings = {"compile": compiled, "compile_backend": "aot_eager", "parallel": parallel}
            rk.learner(Experts, out=tmp_path, steps=steps, **settings).run()

    train((2, False, "ddp"))
    on_ranks(2, lambda: train((4, True, "ddp"), (6, True, "fsdp"), (7, False, "ddp"), (8, False, "fsdp")))
    train((10, True, "ddp"), (12, False, "ddp"))
    assert_agree(tmp_path, runs / "experts_1")
    assert_same_state(tmp_path, runs / "experts_1", 12)


@pytest.mark.slow
def test_sigkills_of_either_rank_during_background_saves_change_nothing(tmp_path):
    run, rng = tmp_path / "run", random.Random(0)
    settings = {"parallel": "fsdp", "steps": 40, "schedule_steps": 40, "save_every": 2}
    plan = [(1, "save"), (0, "save"), (0, "prune"), (1, "step"), (0, "step"), (1, "save")]
    for number, (rank, kind) in enumerate(plan):
        killer = Killer(kind, 3 + 4 * number, rng.random())

        def train(rank=rank, killer=killer):
            rk.learner(Deep, out=run, cbs=[killer] * (os.environ["RANK"] == str(rank)), **settings).run()

        with job(train, 2) as started:
            statuses = [outcome.status for outcome in started.finish(within=60)]
        assert statuses[rank] == -signal.SIGKILL and statuses[1 - rank] != 0
    on_ranks(2, lambda: [rk.learner(Deep, out=out, **settings).run() for out in (run, tmp_path / "unbroken")])
    assert_identical(run, tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe, changes",
    [
        ("groupdiff", {"preset": "mar-tiny"}),
        ("groupdiff", {"depth": 3, "freeze": ["*blocks.0.*"]}),
        ("grasp", {"image_encoder": "clip", "encoder_norm": "frozen", "freeze_text": True}),  # which is cached
    ],
)
def test_other_networks_and_frozen_parts_agree_and_fork(tmp_path, recipe, changes):
    example = find_recipe(recipe).example(tmp_path / "data")
    settings = example.settings | changes | {"data": example.data, "log_every": 1, "device": "cpu"}

    def train(name):
        rk.learner(recipe, out=tmp_path / name, steps=8, parallel="fsdp", **settings).run()
        rk.learner(recipe, out=tmp_path / f"{name}_fork", fork_from=tmp_path / name, steps=10, seed=1).run()

    train("alone")
    on_ranks(2, lambda: train("sharded"))
    for key in ("loss", "val/loss"):
        assert_agree(tmp_path / "sharded", tmp_path / "alone", key)
        assert_agree(tmp_path / "sharded_fork", tmp_path / "alone_fork", key)
    assert list(tmp_path.glob("sharded_fork/checkpoints/*/weights.shard_0001.*"))
