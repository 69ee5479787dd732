"""A recipe with all that the engine must carry: two data sets a step, groups, clips of different lengths,
a frozen encoder, a table sharded outside DDP, and a parameter that some steps leave unused.

As a script it trains the runs described by its one JSON argument."""

import json
import os
import sys
import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from fastai.callback.core import Callback, CancelFitException
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import researchkit as rk
from researchkit.core.errors import Unreadable
from researchkit.core.randomness import keyed_rng
from researchkit.engine.feeds import Feed
from researchkit.engine.plans import OnePass, Rows, Shuffled
from researchkit.engine.recipe import Recipe
from researchkit.engine.wrapper import Shard, Term, Wrapper
from researchkit.layers.frozen import Frozen

CLASSES, WIDTH = 7, 4


@dataclass
class TwoSets:
    pairs: Shuffled
    clips: Shuffled
    steps_per_epoch = 4

    def __call__(self, step):
        return {"pairs": Rows(self.pairs(step)["pairs"].indices, unit=2), **self.clips(step)}


class Mixed(Feed):
    def __init__(self, samples, sampler):
        self.samples, self.sampler = samples, sampler

    def __len__(self):
        return self.samples

    def load(self, row):
        if row.part == "clips" and row.index == 3:
            raise Unreadable("clip_3", "the file is empty")
        frames = 1 + row.index % 5 if row.part == "clips" else 1
        x = row.rng("x").standard_normal((frames, 3)) + row.unit_rng("shift").random()
        return {"x": x, "mask": np.ones(frames), "label": row.index % CLASSES}

    def blank(self, row):
        return {"x": np.zeros((1, 3)), "mask": np.zeros(1), "label": 0}

    def counts(self, row, sample):
        return {"frames": len(sample["x"])} if row.part == "clips" else {}


class SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        tensor = tensor.clone()
        if dist.is_initialized():
            dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        return SumOverProcesses.forward(ctx, gradient)


class Losses(Wrapper):
    def __init__(self, model, world):
        super().__init__(model)
        self.start, self.stop = (CLASSES * rank // world.size for rank in (world.rank, world.rank + 1))
        table = keyed_rng(0, "table").standard_normal((CLASSES, WIDTH), dtype=np.float32)
        self.table = nn.Parameter(torch.from_numpy(table[self.start : self.stop].copy()))
        self.sometimes = nn.Parameter(torch.ones(()))

    def shards(self):
        return {"table": Shard(self.start, CLASSES)}

    def begin_step(self, batch):
        self.odd = batch.step % 2 and self.training

    def forward(self, micro_batch):
        table = SumOverProcesses.apply(nn.functional.pad(self.table, (0, 0, self.start, CLASSES - self.stop)))
        terms = {"pair": Term(table.sum() * 0, "pairs")}  # so that every process joins the table's backward pass
        if pairs := micro_batch.get("pairs"):
            features = self.model(pairs["x"][:, 0])
            features = features + features.unflatten(0, (-1, 2)).mean(1).repeat_interleave(2, 0)
            errors = nn.functional.cross_entropy(features @ table.T, pairs["label"], reduction="none")
            terms["pair"] = Term((errors * pairs["weight"]).sum(), "pairs")
        if clips := micro_batch.get("clips"):
            errors = (self.model(clips["x"]) * (self.sometimes if self.odd else 1) - 1).square().sum(-1)
            terms["frame"] = Term((errors * clips["mask"] * clips["weight"][:, None]).sum(), "frames", weight=0.5)
        return terms


class Demanding(Recipe):
    name = "demanding"
    presets = {
        "tiny": {"steps": 12, "lr": 0.05, "clip_norm": 0.5, "ema_decay": 0.9, "device": "cpu"}
        | {"log_every": 1, "eval_every": 4, "save_every": 4, "schedule": "cosine", "schedule_steps": 12}
    }

    def feed(self, split):
        if split == "train":
            return Mixed(20, TwoSets(Shuffled(16, 4, 0, "pairs"), Shuffled(20, 5, 0, "clips")))
        return Mixed(self.config.limit or 7, OnePass(self.config.limit or 7, 4, "clips"))

    def identity(self):
        return {}

    def describe_model(self):
        return {}

    @classmethod
    def build_model(cls, description, network=None):
        return nn.Sequential(Frozen(nn.Sequential(nn.Linear(3, 5), nn.Dropout())), nn.Linear(5, WIDTH))

    def build_wrapper(self, model):
        return Losses(model, self.world)


class CountExchanges(Callback):
    """Write how many times DDP exchanged its one bucket of gradients."""

    def before_fit(self):
        self.exchanges = 0

        def hook(group, bucket):
            self.exchanges += 1
            return allreduce_hook(group, bucket)

        self.learn.parallel.register_comm_hook(None, hook)

    def after_fit(self):
        if self.learn.world.is_main and self.learn.running:
            (self.learn.config.out / "exchanges").write_text(str(self.exchanges))


class StopOnRank1(Callback):
    def after_batch(self):
        if self.learn.world.rank == 1 and self.learn.step == 6:
            raise CancelFitException


class Hold(Callback):
    """Wait to be killed after the step that $HOLD_AT names, unless torchrun has restarted this process."""

    def before_batch(self):
        if (self.learn.step, os.environ.get("TORCHELASTIC_RESTART_COUNT")) == (
            int(os.environ.get("HOLD_AT", -1)),
            "0",
        ):
            time.sleep(600)


def train_all(runs):
    for settings in runs:
        learn = rk.learner(Demanding, cbs=[globals()[name]() for name in settings.pop("cbs", [])], **settings)
        if learn.world.size == 2 and learn.config.micro_batch_size:
            learn.lr_find(start_lr=0.01, end_lr=1e4, show_plot=False, suggest_funcs=None)  # ends by diverging
        learn.run()


if __name__ == "__main__":
    train_all(json.loads(sys.argv[1]))
