"""Each recipe's whole training step, loading included, beside the original's algorithm.

    python benchmarks/whole_steps.py [--recipes views motion] [--sizes small] [--rounds 9]

Ours is timed inside a real run, with its guard and its logging. After each of its steps, a baseline takes the same
samples from the same files. No original's code is used: each module of baselines/ is written from the method's
description, with fused attention and fused optimisers, and says what it shares with us. It must give our loss on
our batch before it is timed. Both sides load in the timed process, on one thread, in float32. Times are CPU
seconds. Memory is the growth in the first step, and so includes the optimiser's moments.

There are two sizes, since the share of a step that is not the network decides the ratio. "Published" is the
smallest published network, with its batch, and any stack of equal layers, cut to what one core trains in a few
seconds. "Small" reads the same files in the same way, but has the network and the input size of the `tiny` preset,
which is what a CPU really trains.
"""

import argparse
import gc
import importlib
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from fastai.callback.core import Callback
from kernel_shares import watch_kernels
from resident import report_growth, watch_growth
from turns import report

import researchkit as rk
from researchkit.engine.wrapper import reduce_terms

TARGETS = {"encoder": 1.5, "groupdiff": 1.0, "grasp": 1.5, "views": 1.5, "motion": 1.15}
SIZES = ["small", "published"]


class Measured(Exception):
    """Leaves the run without writing its last checkpoint."""


def watch_clock() -> Callable[[], tuple[float, float]]:
    """A function that tells the CPU seconds and the wall seconds since this call."""
    cpu, wall = time.process_time(), time.perf_counter()
    return lambda: (time.process_time() - cpu, time.perf_counter() - wall)


class TakeTurns(Callback):
    """After each of the run's steps, let the baselines take it. A round's watch measures all alike."""

    order = 1000

    def __init__(self, make_baselines: Callable, watches: list[Callable]) -> None:
        self.make_baselines, self.watches = make_baselines, watches

    def before_fit(self) -> None:
        learn, batch = self.learn, self.learn.dls.train.one_batch()
        for weight in learn.model.parameters():  # zeros in a fresh network would agree with anything
            if not weight.any():
                weight.data.normal_(std=0.01)
        self.baselines = self.make_baselines(learn)
        learn.wrapper.eval()
        with torch.no_grad():
            learn.wrapper.begin_step(batch)
            ours = reduce_terms(learn.wrapper(batch.micro_batches[0]), batch.counts)[0]
            for baseline in self.baselines.values():
                baseline.check(batch.micro_batches[0], ours)
        learn.wrapper.train()
        self.readings, self.loading = {name: [] for name in ["ours", *self.baselines]}, []
        self.begin()

    def begin(self) -> None:
        self.waited_before, self.read = self.learn.waited, self.watches[self.learn.step]()

    def after_batch(self) -> None:
        self.readings["ours"].append(self.read())
        self.loading.append(self.learn.waited - self.waited_before)
        step = self.learn.step - 1
        for name, baseline in self.baselines.items():
            read = self.watches[step]()
            baseline.step(step)
            self.readings[name].append(read())
        if step + 1 == len(self.watches):
            raise Measured("all rounds are done")
        self.begin()


def compare(recipe: str, size: str, rounds: int, profile: bool, cached: bool, folder: Path) -> None:
    module = importlib.import_module(f"baselines.{recipe}")
    watches = [watch_growth, *[watch_clock] * rounds, *[watch_kernels] * profile]  # the first round also warms up
    turns = TakeTurns(partial(module.baselines, folder=folder), watches)
    settings = {"steps": 1000, "eval_every": 0, "save_every": 0, "workers": 0, "device": "cpu"}
    settings |= {"out": folder / f"run-{size}", "cache_dir": folder / "cache", **module.settings(size, folder)}
    if not cached and recipe in ("encoder", "views"):
        settings["frame_cache"] = 0
    with suppress(Measured):
        rk.learner(recipe, cbs=turns, **settings).run()
    times = {name: readings[1 : rounds + 1] for name, readings in turns.readings.items()}
    report(
        f"{recipe}, {size} (target {TARGETS[recipe]} ×); the losses agree",
        {name: [cpu for cpu, _ in own] for name, own in times.items()},
    )
    loading = {"ours": turns.loading} | {name: one.loading for name, one in turns.baselines.items()}
    walls = {name: sum(wall for _, wall in own) for name, own in times.items()}
    shares = [f"{name} {sum(loading[name][1 : rounds + 1]) / walls[name]:.1%}" for name in times]
    print("  spent loading:", "; ".join(shares))
    report_growth({name: readings[0] for name, readings in turns.readings.items()})
    for name, readings in turns.readings.items() if profile else ():
        print(f"  {name}, profiled, {readings[-1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipes", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--rounds", type=int, default=9, help="at least 2")
    parser.add_argument("--profile", action="store_true", help="one more round, to say which kernels take the time")
    parser.add_argument("--no-frame-cache", action="store_true", help="decode every clip, as for a large data set")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as folder:
            importlib.import_module(f"baselines.{recipe}").write_data(Path(folder, "data"))
            for size in options.sizes:
                compare(recipe, size, options.rounds, options.profile, not options.no_frame_cache, Path(folder))
                gc.collect()


if __name__ == "__main__":
    main()
