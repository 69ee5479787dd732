"""What ten times the samples, shards, classes, frames or steps cost in start-up, step time and memory.

Each turn is a new process that trains a very small encoder with two loader workers, so that little but the data's
handling is timed. Start-up lasts from `rk.learner` to the end of the first step, with Python's imports done. A
worker's private memory (USS) is what it does not share with the trainer: a copied index would show there.
`--only samples --samples 1000000` tries a million.
"""

import argparse
import io
import logging
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from fastai.callback.core import Callback
from PIL import Image
from turns import report, seconds, take_turns

import researchkit as rk
from researchkit.media.shards import ShardWriter
from researchkit.media.video import write_video

Settings = dict[str, Any]
SMALL = {"hidden_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 32}
SMALL |= {"steps": 24, "batch_size": 32, "workers": 2, "eval_every": 0, "save_every": 0, "device": "cpu"}


def picture(seed: int) -> bytes:
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (28, 28, 3), np.uint8)).save(
        file := io.BytesIO(), "jpeg"
    )
    return file.getvalue()


def class_folders(folder: Path, samples: int, classes: int = 100) -> Settings:
    """A class has one picture, and so one size. A number after its end keeps the files from being copies."""
    for label in range(classes):
        (home := folder / f"class_{label:05d}").mkdir(parents=True)
        data = picture(label)
        for number in range(samples // classes):
            (home / f"picture_{number:08d}.jpg").write_bytes(data + b"%08d" % number)
    return {}


def shards(folder: Path, count: int, samples: int = 4000) -> Settings:
    pictures = [picture(label) for label in range(10)]
    with ShardWriter(folder, samples // count) as writer:
        for number in range(samples):
            writer.write(
                f"{number:08d}", {"jpg": pictures[number % 10] + b"%08d" % number, "cls": b"%d" % (number % 10)}
            )
    return {}


def videos(folder: Path, frames: int) -> Settings:
    """A clip holds all of a video's frames, and the network sees four frames' worth of it."""
    for number in range(8):
        scene = np.random.default_rng(number).integers(0, 256, (7, 7, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        (home := folder / f"class_{number % 2}").mkdir(parents=True, exist_ok=True)
        write_video(home / f"{number}.mp4", np.stack([np.roll(scene, shift, 1) for shift in range(frames)]), 25)
    return {"clip_frames": frames, "video_size": 56, "batch_size": 6}


def steps(folder: Path, count: int) -> Settings:
    return class_folders(folder, 200, 10) | {"steps": count, "batch_size": 8}


class Watch(Callback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def after_batch(self) -> None:
        self.times.append(time.perf_counter())
        if self.learn.step == self.learn.end - 1:
            me = psutil.Process()
            self.memory = [one.memory_full_info() for one in (me, *me.children())]


def train(settings: Settings) -> dict[str, float]:
    watch = Watch()
    with tempfile.TemporaryDirectory() as out:
        learn = rk.learner("encoder", out=out, cbs=watch, **settings).run()
    assert learn.step == settings["steps"] and not learn.skipped.count and np.isfinite(learn.recorder.losses).all()
    (began, first, *_, last), (trainer, *workers) = watch.times[:-1], watch.memory
    return {
        "start-up": first - began,
        "a hundred steps": 100 * (last - first) / (learn.step - 2),
        "the trainer's peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "the trainer at the end": trainer.rss,
        "a worker's private memory": max(worker.uss for worker in workers),
    }


def turn(settings: Settings, figures: list[dict[str, float]]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        figures.append(process.submit(train, settings).result())
    return figures[-1]["start-up"]


def listing(folder: str | Path, read: bool = False) -> None:
    """The least that a start can do: a bare `scandir` with `stat`, and for a first start a look into each file."""
    for entry in os.scandir(folder):
        if entry.is_dir():
            listing(entry.path, read)
        elif entry.stat().st_size and read:
            os.read(descriptor := os.open(entry.path, os.O_RDONLY), 2048)
            os.close(descriptor)


def compare(axis: str, make: Any, large: int, folder: Path, rounds: int) -> None:
    timers, figures = {}, {}
    for size in (large // 10, large):
        name, data = f"{size:,} {axis}", folder / str(size)
        settings = SMALL | make(data, size) | {"data": data, "cache_dir": folder / "cache"}
        figures[name] = []
        timers[name] = partial(turn, settings, figures[name])
    bare = {"scandir with stat": partial(seconds, partial(listing, data))} if axis == "samples" else {}
    bare |= {"and reading each file": partial(seconds, partial(listing, data, True))} if bare else {}
    times = take_turns(timers | bare, rounds)
    report(f"\nten times the {axis}: start-up", {key: times[key] for key in timers})
    if bare:
        report("beside a bare listing (target 3 ×)", {key: times[key] for key in (*bare, name)})
    report("a hundred steps", {k: [one["a hundred steps"] for one in own[1:]] for k, own in figures.items()})
    first = " to ".join(f"{own[0]['start-up']:.1f} s" for own in figures.values())
    print(f"the first start-up, which fills the caches: {first}")
    for kind in ("the trainer's peak", "the trainer at the end", "a worker's private memory"):
        sizes = (statistics.median(one[kind] for one in own[1:]) / 1e6 for own in figures.values())
        print(f"{kind}: {' to '.join(f'{size:.0f} MB' for size in sizes)}", flush=True)


def main() -> None:
    axes = {
        "samples": (class_folders, 30_000),
        "shards": (shards, 200),
        "classes": (lambda folder, classes: class_folders(folder, 6000, classes), 2000),
        "frames": (videos, 160),
        "steps": (steps, 300),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=axes, default=list(axes))
    parser.add_argument("--rounds", type=int, default=2)
    for axis, (_, large) in axes.items():
        parser.add_argument(f"--{axis}", type=int, default=large, help="in the larger job")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    train(SMALL | {"synthetic": "image", "steps": 12})  # imports what every turn needs
    for axis in options.only:
        with tempfile.TemporaryDirectory() as folder:
            compare(axis, axes[axis][0], getattr(options, axis), Path(folder), options.rounds)


if __name__ == "__main__":
    main()
