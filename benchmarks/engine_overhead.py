"""The engine's loop beside bare PyTorch, Lightning and accelerate; with `--processes 2`, beside plain DDP.

All train the same model on the same batches, with clipping, fused AdamW and an EMA, and must end with the same
weights. Each has processes of its own, which run its usual loop and wait after every round for their next turn.
The engine is timed inside a real run, with its logging and its guard on. Start-up, validation and checkpoints are
outside the timed steps.
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import resource
import socket
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from fastai.callback.core import Callback
from torch import Tensor, nn
from turns import report, take_turns

import researchkit as rk
from researchkit.engine.runtime.distributed import compute_dtype
from researchkit.groupdiff.demo import write_digits


class Baton:
    """A contender's end of its turns."""

    def __init__(self, pipe: Connection, steps: int) -> None:
        self.pipe, self.steps, self.done = pipe, steps, 0
        self.began = self.now()

    def now(self) -> tuple[float, float]:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter(), time.process_time()

    def after_step(self, weights: Iterable[Tensor], average: Iterable[Tensor]) -> None:
        self.done += 1
        if self.done % self.steps:
            return
        self.pipe.send([(now - then) / self.steps for now, then in zip(self.now(), self.began, strict=True)])
        while self.pipe.recv() == "results":
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else host
            flat = [nn.utils.parameters_to_vector(some).detach().cpu().numpy() for some in (weights, average)]
            self.pipe.send((peak, *flat))
        self.began = self.now()


class Denoising(nn.Module):
    """The recipe's loss, written out. Under DDP, each process has an equal part in the mean."""

    def __init__(self, learn: Any) -> None:
        super().__init__()
        self.model, self.config, self.processes = learn.model.train(), learn.config, learn.world.size

    def forward(self, micro_batch: dict[str, dict[str, Tensor]]) -> Tensor:
        x, y, t, slots, noise = (
            torch.cat([part[key] for part in micro_batch.values()]) for key in ("x", "y", "t", "slot", "noise")
        )
        runs = [(len(part["x"]), self.config.group_size if k == "groups" else 1) for k, part in micro_batch.items()]
        output = self.model.denoiser(self.model.process.add_noise(x, t, noise), t, y, slots, runs)
        return nn.functional.mse_loss(output.float(), noise - x) * (
            len(x) * self.processes / self.config.batch_size
        )


def batches(learn: Any) -> Iterator[Any]:
    return (learn.dls.train.one_batch(step).micro_batches[0] for step in range(learn.end))


def adamw(learn: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        learn.model.parameters(), learn.config.lr, learn.config.betas, weight_decay=0, fused=True
    )


def half_precision(learn: Any) -> str | None:
    dtype = compute_dtype(learn.config.precision, learn.world.device)
    return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)


def bare(learn: Any, baton: Baton) -> None:
    """What one would write by hand, with the fastest stock kernels."""
    module: nn.Module = Denoising(learn)
    if learn.world.size > 1:
        module = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    optimizer, weights = adamw(learn), list(learn.model.parameters())
    average = [weight.detach().clone() for weight in weights]
    for batch in batches(learn):
        with learn.precision.around_forward():
            loss = module(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, learn.config.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(average, weights, 1 - learn.config.ema_decay)
        baton.after_step(weights, average)


def with_accelerate(learn: Any, baton: Baton) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=learn.world.device.type == "cpu", mixed_precision=half_precision(learn))
    module, optimizer = accelerator.prepare(Denoising(learn), adamw(learn))
    weights = list(module.parameters())
    average = [weight.detach().clone() for weight in weights]
    for batch in batches(learn):
        accelerator.backward(module(batch))
        accelerator.clip_grad_norm_(weights, learn.config.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(average, weights, 1 - learn.config.ema_decay)
        baton.after_step(weights, average)


def with_lightning(learn: Any, baton: Baton) -> None:
    import lightning
    from lightning.pytorch.callbacks import WeightAveraging
    from lightning.pytorch.loggers import CSVLogger

    averaging = WeightAveraging(multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(learn.config.ema_decay))

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.loss = Denoising(learn)

        def training_step(self, batch: Any) -> Tensor:
            loss = self.loss(batch)
            self.log("loss", loss, batch_size=learn.config.batch_size)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            baton.after_step(self.parameters(), averaging._average_model.parameters())

        def configure_optimizers(self) -> torch.optim.AdamW:
            return adamw(learn)

    lightning.Trainer(
        accelerator=learn.world.device.type,
        devices=1,
        precision={"bf16": "bf16-mixed", "fp16": "16-mixed", None: "32-true"}[half_precision(learn)],
        max_steps=learn.end,
        gradient_clip_val=learn.config.clip_norm,
        callbacks=[averaging],
        logger=CSVLogger(learn.config.out),
        log_every_n_steps=learn.config.log_every,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), batches(learn))


def engine(learn: Any, baton: Baton) -> None:
    class HandOver(Callback):
        order = 1000

        def after_batch(self) -> None:
            baton.after_step(learn.model.parameters(), learn.ema.average.parameters())

    learn.add_cb(HandOver()).run()


def work(loop: Callable[..., None], settings: dict, environment: dict, pipes: Any, options: Any) -> None:
    parents_end, pipe = pipes
    parents_end.close()  # so that this process ends when its parent is killed
    os.environ.update(environment)
    torch.set_num_threads(options.threads)
    loop(rk.learner("groupdiff", **settings), Baton(pipe, options.steps))


class Contender:
    """The processes of one loop. They have taken their first round when this returns."""

    def __init__(self, loop: Callable[..., None], settings: dict[str, Any], options: Any) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        self.pipes, self.processes, self.cpu_seconds = [], [], []
        for rank in range(options.processes):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(options.processes)}
            ours, theirs = multiprocessing.Pipe()
            arguments = (loop, settings, meeting | place if options.processes > 1 else {}, (ours, theirs), options)
            self.processes.append(multiprocessing.get_context("fork").Process(target=work, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def answers(self, question: str | None) -> list[Any]:
        for pipe in self.pipes if question else ():
            pipe.send(question)
        return [pipe.recv() for pipe in self.pipes]

    def round(self) -> float:
        wall, cpu = zip(*self.answers("go on"), strict=True)
        self.cpu_seconds.append(sum(cpu))
        return max(wall)

    def end(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def compare(contenders: dict[str, Contender], options: Any) -> None:
    title = f"{options.processes} × {options.threads} threads, {options.rounds} rounds of {options.steps}"
    timers = {name: partial(Contender.round, one) for name, one in contenders.items()}
    before = next(iter(contenders.values())).answers("results")[0][1]
    results = take_turns(timers, options.rounds)
    report(f"the time of a step ({title})", results)
    report("its CPU time, which other programs disturb less", {k: v.cpu_seconds[1:] for k, v in contenders.items()})
    print("researchkit's throughput over each peer's: the median, and its 95% confidence interval")
    for peer in (name for name in results if name != "researchkit"):
        ratios = sorted(theirs / ours for theirs, ours in zip(results[peer], results["researchkit"], strict=True))
        outside = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1)  # by the sign test
        print(f"  {peer:26}{statistics.median(ratios):8.3f} ({ratios[outside]:.3f} to {ratios[-1 - outside]:.3f})")
    outcomes = {name: one.answers("results")[0] for name, one in contenders.items()}
    _, *expected = next(iter(outcomes.values()))
    print("the peak memory of a process, or on a GPU of its tensors")
    for name, (peak, *ended) in outcomes.items():
        apart = max(abs(a - b).mean() / abs(b - before).mean() for a, b in zip(ended, expected, strict=True))
        print(f"  {name:26}{peak / 1e6:8.0f} MB; weights and average differ by {apart:.0e} of their movement")
        assert apart < 0.02, f"{name} did other work"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--steps", type=int, default=1, help="in each round")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--width", type=int, default=96, help="sets the length of a step")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    for name in ("torch._dynamo", "researchkit.engine.train.learner", "researchkit.groupdiff.recipe"):
        importlib.import_module(name)  # once, and not in every process

    loops = {"bare PyTorch" if options.processes == 1 else "plain DDP": bare, "researchkit": engine}
    loops |= {"Lightning": with_lightning, "accelerate": with_accelerate} if options.processes == 1 else {}
    contenders: dict[str, Contender] = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"data": write_digits(Path(folder) / "digits"), "cache_dir": Path(folder) / "cache"}
        settings |= {"image_size": 32, "width": options.width, "batch_size": 32 * options.processes}
        settings |= {"steps": 10**6, "lr": 1e-4, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0}
        settings |= {"ema_decay": 0.75, "ema_warmup": False, "workers": 0, "eval_every": 0, "save_every": 0}
        try:
            for name, loop in loops.items():
                contenders[name] = Contender(loop, settings | {"out": Path(folder) / name}, options)
                contenders[name].answers(None)
            compare(contenders, options)
        finally:
            for contender in contenders.values():
                contender.end()


if __name__ == "__main__":
    main()
