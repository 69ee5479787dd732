"""Do groups help at a small scale? Train `tiny` with groups of 1 and of 4, at equal steps, over several seeds.

Each model is scored at several guidance scales, since the two need not be best at the same one. Runs and scores are
kept under --out, so the same command resumes.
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
        asked = EvalOptions(
            data=(options.data,), split="train", extractor=options.extractor, count=options.count, guidance=guidance
        )
        world = join_world()
        kept.write_text(json.dumps(evaluate(rk.load(run).to(world.device), asked, world)))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/group_sizes"))
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--guidance", type=float, nargs="+", default=[1.0, 2.0])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--extractor", default="timm/resnet18.a1_in1k")
    options = parser.parse_args()

    lines = ["| Group size | Guidance | FID | Precision | Recall | FID of each seed |", "|---|---|---|---|---|---|"]
    for size in options.sizes:
        runs = [options.out / f"size{size}_seed{seed}" for seed in options.seeds]
        for seed, run in zip(options.seeds, runs, strict=True):
            settings = {"steps": options.steps, "group_size": size, "seed": seed, "eval_every": options.steps}
            rk.learner("groupdiff", preset="tiny", data=options.data, out=run, **settings).run()
        for guidance in options.guidance:
            scores = [scores_of(run, options, guidance) for run in runs]
            columns = [[one[name] for one in scores] for name in ("fid", "precision", "recall")]
            cells = [f"{statistics.mean(c):.3g} ± {statistics.stdev(c) if c[1:] else 0:.2g}" for c in columns]
            lines.append(
                f"| {size} | {guidance:g} | {' | '.join(cells)} | {', '.join(f'{fid:.3g}' for fid in columns[0])} |"
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
