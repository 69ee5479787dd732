"""Planning an epoch of ImageNet's size, beside the original's algorithm as a plain Python loop.

The original's code is not used: the baseline is its algorithm, written here with lists and a set. Both are given
the same labels and the same table of 100 neighbours for each image. Neighbours are random images of the same class.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from researchkit.groupdiff.data.groups import ByClass, ByNeighbours, EpochPlan

BATCH, GROUP, RATIO, CLASSES = 256, 4, 0.1, 1000


def plain_plan(samples: int, candidates: Callable[[int], Iterable[int]], epoch: int) -> list[list[int]]:
    rng, order = random.Random(epoch), list(range(samples))
    rng.shuffle(order)
    anchors = order[: int(1.5 * samples * RATIO / GROUP)]
    free, groups = set(order[len(anchors) :]), []
    for anchor in anchors:
        group = [anchor]
        for candidate in candidates(anchor):
            if candidate in free and candidate not in group:
                group.append(candidate)
                if len(group) == GROUP:
                    free.difference_update(group)
                    groups.append(group)
                    break
        else:
            free.add(anchor)
    kept = int(samples * RATIO / GROUP)
    free.update(index for group in groups[kept:] for index in group)
    grouped, singles = [index for group in groups[:kept] for index in group], list(free)
    rng.shuffle(singles)
    batches = [
        rows[start : start + BATCH]
        for rows in (grouped, singles)
        for start in range(0, len(rows) - BATCH + 1, BATCH)
    ]
    rng.shuffle(batches)
    return batches


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_280_000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    in_class = options.samples // CLASSES
    samples, labels = in_class * CLASSES, np.arange(CLASSES).repeat(in_class)
    table = np.random.default_rng(0).integers(in_class, size=(samples, 100), dtype=np.int32)
    table += (labels * in_class).astype(np.int32)[:, None]
    members = [range(label * in_class, (label + 1) * in_class) for label in range(CLASSES)]
    cases = {
        "neighbour groups": ([ByNeighbours(table), ByClass(labels)], lambda anchor: table[anchor].tolist()),
        "class groups": ([ByClass(labels)], lambda anchor: members[anchor // in_class]),
    }
    for name, (groupings, candidates) in cases.items():
        plan = EpochPlan(samples, BATCH, GROUP, int(BATCH * RATIO / GROUP), 0, groupings)
        pairs = [
            (seconds(partial(plan.epoch, epoch)), seconds(partial(plain_plan, samples, candidates, epoch)))
            for epoch in range(options.rounds)
        ]
        ours, plain = (statistics.median(times) for times in zip(*pairs, strict=True))
        ratios = sorted(theirs / mine for mine, theirs in pairs)
        spread = f"{statistics.median(ratios):.1f} times as fast ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(f"{name}, {samples:,} images: ours {ours:.3f} s, plain loop {plain:.3f} s, {spread}")


if __name__ == "__main__":
    main()
