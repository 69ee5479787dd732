"""How quickly the explorers answer a slider, and how their opening depends on the size of the data.

    python benchmarks/explorers.py [--samples 1000 100000]

An answer is timed in the kernel, from the new value to the encoded pictures; the trip to the browser is not
included. Opening is timed until the cell ends with the widget on show, until its first picture is there, and until
all the data is listed.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import researchkit as rk
from researchkit.encoder.demo import flying_ball
from researchkit.grasp.tabletop import write_tabletops
from researchkit.groupdiff.demo import write_digits
from researchkit.media.tables import write_table
from researchkit.media.video import write_video
from researchkit.motion.gaits import write_gaits
from researchkit.show.window import Window
from researchkit.views.discs import write_discs


def answer_times(explorer):
    """For each slider of each view, the median and the longest answer in milliseconds."""
    window = Window(explorer)
    for view in explorer.views:
        window.follow({"view": view})
        window.idle.wait()
        for name, (control, _, holder) in list(window.built.items()):
            if control.kind not in ("slider", "player"):
                continue
            times, first = [], holder.value
            for value in np.linspace(*control.options[:2], 12).astype(type(first)).tolist():
                if value != holder.value:
                    start, holder.value = time.perf_counter(), value
                    window.idle.wait()
                    times.append(1000 * (time.perf_counter() - start))
                    assert not window.stage.failed, window.stage.message
            holder.value = first
            window.idle.wait()
            if times:
                yield f"{view}: {name}", statistics.median(times), max(times)
    window.close()


def sliders(root):
    write_video(root / "clip.mp4", flying_ball("left", np.random.default_rng(0), frames=64, size=480), 25)
    run = rk.learner(
        "motion", data=write_gaits(root / "gaits", 5), out=root / "run", text_encoder="words", steps=0
    ).run()
    run.folder.metrics.write_text(
        "".join(f'{{"step": {n}, "loss": {1 / n + n % 7 / 1e4}}}\n' for n in range(1, 100_001))
    )
    explorers = {
        "clips, at the published 64 frames of 224 px": rk.explore(
            root / "clip.mp4", "encoder", settings={"preset": "base"}
        ),
        "groups": rk.explore(write_digits(root / "digits", 200), "groupdiff"),
        "grasps, at 640 × 480": rk.explore(write_tabletops(root / "tables", 4, size=(640, 480)), "grasp"),
        "views": rk.explore(write_discs(root / "discs", 1, frames=24, side=256), "views"),
        "motions": rk.explore(root / "gaits", "motion"),
        "a run of 100,000 steps": rk.explore(root / "run", view="curves"),
    }
    explorers["a run of 100,000 steps"].views = {"curves": explorers["a run of 100,000 steps"].views["curves"]}
    for title, explorer in explorers.items():
        print(f"{title}; target 100 ms")
        for name, median, longest in answer_times(explorer):
            print(f"  {name}: {median:.0f} ms, at most {longest:.0f}")


def linked(source, paths):
    for place, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if place % 10_000 == 0:  # file systems limit the links to one file
            (original := path).write_bytes(source.read_bytes())
        else:
            os.link(original, path)
    return paths


def opening(root, counts):
    digit, bvh = next((root / "digits").rglob("*.png")), root / "gaits" / "walk_000.bvh"
    for count in counts:
        photos, takes = root / f"photos{count}", root / f"takes{count}"
        images = linked(digit, [photos / str(n // 100) / f"{n}.png" for n in range(count)])
        table = [(path.name, "walks") for path in linked(bvh, [takes / f"{n}.bvh" for n in range(count)])]
        write_table(takes / "captions.csv", ("file", "caption"), table)
        rows = [(path, "a digit", 4, 4, 4, 2, 0) for path in images]
        write_table(grasps := root / f"grasps{count}" / "a.csv", "image text x y width height angle".split(), rows)
        for recipe, data in {
            "encoder": photos,
            "groupdiff": photos,
            "views": photos,
            "grasp": grasps,
            "motion": takes,
        }.items():
            start = time.perf_counter()
            window = Window(rk.explore(data, recipe))
            shown = time.perf_counter() - start
            while not (window.stage.rows or window.idle.wait(0.002)):
                pass
            drawn = time.perf_counter() - start
            window.idle.wait()
            listed = time.perf_counter() - start
            assert window.rows, window.stage.message
            times = f"on show in {1000 * shown:.0f} ms, first picture in {drawn:.3f} s, listed in {listed:.2f} s"
            print(f"{recipe}, {count:,} files: {times}")
            window.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", nargs="+", type=int, default=[1000, 100_000])
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RESEARCHKIT_CACHE"] = f"{scratch}/cache"
        sliders(Path(scratch))
        opening(Path(scratch), asked.samples)
