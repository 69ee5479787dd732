"""How fast cached latents load against one .npy per image, and whether memory grows with the cache.

    python benchmarks/groupdiff_cache.py [--images 2048] [--rounds 31] [--folder DIR]

Contenders take turns within each round, and ratios are taken round by round. The original stores one frozen
sample of each posterior, so the like-for-like read is a latent without noise. Training also draws fresh noise,
which is timed as well. "Cold" drops the files from the kernel's page cache first; a virtual disk's host may still
have them.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from researchkit.core.caches import ArrayCache, Chunk, Field
from researchkit.core.files import sync
from researchkit.core.randomness import keyed_rng
from researchkit.groupdiff.data.caches import LatentCache
from researchkit.media.file_lists import FileList

SHAPE, BATCH = (4, 32, 32), 256


def make_cache(root: Path, images: int) -> LatentCache:
    """Random posteriors in the layout that `latent_cache` writes."""
    fields = dict.fromkeys(["plain", "mirrored"], Field((2, *SHAPE)))
    values = keyed_rng(0, "latents").random((256, 2, *SHAPE), dtype=np.float32)
    arrays = ArrayCache("latents", {}, images, fields, 256, root)
    arrays.build(lambda rows: Chunk(dict.fromkeys(fields, values[: len(rows)])))
    return LatentCache(arrays, SHAPE, stochastic=True, files=FileList.of([]))


def make_files(folder: Path, cache: LatentCache) -> list[str]:
    folder.mkdir()
    paths = [folder / f"{index}_rank_0.npy" for index in range(len(cache))]
    for index, path in enumerate(paths):
        np.save(path, cache.draw(index, None)[None])
        sync(path)
    return [str(path) for path in paths]


def evict(paths: list[str]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def spread(values: list[float]) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:6.2f} (quartiles {low:.2f} to {high:.2f})"


def time_loading(cache: LatentCache, paths: list[str], rounds: int, cold: bool) -> None:
    def rngs() -> list[np.random.Generator]:
        return [keyed_rng(0, "latent", 0, place) for place in range(BATCH)]

    contenders: dict[str, Callable[[list[int], list[bool]], object]] = {
        "one .npy per image": lambda rows, _: np.stack([np.load(paths[row])[0] for row in rows]),
        "draw, no noise": lambda rows, flips: np.stack(list(map(cache.draw, rows, [None] * BATCH, flips))),
        "draw, fresh noise": lambda rows, flips: np.stack(list(map(cache.draw, rows, rngs(), flips))),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    rng = keyed_rng(0, "batches")
    for _ in range(rounds + 1):
        for name in rng.permutation(list(contenders)):
            rows, flips = rng.permutation(len(cache))[:BATCH].tolist(), (rng.random(BATCH) < 0.5).tolist()
            if cold:
                evict([*(paths[row] for row in rows), *map(str, cache.path.glob("*.npy"))])
            started = time.perf_counter()
            contenders[name](rows, flips)
            times[name].append(1000 * (time.perf_counter() - started))
    print(f"\n{'Cold' if cold else 'Warm'} batches of {BATCH} latents, in random order (target: 10 times faster)")
    for name, taken in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times["one .npy per image"][1:], taken[1:], strict=True)]
        print(f"  {name:23} {statistics.median(taken[1:]):7.2f} ms   speed-up {spread(ratios)}")


def peak_after_reading(cache: LatentCache, mapped: bool) -> float:
    """This process's peak resident megabytes after it has read every row."""
    rng, array = keyed_rng(0, "order"), cache.arrays.mapped("plain")
    for index in rng.permutation(len(cache)).tolist():
        if mapped:
            array[index].sum()
        else:
            cache.draw(index, rng, flip=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure_memory(small: LatentCache, large: LatentCache) -> None:
    print(f"\nPeak memory of a new worker that reads {len(small):,}, then {len(large):,} rows (target: flat)")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, mapped in [("draw", False), ("a memory map instead", True)]:
            peaks = [
                [pool.apply(peak_after_reading, (cache, mapped)) for cache in (small, large)] for _ in range(3)
            ]
            first, second = np.median(peaks, axis=0)
            print(f"  {name:23} {first:7.1f} MB, {second:7.1f} MB   ratio {spread([b / a for a, b in peaks])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=2048, help="in the smaller cache; each takes 0.75 MB of disk")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    options = parser.parse_args()
    if options.images < BATCH or options.rounds < 2:
        parser.error(f"give at least {BATCH} images and 2 rounds")
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        small, large = (make_cache(Path(scratch), options.images * factor) for factor in (1, 10))
        measure_memory(small, large)
        paths = make_files(Path(scratch, "vae-256"), small)
        for cold in [False, True] if hasattr(os, "posix_fadvise") else [False]:
            time_loading(small, paths, options.rounds, cold)


if __name__ == "__main__":
    main()
