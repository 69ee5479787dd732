"""The model FLOP utilisation of real runs at the published sizes, as the runs themselves log it.

    python benchmarks/utilisation.py [--only dit encoder views] [--profile] [--set batch_size=32 compile=false]

A step includes loading, clipping, the guard, the optimiser and any EMA. The data is noise. The DiT is given
32-pixel images in place of 32 × 32 latents, which makes the same 256 tokens. `--rehearse` uses tiny sizes.
"""

import argparse
import gc
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import yaml
from fastai.callback.core import Callback

import researchkit as rk

RNG = np.random.default_rng(0)
IMAGES = [(image, number % 100) for number, image in enumerate(RNG.integers(0, 256, (4096, 32, 32, 3), np.uint8))]
CLIPS = list(RNG.integers(0, 256, (128, 6, 128, 128, 3), np.uint8))
PIXELS = {"tokenizer": "pixels", "image_size": 32, "groups_by": "class"}
CASES = {
    "dit": (
        "groupdiff",
        {"preset": "dit-xl", "batch_size": 128, "micro_batch_size": None, "dataset": IMAGES, **PIXELS},
    ),
    "encoder": ("encoder", {"preset": "large", "batch_size": 40, "micro_batch_size": None, "synthetic": "image"}),
    "views": ("views", {"preset": "B", "batch_size": 32, "dataset": {"train": CLIPS, "val": CLIPS[:1]}}),
}
REHEARSAL = {"preset": "tiny", "batch_size": 8, "compile_backend": "eager", "peak_tflops": 0.1}


class Enough(Exception):
    """Ends a run without its last checkpoint."""


class Records(Callback):
    """Collect the records after those of the warm-up."""

    order = 2000

    def __init__(self, warmup: int, count: int) -> None:
        self.warmup, self.count, self.kept = warmup, count, []

    def before_fit(self) -> None:
        self.began = time.perf_counter()

    def after_record(self, record: dict) -> None:
        if record["step"] == self.learn.config.log_every:
            self.first_seconds = time.perf_counter() - self.began
        if record["step"] > self.warmup:
            self.kept.append(record)
        if len(self.kept) == self.count:
            raise Enough("all rounds are measured")


def measure(recipe: str, settings: dict, rounds: int) -> None:
    records, every = Records(warmup=15, count=rounds), 5
    common = {"steps": 10**6, "log_every": every, "eval_every": 0, "save_every": 0}
    common |= {"compile": True, "compile_scope": "blocks"}
    with tempfile.TemporaryDirectory() as folder:
        learn = rk.learner(recipe, out=Path(folder) / "run", cbs=records, **common | settings)
        with suppress(Enough):
            learn.run()
    config, shares = learn.config, [record["mfu"] for record in records.kept]
    rate = statistics.median(record["samples_per_second"] for record in records.kept)
    assert all(np.isfinite(record["loss"]) and not record["skipped_updates"] for record in records.kept)
    memory = f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if learn.world.device.type == "cuda" else ""
    print(
        f"{recipe} {config.preset}, batch {config.batch_size}, "
        f"{f'compiled ({config.compile_scope})' if config.compile else 'not compiled'}: "
        f"utilisation {statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%}), "
        f"{1000 * config.batch_size / rate:.0f} ms a step, {learn.utilisation.flops_per_sample / 1e9:,.0f} GFLOP a "
        f"sample{memory}; the first {every} steps took {records.first_seconds:.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5, help="of 5 steps each")
    parser.add_argument("--profile", action="store_true", help="also say where a step's time goes")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings to change")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    changes = {name: yaml.safe_load(value) for name, value in (pair.split("=") for pair in options.set)}
    for recipe, settings in map(CASES.get, options.only):
        rehearsal = REHEARSAL if options.rehearse else {}
        measure(recipe, settings | {"profile": options.profile} | rehearsal | changes, options.rounds)
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
