"""The engine's throughput beside a bare PyTorch loop that also clips and keeps an EMA.

Both train the same model on the same batches, read from the same files, in alternating rounds. The engine is timed
inside a real run, with its logging on. Start-up, validation and checkpoints are outside the timed steps, since the
bare loop has none.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from fastai.callback.core import Callback

import researchkit as rk
from researchkit.groupdiff.demo import write_digits


class BareLoop:
    """What one would write by hand, with the fastest stock kernels."""

    def __init__(self, learn: Any) -> None:
        self.config, self.loader, self.step = learn.config, learn.dls.train, 0
        self.model = copy.deepcopy(learn.model).train()
        self.parameters = list(self.model.parameters())
        self.average = [parameter.detach().clone() for parameter in self.parameters]
        self.optimizer = torch.optim.AdamW(
            self.parameters, self.config.lr, self.config.betas, weight_decay=0, fused=True
        )
        self.autocast = learn.precision.around_forward

    def train(self, steps: int) -> None:
        for step in range(self.step, self.step + steps):
            groups, singles = self.loader.one_batch(step).micro_batches[0].values()
            x, y, t, slots, noise = (
                torch.cat([groups[key], singles[key]]) for key in ("x", "y", "t", "slot", "noise")
            )
            runs = [(len(groups["x"]), self.config.group_size), (len(singles["x"]), 1)]
            with self.autocast():
                output = self.model.denoiser(self.model.process.add_noise(x, t, noise), t, y, slots, runs)
            torch.nn.functional.mse_loss(output.float(), noise - x).backward()
            torch.nn.utils.clip_grad_norm_(self.parameters, self.config.clip_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(self.average, self.parameters, 1 - self.config.ema_decay)
        self.step += steps


class TakeTurns(Callback):
    """After each round of the engine's steps, let the bare loop take the same ones."""

    order = 1000

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.seconds: list[tuple[float, float]] = []  # the engine's and the bare loop's, for each round

    def now(self) -> float:
        if self.learn.world.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def before_fit(self) -> None:
        self.bare = BareLoop(self.learn)
        self.began = self.now()

    def after_batch(self) -> None:
        if self.learn.step % self.steps == 0:
            handed_over = self.now()
            self.bare.train(self.steps)
            self.seconds.append((handed_over - self.began, self.now() - handed_over))
            self.began = self.now()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--width", type=int, default=96, help="sets the length of a step")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    turns = TakeTurns(options.steps)
    with tempfile.TemporaryDirectory() as folder:
        learn = rk.learner(
            "groupdiff",
            data=write_digits(Path(folder) / "digits"),
            out=Path(folder) / "run",
            steps=(options.rounds + 1) * options.steps,
            image_size=32,
            width=options.width,
            lr=1e-4,
            warmup_steps=0,
            weight_decay=0,
            workers=0,
            eval_every=0,
            save_every=0,
            cbs=turns,
        ).run()
    torch.testing.assert_close(turns.bare.parameters, list(learn.model.parameters()), atol=2e-3, rtol=0)

    engine, bare = zip(*turns.seconds[1:], strict=True)  # the first round warms up
    low, middle, high = statistics.quantiles(
        [theirs / ours for ours, theirs in zip(engine, bare, strict=True)], n=4
    )
    print(
        f"device {learn.world.device}, {options.threads} threads, {options.rounds} rounds of {options.steps} steps"
    )
    for name, seconds in [("engine", engine), ("bare loop", bare)]:
        print(f"{name}: {1000 * statistics.median(seconds) / options.steps:.1f} ms a step")
    print(f"throughput, engine / bare: median {middle:.3f}, quartiles {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
