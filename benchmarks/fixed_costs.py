"""What a run pays besides its steps: starting Python, pausing for a checkpoint, and resuming late."""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import torch
from fastai.callback.core import Callback, CancelFitException
from torch import nn
from turns import report, seconds, take_turns

import researchkit as rk
from researchkit.engine.runtime.checkpoints import Checkpoint, list_checkpoints
from researchkit.engine.synthetic import SineFit
from researchkit.groupdiff.demo import write_digits

PEAK = """
import atexit, runpy, sys
atexit.register(lambda: sys.stderr.write(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
_, how, what, *sys.argv[1:] = sys.argv
exec(what) if how == "-c" else runpy.run_module(what, run_name="__main__")
"""


def start_up(_: Path, rounds: int) -> None:
    commands = {
        "import torch": ["-c", "import torch"],
        "import researchkit": ["-c", "import researchkit"],
        "researchkit --help": ["-m", "researchkit", "--help"],
        "researchkit grasp train --help": ["-m", "researchkit", "grasp", "train", "--help"],
    }
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    timers = {name: partial(seconds, partial(run, [sys.executable, *words])) for name, words in commands.items()}
    report("a new process", take_turns(timers, rounds))
    for name, words in commands.items() if sys.platform == "linux" else ():
        kilobytes = run([sys.executable, "-c", PEAK, *words], stderr=subprocess.PIPE).stderr.split()[-1]
        print(f"  {name}: at most {int(kilobytes) / 1e3:.0f} MB")


class SaveInTurns(Callback):
    """After the first step, time the engine's saves and `torch.save` on the same state."""

    order = 1000

    def __init__(self, file: Path, rounds: int) -> None:
        self.file, self.rounds = file, rounds

    def plain(self) -> None:
        with self.file.open("wb") as file:
            torch.save({"model": self.learn.model.state_dict(), "opt": self.learn.optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    def pause(self) -> float:
        """The call's time, and each spell of over 20 ms in which the writer then keeps Python from running."""
        saves = self.learn.checkpointing
        self.learn.step += 1
        paused = seconds(saves.start_save)
        while saves.writing and not saves.writing.done():
            nap = seconds(partial(time.sleep, 0.001))
            paused += nap if nap > 0.02 else 0
        saves.wait()
        return paused

    def waiting(self) -> float:
        self.learn.step += 1
        return seconds(self.learn.checkpointing.save)

    def after_batch(self) -> None:
        self.learn.checkpointing.wait()  # for the buffer, which a run makes during its first steps
        first = self.pause()
        timers = {
            "torch.save and fsync": partial(seconds, self.plain),
            "the default save": self.pause,
            "--no-background-saves": self.waiting,
        }
        results = take_turns(timers, self.rounds)
        report(f"training paused by a checkpoint of {self.file.stat().st_size / 1e9:.2f} GB", results)
        held = self.learn.checkpointing.staging.size / 1e6
        print(f"  the default save holds {held:.0f} MB of the host's memory; its first pause was {first:.3f} s")
        raise CancelFitException


def checkpoint(folder: Path, rounds: int) -> None:
    model = nn.Sequential(nn.Linear(1, 2048), *(nn.Linear(2048, 2048) for _ in range(20)), nn.Linear(2048, 1))
    turns = SaveInTurns(folder / "plain.pt", rounds)
    learn = rk.learner(
        SineFit, out=folder / "run", model=model, lr=1e-6, save_every=100, eval_every=0, cbs=turns
    ).run()
    ours = Checkpoint(list_checkpoints(learn.folder.checkpoints)[learn.step]).read()
    for name, tensor in torch.load(turns.file, "cpu", weights_only=True)["model"].items():
        assert torch.equal(ours[f"weights/model.{name}"], tensor), name


class OneStep(Callback):
    def after_step(self) -> None:
        raise InterruptedError("one step is done, and nothing is saved")


class Jump(Callback):
    """Stand in for the steps up to `step`, and for the records that they would have logged."""

    order = 1000

    def __init__(self, step: int) -> None:
        self.target = step

    def after_record(self, record: dict) -> None:
        for step in range(50, self.target, 50):
            self.learn.files.after_record(record | {"step": step})

    def after_batch(self) -> None:
        self.learn.step = self.target
        raise CancelFitException


def resuming(folder: Path, rounds: int) -> None:
    settings = {"data": write_digits(folder / "digits"), "steps": 2_000_000, "eval_every": 0, "log_every": 1}

    def resume(step: int) -> None:
        learn = rk.learner("groupdiff", out=folder / str(step), cbs=OneStep(), **settings)
        try:
            learn.run()
        except InterruptedError:
            assert learn.step == step + 1

    for step in (10, 1_000_000):
        rk.learner("groupdiff", out=folder / str(step), cbs=Jump(step), **settings).run()
    timers = {f"at step {step:,}": partial(seconds, partial(resume, step)) for step in (10, 1_000_000)}
    report("resuming and taking one step, with Python already started", take_turns(timers, rounds))
    for name, timer in timers.items():
        tracemalloc.start()
        timer()
        print(f"  {name}: at most {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB of Python's objects")
        tracemalloc.stop()


def main() -> None:
    parts = {"start": start_up, "checkpoint": checkpoint, "resume": resuming}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options.rounds)


if __name__ == "__main__":
    main()
