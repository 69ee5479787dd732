"""Several torchrun agents on loopback stand for several machines."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from demanding_recipe import Demanding
from jobs import on_ranks
from support import PATIENCE, assert_agree, assert_identical, free_port, losses, saved_steps, wait_until

import researchkit as rk
from researchkit.engine.recipe import find_recipe

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("demanding_recipe.py")


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [root := psutil.Process(process.pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextmanager
def started(command, log, **env):
    with log.open("a") as file:
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | env
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=environment)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process)


def node(run, flags, parallel="ddp", **env):
    settings = json.dumps([{"out": str(run), "cbs": ["Hold"], "parallel": parallel}])
    command = [sys.executable, "-m", "torch.distributed.run", "--max-restarts", 2, *flags, SCRIPT, settings]
    return started(command, run.with_suffix(".log"), **env)


def meeting(nodes, port, host):
    patience = f"is_host={host},last_call_timeout=10,keep_alive_interval=2"
    where = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--local-addr", "127.0.0.1"]
    return ["--nnodes", nodes, "--rdzv-id", "test", "--rdzv-conf", patience, *where]


def unbroken(run, parallel="ddp"):
    on_ranks(2, lambda: rk.learner(Demanding, out=run, parallel=parallel).run())
    return run


def finishes(process, run):
    assert process.wait(PATIENCE) == 0, run.with_suffix(".log").read_text()
    return (run / "log.txt").read_text()


@pytest.mark.parametrize("nodes, parallel", [("1:2", "ddp"), ("2", "fsdp")])
def test_a_killed_node_is_left_out_or_replaced(tmp_path, monkeypatch, nodes, parallel):
    run, port = tmp_path / "run", free_port()
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    with ExitStack() as stack:
        first = stack.enter_context(node(run, meeting(nodes, port, True), parallel))
        second = stack.enter_context(node(run, meeting(nodes, port, False), parallel, HOLD_AT="6"))
        wait_until(lambda: 6 in losses(run) and saved_steps(run) or first.poll() is not None)
        kill_tree(second)
        if nodes == "2":
            stack.enter_context(node(run, meeting(nodes, port, False), parallel))
        before, after = finishes(first, run).split("resuming from step 4")
    assert before.count("on 2 × cpu") == 1 + (nodes == "2") and ("on 1 × cpu" in before) == (nodes == "1:2")
    (assert_identical if nodes == "2" else assert_agree)(run, unbroken(tmp_path / "unbroken", parallel))


def test_torchrun_restarts_a_killed_rank_at_a_fixed_address(tmp_path):
    run, flags = (
        tmp_path / "run",
        ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()],
    )
    with node(run, flags, HOLD_AT="6") as torchrun:
        wait_until(lambda: 6 in losses(run))
        psutil.Process(torchrun.pid).children()[0].kill()
        assert "resuming from step 4" in finishes(torchrun, run)
    assert_identical(run, unbroken(tmp_path / "unbroken"))


SLURM = {  # what the example needs of Slurm, on one machine
    "srun": '[ "$1 $2" = "--cpus-per-task $SLURM_CPUS_PER_TASK" ] || exit 9; shift 2\n'
    'for _ in $(seq "$SLURM_JOB_NUM_NODES"); do "$@" & echo $! >> "$HOME/tasks"; done\n'
    'for task in $(cat "$HOME/tasks"); do wait "$task" || status=$?; done; rm "$HOME/tasks"; exit "${status:-0}"',
    "scancel": 'kill -s "${1#--signal=}" $(cat "$HOME/tasks")',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> "$HOME/asked"; fi',
    "torchrun": f'exec "{sys.executable}" -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
}


def test_the_slurm_example_saves_requeues_and_finishes(tmp_path):
    for name, text in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    example, run = find_recipe("groupdiff").example(tmp_path / "data"), tmp_path / "run"
    (tmp_path / "settings.yaml").write_text(
        json.dumps(example.settings | {"log_every": 1, "save_every": 0, "eval_every": 0})
    )
    command = ["bash", Path(__file__).parents[2] / "examples" / "train.sbatch", "groupdiff", "train", "--out", run]
    command += [
        "--config",
        tmp_path / "settings.yaml",
        "--data",
        example.data,
        "--eval-every",
        0,
        "--device",
        "cpu",
    ]
    taken = {connection.laddr.port for connection in psutil.net_connections() if connection.laddr}
    number = str(next(number for number in range(os.getpid() % 9000, 10000) if 20000 + number not in taken))
    slurm = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": number}
    slurm["SLURM_CPUS_PER_TASK"] = "1"

    with started([*command, "--endless"], run.with_suffix(".log"), SLURM_JOB_NUM_NODES="2", **slurm) as batch:
        wait_until(lambda: len(losses(run)) >= 3 or batch.poll() is not None)
        batch.send_signal(signal.SIGUSR1)
        assert "on 2 × cpu" in finishes(batch, run)
    assert saved_steps(run) == [step := max(losses(run))]
    assert (tmp_path / "asked").read_text() == f"requeue {number}\n"

    (tmp_path / "asked").unlink()
    with started(
        [*command, "--steps", step + 2], run.with_suffix(".log"), SLURM_JOB_NUM_NODES="1", **slurm
    ) as batch:
        finishes(batch, run)
    assert list(losses(run)) == list(range(1, step + 3)) and not (tmp_path / "asked").exists()
