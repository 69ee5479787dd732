"""Scoring the patches of 32 videos, with two cores against one. Each turn starts with an empty cache."""

import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from footage import write_film
from turns import report, seconds, take_turns

from researchkit.encoder.config import EncoderConfig
from researchkit.encoder.data.index import open_sets
from researchkit.encoder.data.prepare import score_cache
from researchkit.engine.runtime.distributed import CacheBuilder, World


def turn(config: EncoderConfig, cores: list[int]) -> float:
    os.sched_setaffinity(0, cores)  # which the threads that it starts inherit
    (found,) = open_sets(config, World())
    with tempfile.TemporaryDirectory() as cache:
        return seconds(partial(score_cache, found.splits["train"], config, CacheBuilder(Path(cache))))


def main() -> None:
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        for number in range(32):
            write_film(Path(folder, f"{number}.mp4"), (340, 256), "H.264", 48, 2)
        config = EncoderConfig(data=(Path(folder),), val_share=0, clip_frames=16)
        turns = {"two cores": partial(turn, config, cores[:2]), "one core": partial(turn, config, cores[:1])}
        report("videos of Kinetics' size, at 224 pixels (target 1.7 ×)", take_turns(turns, 3))


if __name__ == "__main__":
    main()
