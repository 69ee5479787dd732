"""Do groups help at a small scale? Train with groups of 1 and of 4 nearest neighbours, at equal steps and seeds.

The two need not be best at the same guidance, so each is scored at several, and its lowest mean FID is in bold.
Runs and scores are kept under --out, so the same command resumes.
"""

import argparse
import json
import statistics
from pathlib import Path

import researchkit as rk
from researchkit.engine.runtime.distributed import join_world
from researchkit.groupdiff.config import EvalOptions
from researchkit.groupdiff.verbs.evaluate import evaluate


def scores_of(run: Path, options: argparse.Namespace, guidance: float) -> dict[str, float]:
    kept = run / f"scores_{options.extractor.replace('/', '_')}_{options.count}_guidance{guidance}.json"
    if not kept.exists():
        settings = {"extractor": options.extractor, "count": options.count, "guidance": (guidance,)}
        asked = EvalOptions(data=(options.data,), split="train", **settings)
        world = join_world()
        kept.write_text(json.dumps(evaluate(rk.load(run).to(world.device), asked, world)))
    return json.loads(kept.read_text())


def rows_of(size: int, options: argparse.Namespace) -> list[str]:
    runs = [options.out / f"size{size}_seed{seed}" for seed in options.seeds]
    for seed, run in zip(options.seeds, runs, strict=True):
        settings = {"preset": options.preset, "steps": options.steps, "eval_every": options.steps, "seed": seed}
        settings |= {"optimizer": "adamw", "schedule": "constant", "lr": 2e-3, "ema_decay": 0.995}
        rk.learner(
            "groupdiff", data=options.data, out=run, group_size=size, features=options.features, **settings
        ).run()
    sweep = {guidance: [scores_of(run, options, guidance) for run in runs] for guidance in options.guidance}
    best = min(sweep, key=lambda guidance: sum(one["fid"] for one in sweep[guidance]))
    rows = []
    for guidance, scores in sweep.items():
        columns = [[one[name] for one in scores] for name in ("fid", "precision", "recall")]
        cells = [f"{statistics.mean(c):.3g} ± {statistics.stdev(c) if c[1:] else 0:.2g}" for c in columns]
        if guidance == best:
            cells[0] = f"**{cells[0]}**"
        rows.append(
            f"| {size} | {guidance:g} | {' | '.join(cells)} | {', '.join(f'{fid:.3g}' for fid in columns[0])} |"
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/group_sizes"))
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--features", default="dinov2-s", help="the encoder that finds the neighbours")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--guidance", type=float, nargs="+", default=[1.0, 1.5, 2.0, 3.0, 4.0])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--extractor", default="timm/resnet18.a1_in1k")
    options = parser.parse_args()

    rows = [row for size in options.sizes for row in rows_of(size, options)]
    print(
        "| Group size | Guidance | FID | Precision | Recall | FID of each seed |", "|---" * 6 + "|", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()
