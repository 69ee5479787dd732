"""Drawing targets and J@5 for a 480 × 640 photo with 20 grasps, beside the originals' full-image rasters.

The originals' code is not used. The baselines are their methods, written with scikit-image's compiled polygon fill
and Gaussian filter. The baseline's targets stop at the photo's size, without the letterboxing that ours include.
Its J@5 skips pairs that fail the angle test, as the originals do. A second baseline also stops at the first hit.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
from skimage.draw import polygon
from skimage.filters import gaussian

from researchkit.grasp.metrics import hits
from researchkit.grasp.model.geometry import angle_error, letterbox, to_corners, transform
from researchkit.grasp.model.maps import draw_maps

SHAPE, CANVAS = (480, 640), (416, 416)


def raster_targets(grasps: np.ndarray) -> list[np.ndarray]:
    position, angle, width = np.zeros((3, *SHAPE))
    for grasp, corners in zip(grasps, to_corners(grasps * (1, 1, 0.5, 1, 1)).astype(int), strict=True):
        pixels = polygon(corners[:, 1], corners[:, 0], SHAPE)
        position[pixels], angle[pixels], width[pixels] = 1, int(grasp[4] % 180), min(grasp[2], 100) / 100
    return [values.astype(np.uint8) for values in (gaussian(position, 3) * 255, angle, gaussian(width, 3) * 255)]


def our_targets(grasps: np.ndarray) -> np.ndarray:
    return draw_maps(transform(grasps, letterbox(SHAPE[::-1], CANVAS)), CANVAS)


def raster_iou(first: np.ndarray, second: np.ndarray) -> float:
    canvas = np.zeros(SHAPE)
    for corners in to_corners([first, second]).astype(int):
        canvas[polygon(corners[:, 1], corners[:, 0], SHAPE)] += 1
    return np.count_nonzero(canvas == 2) / np.count_nonzero(canvas > 0)


def raster_j5(predicted: np.ndarray, true: np.ndarray, stop_early: bool = False) -> bool:
    pairs = np.argwhere(angle_error(predicted[:, None, 4], true[:, 4]) <= 30)
    overlaps = (raster_iou(predicted[k], true[n]) for k, n in pairs)
    return any(overlap > 0.25 for overlap in (overlaps if stop_early else list(overlaps)))


def milliseconds(work: Callable[..., object], cases: list[tuple]) -> float:
    """CPU time for one case, averaged over all."""
    started = time.process_time()
    for case in cases:
        work(*case)
    return 1000 * (time.process_time() - started) / len(cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    for layout, reach in {"all over the photo": (270, 190), "on one object": (60, 60)}.items():
        low, high = (320 - reach[0], 240 - reach[1], 30, 20, -90), (320 + reach[0], 240 + reach[1], 100, 20, 90)
        pairs = [(rng.uniform(low, high, (5, 5)), rng.uniform(low, high, (20, 5))) for _ in range(arguments.photos)]
        labels = [(true,) for _, true in pairs]
        same = sum(raster_j5(*pair) == hits(*pair).any() for pair in pairs)
        print(f"20 grasps {layout}; the J@5 verdicts agree on {same} of {len(pairs)} photos")
        contests = {
            "targets": (raster_targets, our_targets, labels),
            "J@5": (raster_j5, hits, pairs),
            "J@5, raster stopping at the first hit": (lambda *pair: raster_j5(*pair, True), hits, pairs),
        }
        for name, (theirs, ours, cases) in contests.items():
            rounds = [(milliseconds(theirs, cases), milliseconds(ours, cases)) for _ in range(arguments.rounds)]
            slow, fast = map(statistics.median, zip(*rounds, strict=True))
            print(f"  {name}: raster {slow:.2f} ms, ours {fast:.3f} ms, {slow / fast:.0f} times faster")


if __name__ == "__main__":
    main()
