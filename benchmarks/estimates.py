"""The dry run's estimates for the published presets on one H100, from any machine.

    python benchmarks/estimates.py [--recipes groupdiff]

Each preset gets generated data of its published shape, and frozen models that need no download. Neither changes the
trained network by more than its first layer. `--check` instead sets an estimate beside a short real run of DiT-B/2.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from baselines import motion
from time_to_score import TREE, command

from researchkit.engine.recipe import find_recipe
from researchkit.grasp.tabletop import write_tabletops
from researchkit.media.images import write_image
from researchkit.views.discs import write_discs

PIXELS = ("--tokenizer", "pixels", "--image-size", 32, "--groups-by", "class")
EPOCH = {"groupdiff": 1_281_167, "grasp": 89_639}  # ImageNet's training images, and all of OCID-VLG's sentences


def stand_ins(recipe: str, preset: str, data: Path) -> list[object]:
    if recipe == "encoder":
        return ["--synthetic", "image" if preset == "base" else "video"]
    if recipe == "grasp":
        return ["--data", write_tabletops(data, 30, size=(640, 480)), "--no-pretrained"]
    if recipe == "views":
        return ["--data", write_discs(data, 8, frames=12, side=256)]
    if recipe == "motion":
        motion.write_data(data)
        return [
            "--data",
            data,
            "--text-encoder",
            "words",
            "--representation",
            "humanml3d263",
            "--kinematic-loss",
            "none",
        ]
    for number, image in enumerate(np.random.default_rng(0).integers(0, 256, (300, 32, 32, 3), np.uint8)):
        write_image(data / str(number % 4) / f"{number}.png", image)
    return ["--data", data, *(PIXELS[:4] + ("--patch-size", 2) if preset.startswith("mar") else PIXELS)]


def row(recipe: str, preset: str, folder: Path) -> str:
    flags = [
        "--preset",
        preset,
        *stand_ins(recipe, preset, folder / "data"),
        "--device",
        "cpu",
        "--precision",
        "bf16",
    ]
    facts = command(TREE, folder / "cache", recipe, "train", *flags, "--dry-run", "--peak-tflops", 989)[1]
    settings = find_recipe(recipe).presets[preset]
    steps = settings["epochs"] * EPOCH[recipe] // settings["batch_size"] if recipe in EPOCH else facts["steps"]
    sizes = f"{facts['parameters'] / 1e6:,.0f}M | {facts['micro_batch_size']} | {facts['memory_gb']['total']:.1f}"
    hours = steps * facts["step_seconds"] / 3600
    return f"| {recipe} | `{preset}` | {sizes} | {float(f'{hours:.2g}'):,g} |"


def check(folder: Path) -> str:
    flags = ["groupdiff", "train", "--preset", "dit-base", *stand_ins("groupdiff", "dit-base", folder / "data")]
    flags += ["--batch-size", 8, "--steps", 12, "--eval-every", 0, "--device", "cpu"]
    estimate = command(TREE, folder / "cache", *flags, "--dry-run")[1]
    seconds, facts = command(TREE, folder / "cache", *flags, "--out", folder / "run")
    memory = f"{estimate['memory_gb']['total']:.2f} GB for {facts['peak_gb']:.2f}"
    return f"dit-base, the dry run: {estimate['seconds']:.0f} s for {seconds:.0f}, and {memory}"


def main() -> None:
    recipes = ["encoder", "groupdiff", "grasp", "views", "motion"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipes", nargs="+", choices=recipes, default=recipes)
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    published = [(recipe, preset) for recipe in options.recipes for preset in find_recipe(recipe).presets]
    published = [pair for pair in published if "tiny" not in pair[1] and pair[1] != "small"]
    for pair in [()] if options.check else published:
        with tempfile.TemporaryDirectory() as folder:
            print(row(*pair, Path(folder)) if pair else check(Path(folder)), flush=True)


if __name__ == "__main__":
    main()
