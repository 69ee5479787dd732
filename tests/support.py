"""Ways to run the product and read what it leaves."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from researchkit.cli.main import main

PATIENCE = 240  # seconds; only a hang takes this long

# A device test also runs on the CPU where it can, so that it cannot rot where there is no GPU.
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def cli(*arguments):
    """Run the command line in this process."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(*arguments, processes=None, script=None):
    """The command for a real process, or for `processes` of them under torchrun."""
    launcher = []
    if processes:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", processes]
        launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    target = [script] if script else ["-m", "researchkit"]
    return [str(part) for part in [sys.executable, *launcher, *target, *arguments]]


def spawn(*arguments, env=None, timeout=PATIENCE, **how):
    done = subprocess.run(
        command(*arguments, **how), capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {})
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def succeed(outcome):
    assert outcome.status == 0, outcome.err
    return outcome


@contextmanager
def running_until(run, step, *arguments, **how):
    """Start a trainer, enter the block once it has logged `step`, and SIGKILL it on the way out."""
    process = subprocess.Popen(command(*arguments, **how), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + PATIENCE
        while max(losses(run), default=0) < step:
            assert process.poll() is None, "the trainer ended early"
            assert time.monotonic() < deadline, "the trainer hangs"
            time.sleep(0.005)
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step_*"))


def records(run):
    path = Path(run) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(run, key):
    """A logged value by step. No step may have it twice."""
    pairs = [(record["step"], record[key]) for record in records(run) if key in record]
    assert [step for step, _ in pairs] == sorted({step for step, _ in pairs})
    return dict(pairs)


def losses(run):
    return column(run, "loss")


def assert_agree(run, other, key="loss"):
    ours, theirs = column(run, key), column(other, key)
    assert ours and list(ours) == list(theirs)
    for step, value in ours.items():
        assert abs(value - theirs[step]) <= 1e-4 * max(1, abs(value)), f"{key} at step {step}"


def final_tensors(run):
    """The model, and everything in the last checkpoint."""
    last = max((Path(run) / "checkpoints").glob("step_*"))
    files = [Path(run) / "model" / "model.safetensors", *last.glob("*.safetensors")]
    return {f"{path.name}:{name}": tensor for path in files for name, tensor in load_file(path).items()}


def assert_identical(run, other):
    torch.testing.assert_close(final_tensors(run), final_tensors(other), rtol=0, atol=0)
    for key in ("loss", "lr", "grad_norm", "samples_seen", "val/loss"):
        assert column(run, key) == column(other, key), key


def contents(path):
    """The bytes of a file, or of each file under a folder."""
    path = Path(path)
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def sources_in(data):
    """The photos, videos and takes of a recipe's example, or its scenes where these are folders."""
    scenes = [path.parent for path in sorted(data.glob("*/transforms.json"))]
    files = (path for path in sorted(data.rglob("*")) if path.suffix in (".png", ".jpg", ".mp4", ".bvh"))
    return scenes or [path for path in files if "_mask" not in path.name and "_depth" not in path.name]


def make_twins(data):
    """Overwrite every second source with its neighbour."""
    neighbours = defaultdict(list)
    for source in sources_in(data):
        neighbours[source.parent, source.suffix].append(source)
    for sources in neighbours.values():
        for first, second in zip(sources[::2], sources[1::2], strict=False):
            shutil.copytree(first, second, dirs_exist_ok=True) if first.is_dir() else shutil.copy(first, second)


def train_small_groupdiff(data, out, *flags, steps=4):
    """Train a GroupDiff that takes a moment and changes visibly in a few steps."""
    small = ("--width", 24, "--depth", 1, "--batch-size", 12, "--sampling-steps", 3, "--device", "cpu")
    lively = ("--warmup-steps", 0, "--lr", 0.01, "--log-every", 1, "--steps", steps)
    return cli("groupdiff", "train", "--data", data, "--out", out, *small, *lively, *flags)
