"""What the motion stream's cache saves, and whether streaming and drawing stay as fast as they began.

    python benchmarks/motion_speed.py [--presets tiny humanml3d] [--rounds 5]

The baseline is the original's algorithm: every update recomputes all history. It shares our weights and kernels,
and keeps our text cache and batched guidance. Weights are random, since they do not change the work. One thread is
used, contenders take turns, times are CPU seconds, and ratios are medians of the rounds.
"""

import argparse
import resource
import statistics
import sys
import time
from collections import deque

import numpy as np
import torch

from researchkit.motion.config import PRESETS, MotionConfig
from researchkit.motion.data.writers import draw_motion
from researchkit.motion.gaits import gait
from researchkit.motion.inference import MotionModel, describe
from researchkit.motion.model.skeleton import T_POSE

PROMPTS = ("a person walks forward", "someone is waving a hand", "a person runs forward")


def random_model(preset):
    changes = {"text_encoder": "words", "representation": "humanml3d263", "fps": 20}
    model = MotionModel(describe(MotionConfig().updated(PRESETS[preset] | changes), 263, 64, T_POSE)).eval()
    torch.nn.init.normal_(model.network.head.head.weight, std=0.02)
    return model


def timed(work, *arguments):
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def ratio(slow, fast):
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{statistics.median(ratios):.2f} × ({min(ratios):.2f} to {max(ratios):.2f})"


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def cache(preset, rounds):
    model, times = random_model(preset), {True: [], False: []}
    history = np.random.default_rng(0).normal(size=(600 + model.description["band"] - 1, 263))
    streams = {cached: model.stream(history, context=1000, cached=cached) for cached in times}
    for stream in streams.values():
        stream.push(PROMPTS[0])
    for _ in range(rounds):
        for cached, stream in streams.items():
            times[cached].append(timed(stream.push, PROMPTS[0])[0])
    ours, theirs = (stream.source.frames.x[0, -model.description["band"] :] for stream in streams.values())
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    each, gain = 1000 * statistics.median(times[True]), ratio(times[False], times[True])
    print(f"{preset}: an update after 600 frames takes {each:.1f} ms, {gain} faster; target 8")


def endless(rounds):
    def advance(stream, frames):
        for block in range(frames // 50):
            stream.push(PROMPTS[block % 3], 50)

    model = random_model("tiny")
    young, old = model.stream(), model.stream()
    for stream in (young, old):
        advance(stream, 1000)
    early = peak_megabytes()
    advance(old, 9000)
    late = peak_megabytes()
    first, last = zip(
        *([timed(advance, stream, 100)[0] for stream in (young, old)] for _ in range(rounds)), strict=True
    )
    print(
        f"tiny: a frame at 10,000 costs {ratio(last, first)} one at 1,000; peak memory {early:.0f} → {late:.0f} MB"
    )
    print(f"tiny: streams at {ratio([100 / model.fps] * rounds, last)} real time; target 5")


def drawing(rounds):
    def per_frame(joints):
        return timed(deque, draw_motion(joints, [PROMPTS[0]] * len(joints)), 0)[0] / len(joints)

    joints = gait("circle", 1000).joints()
    short, long = zip(*((per_frame(joints[:40]), per_frame(joints)) for _ in range(min(rounds, 3))), strict=True)
    each = 1000 * statistics.median(long)
    print(
        f"drawing: a frame of a 1,000-frame clip takes {each:.1f} ms, {ratio(long, short)} one of a 40-frame clip"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--presets", nargs="+", default=["tiny", "humanml3d"], choices=["tiny", "humanml3d"])
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    torch.set_num_threads(1)
    endless(asked.rounds)  # first, since a larger model would hide its memory behind a higher peak
    drawing(asked.rounds)
    for preset in asked.presets:
        cache(preset, asked.rounds)
