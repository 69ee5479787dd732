"""Does each recipe learn in bf16 on a GPU, across a resume, what it learns in float32 on the CPU?"""

import argparse
import logging
import sys
import tempfile
import traceback
from importlib.metadata import entry_points
from pathlib import Path
from statistics import mean

import researchkit as rk
from researchkit.engine.recipe import find_recipe
from researchkit.engine.runs.scores import read_metrics


def late_losses(recipe: str, folder: Path, device: str, steps: int) -> list[float]:
    """The mean loss after the resume: of the CPU's run, and of the other."""
    example = find_recipe(recipe).example(folder / "data")
    settings = example.settings | {"data": example.data, "cache_dir": folder / "cache"}
    settings |= {"log_every": 1, "eval_every": steps, "schedule_steps": steps}
    rk.learner(recipe, out=folder / "cpu", device="cpu", **settings | {"steps": steps}).run()
    for end in (steps // 2, steps):
        rk.learner(recipe, out=folder / "other", device=device, precision="bf16", **settings | {"steps": end}).run()
    runs = (read_metrics(folder / name) for name in ("cpu", "other"))
    return [mean(one["loss"] for one in run if "loss" in one and one["step"] > steps // 2) for run in runs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a few steps, with the CPU in place of the GPU")
    device, steps = ("cpu", 4) if parser.parse_args().rehearse else ("cuda", 200)
    logging.disable(logging.INFO)
    failed = False
    for recipe in sorted(entry_points(group="researchkit.recipes").names):
        try:
            with tempfile.TemporaryDirectory() as folder:
                exact, other = late_losses(recipe, Path(folder), device, steps)
            print(f"{recipe:<10} float32 on the CPU {exact:.4g}, bf16 on {device} {other:.4g}")
            failed |= not abs(other / exact - 1) < 0.1
        except Exception:
            traceback.print_exc()
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
