"""The CPU time of each `tiny` preset, and of the demo, with the scores that it buys, beside another revision's.

    python benchmarks/time_to_score.py REVISION [--jobs motion demo] [--seed 11]

Both revisions run their own command at the same time, on a thread each, with empty caches of their own. The
time is the whole process's, from its imports to its last checkpoint. The working tree scores both models.
Its dry run is set beside what it then measured. The real data is the tests', which RESEARCHKIT_TEST_DATA names.
All jobs take about an hour.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import researchkit as rk
from researchkit.groupdiff.demo import judge
from researchkit.motion.metrics import ground_speed
from researchkit.views.discs import write_discs

TREE = Path(__file__).resolve().parent.parent
SAMPLES = Path(os.environ.get("RESEARCHKIT_TEST_DATA", TREE.parent / "shared")).resolve() / "data"
Scores = dict[str, Any]


def command(tree: Path, cache: Path, *arguments: object) -> tuple[float, Scores]:
    """The CPU seconds of a command of the revision in `tree`, and its result with its peak memory."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "RESEARCHKIT_CACHE": str(cache)}
    words = [sys.executable, "-m", "researchkit", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile("w+") as result, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, cwd=tree, env=environment, stdout=result, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        result.seek(0)
        log.seek(0)
        assert status == 0, log.read()
        return usage.ru_utime + usage.ru_stime, json.load(result) | {"peak_gb": usage.ru_maxrss * 1024 / 1e9}


def unpacked(name: str, folder: Path) -> Path:
    if not (data := folder / Path(name).name).exists():
        with tarfile.open(SAMPLES / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return data


def training_data(recipe: str, folder: Path) -> list[object]:
    if recipe == "views":
        return ["--data", write_discs(folder / "discs", 400, seed=5)]
    if recipe == "grasp":
        return ["--data", SAMPLES / "grasp/grasp_tools"]
    if recipe == "motion":
        return ["--data", unpacked("motion/cmu", folder)]
    return [
        "--data",
        unpacked("groupdiff/fashion_mnist", folder),
        *["--labels", "clusters"] * (recipe == "encoder"),
    ]


def evaluated(recipe: str, run: Path, folder: Path, *flags: object) -> Scores:
    return command(TREE, folder / "cache", recipe, "eval", run, *flags)[1]


def encoder_scores(run: Path, folder: Path) -> Scores:
    return {"5-NN accuracy": evaluated("encoder", run, folder, "--data", folder / "fashion_mnist")["knn_top1"]}


def groupdiff_scores(run: Path, folder: Path) -> Scores:
    model, files = rk.load(run, device="cpu"), sorted(folder.glob("fashion_mnist/train/*/*"))
    real = np.stack([np.asarray(Image.open(file)) for file in files])
    real_labels = np.array([model.classes.index(file.parent.name) for file in files])
    samples = np.concatenate([model.predict(name, count=50, seed=n) for n, name in enumerate(model.classes)])
    agreement, spread = judge(real, real_labels, samples, np.arange(len(model.classes)).repeat(50))
    return {"agreement": agreement, "spread": spread}


def grasp_scores(run: Path, folder: Path) -> Scores:
    found = evaluated("grasp", run, folder, *training_data("grasp", folder))
    return {"J@1": found["j1"], "pasted J@1": found["pasted"]["j1"], "pasted IoU": found["pasted"]["mask_iou"]}


def views_scores(run: Path, folder: Path) -> Scores:
    fresh = write_discs(folder / "fresh", 256, seed=6, twins=True)
    found = evaluated("views", run, folder, "--data", fresh, "--split", "all")
    return {name: found[name] for name in ("psnr_baseline", "psnr", "psnr_transfer", "psnr_swapped", "shift_r2")}


def motion_scores(run: Path, folder: Path) -> Scores:
    found = evaluated("motion", run, folder, "--data", folder / "cmu", "--split", "test")
    model, scores = rk.load(run, device="cpu"), {}
    for verb in ("walks forward", "runs forward", "washes a window"):
        motions = [model.predict(f"a person {verb}", 3, seed=seed).joints for seed in range(8)]
        scores[verb] = np.mean([ground_speed(joints, 20) for joints in motions])
    return scores | {name: found[name] for name in ("foot_skate", "jitter", "bone_variation")}


SCORES = {
    "encoder": encoder_scores,
    "groupdiff": groupdiff_scores,
    "grasp": grasp_scores,
    "views": views_scores,
    "motion": motion_scores,
}


def compare(job: str, trees: dict[str, Path], seed: int, folder: Path) -> None:
    train = [] if job == "demo" else [job, "train", "--preset", "tiny", "--seed", seed, *training_data(job, folder)]
    runs = {name: folder / f"{job}-{number}" for number, name in enumerate(trees)}

    def timed(name: str) -> tuple[float, Scores]:
        seconds, facts = command(
            trees[name], runs[name].with_suffix(".cache"), *(train or ["demo"]), "--out", runs[name]
        )
        if train and trees[name] == TREE:  # while the other still trains, so that the machine is as busy
            estimate = command(TREE, folder / "cache", *train, "--dry-run")[1]
            memory = f"{estimate['memory_gb']['total']:.2f} GB for {facts['peak_gb']:.2f}"
            print(f"{job}, the dry run: {estimate['seconds']:.0f} s for {seconds:.0f}, and {memory}", flush=True)
        return seconds, facts

    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(trees, pool.map(timed, trees), strict=True))
    before = next(iter(results.values()))[0]
    for name, (seconds, facts) in results.items():
        scores = {key: f"{value:.3f}" for key, value in SCORES[job](runs[name], folder).items()} if train else facts
        listed = ", ".join(f"{key} {value}" for key, value in scores.items() if key != "report")
        print(f"{job}, {name}: {seconds:.0f} s, {seconds / before:.2f} ×; {listed}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--jobs", nargs="+", choices=[*SCORES, "demo"], default=[*SCORES, "demo"])
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the runs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        subprocess.run(["git", "archive", "-o", f"{scratch}/tree.tar", options.revision], cwd=TREE, check=True)
        with tarfile.open(f"{scratch}/tree.tar") as archive:
            archive.extractall(folder / "tree", filter="data")
        for job in options.jobs:
            compare(job, {options.revision: folder / "tree", "the working tree": TREE}, options.seed, folder)


if __name__ == "__main__":
    main()
