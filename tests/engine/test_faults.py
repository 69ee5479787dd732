"""Disks that fill up, processes that die or fall silent, and work that takes long."""

import gc
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from multiprocessing import reduction

import psutil
import pytest
from demanding_recipe import Demanding
from fastai.callback.core import Callback
from jobs import job, on_ranks
from support import PATIENCE, assert_identical, column, command, losses, wait_until

import researchkit as rk
from researchkit.engine import checkpoints
from researchkit.engine.callbacks.checkpointing import Checkpointing
from researchkit.engine.checkpoints import Checkpoint
from researchkit.engine.models import open_model
from researchkit.engine.synthetic import SineFit


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


class NoRoom(Callback):
    """From `start` finished steps until `stop`, the kernel refuses this rank's every write to a file."""

    order = -100

    def __init__(self, rank, start, stop=None):
        self.rank, self.start, self.stop = rank, start, stop

    def before_batch(self):
        if self.learn.world.rank == self.rank and self.training and self.learn.step in (self.start, self.stop):
            self.learn.checkpointing.wait()
            self.limit(0 if self.learn.step == self.start else resource.RLIM_INFINITY)

    def before_fit(self):
        self.learn.cleanup.callback(self.limit, resource.RLIM_INFINITY)

    def limit(self, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    on_ranks(2, lambda: rk.learner(Demanding, out=run).run())
    return run


@pytest.mark.parametrize("rank, background", [(0, False), (1, True)])
def test_a_passing_fault_costs_one_checkpoint_and_no_record(tmp_path, unbroken, rank, background):
    settings = {"out": tmp_path, "background_saves": background, "keep_last": 9}
    on_ranks(2, lambda: rk.learner(Demanding, cbs=NoRoom(rank, 6, 10), **settings).run())
    assert saved(tmp_path) == ["step_00000004", "step_00000012"]
    assert "File too large" in (tmp_path / "log.txt").read_text()
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize(
    "rank, settings, path",
    [(0, {}, "metrics.jsonl"), (1, {"background_saves": True}, "checkpoints/step_00000012")]
    + [(1, {"save_patience": 0}, "checkpoints/step_00000008")],
)
def test_a_lasting_fault_stops_every_rank_and_keeps_the_last_checkpoint(tmp_path, unbroken, rank, settings, path):
    def train():
        Checkpointing.last_pauses = (0, 0)
        with pytest.raises(
            rk.UserError, match=f"cannot write {tmp_path / path}: .*File too large.*step 4 is intact"
        ):
            rk.learner(Demanding, out=tmp_path, cbs=NoRoom(rank, 6), **settings).run()
        assert saved(tmp_path) == ["step_00000004"] or os.environ["RANK"] == "1"
        rk.learner(Demanding, out=tmp_path).run()

    on_ranks(2, train)
    assert_identical(tmp_path, unbroken)


def test_a_best_step_that_could_not_be_saved_does_not_push_out_the_best_that_was(tmp_path):
    class Peaked(SineFit):
        def scores(self, model, step):
            return {"peak": {2: 5.0, 4: 9.0}.get(step, 1.0)}

    settings = {"steps": 10, "eval_every": 2, "save_every": 2, "keep_best": "val/peak:max"}
    on_ranks(1, lambda: rk.learner(Peaked, out=tmp_path, cbs=NoRoom(0, 3, 5), **settings).run())
    assert open_model(tmp_path, "best").step == 2


def test_training_goes_on_during_a_background_save_of_the_step_it_began_at(tmp_path, monkeypatch):
    three_steps_later, write = threading.Event(), checkpoints.write_tensors

    def write_late(*arguments):
        assert three_steps_later.wait(20), "training waits for the save"
        write(*arguments)

    settings = {"steps": 8, "save_every": 4, "ema_decay": 0.9}
    rk.learner(SineFit, out=tmp_path / "a", **settings).run()
    monkeypatch.setattr(checkpoints, "write_tensors", write_late)
    release = Callback(after_step=lambda cb: cb.learn.step == 7 and three_steps_later.set())
    rk.learner(SineFit, out=tmp_path / "b", background_saves=True, cbs=release, **settings).run()
    ours, theirs = (Checkpoint(tmp_path / run / "checkpoints/step_00000004").record["files"] for run in "ab")
    assert ours == theirs


SMALL_DISK = """
import subprocess, sys
from contextlib import suppress
from pathlib import Path
from fastai.callback.core import Callback
import researchkit as rk
from researchkit.engine.synthetic import SineFit

disk = Path(sys.argv[1]) / "checkpoints"

def fill():
    with suppress(OSError):
        (disk / "ballast").write_bytes(bytes(2**20))

def mount(*options):
    subprocess.run(["mount", *options, disk], check=True)

events = {
    0: lambda: (disk.mkdir(), mount("-t", "tmpfs", "-o", "size=256k", "none")),
    5: fill,
    9: lambda: ((disk / "ballast").unlink(), mount("-o", "remount,ro")),
    13: lambda: mount("-o", "remount,rw"),
}
weather = Callback(before_batch=lambda cb: events.pop(cb.learn.step, int)())
rk.learner(SineFit, out=disk.parent, steps=16, save_every=4, keep_last=9, cbs=weather).run()
print(*sorted(path.name for path in disk.iterdir()))
"""


@pytest.mark.slow
def test_a_real_file_system_fills_up_and_turns_read_only(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    (tmp_path / "small_disk.py").write_text(SMALL_DISK)
    whole = [*private, *command(tmp_path / "run", script=tmp_path / "small_disk.py")]
    done = subprocess.run(whole, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout.split() == ["step_00000004", "step_00000016"], done.stderr
    full, locked = (line for line in done.stderr.splitlines() if "cannot write" in line)
    assert "checkpoints/step_00000008" in full and "No space left" in full
    assert "checkpoints/step_00000012" in locked and "Read-only file system" in locked


def test_a_dead_loader_worker_ends_every_rank(tmp_path):
    with job(lambda: rk.learner(Demanding, out=tmp_path, endless=True, workers=1).run(), 2) as started:
        started.wait_for_step(tmp_path, 1)
        psutil.Process(started.ranks[1].pid).children()[0].kill()  # the training loader's is the oldest
        assert all(outcome.status == 1 for outcome in started.finish(within=60))
    # Torch has the second wording for a worker that it finds dead before the signal is handled.
    cause = r"DataLoader worker .*(Killed|exited unexpectedly)"
    assert re.search(cause, (tmp_path / "log_rank1.txt").read_text())


def test_a_worker_killed_while_it_hands_over_a_batch_is_logged_as_killed(tmp_path):
    def die(connection, *_):
        connection.close()
        time.sleep(0.2)  # the kernel, too, closes a process's files before it tells the parent
        os.kill(os.getpid(), signal.SIGKILL)

    def train():
        reduction.send_handle = die
        rk.learner(Demanding, out=tmp_path, workers=1).run()

    with job(train) as started:
        assert started.finish(within=60)[0].status == 1
    assert "ERROR stopped: DataLoader worker" in (log := (tmp_path / "log.txt").read_text()) and "Killed" in log


def test_a_dead_rank_ends_the_others_even_while_they_wait_for_long_work(tmp_path):
    class Dying(Demanding):
        def preview(self, model):
            os.kill(os.getpid(), signal.SIGKILL)

    with job(lambda: rk.learner(Dying, out=tmp_path).run(), 2) as started:
        started.wait_for_step(tmp_path, 4)
        assert [outcome.status for outcome in started.finish(within=60)] == [-signal.SIGKILL, 1]


@pytest.mark.slow
def test_torchrun_names_a_killed_rank_and_its_signal(tmp_path):
    settings = f'[{{"out": "{tmp_path}", "endless": true}}]'
    whole = command(settings, script=sys.modules[Demanding.__module__].__file__, processes=2)
    with subprocess.Popen(whole, stderr=subprocess.PIPE, text=True) as torchrun:
        try:
            wait_until(lambda: losses(tmp_path))
            (victim,) = [p for p in psutil.Process(torchrun.pid).children() if p.environ().get("RANK") == "1"]
            victim.kill()
            report = torchrun.communicate(timeout=60)[1]
        finally:
            torchrun.kill()
    assert torchrun.returncode and f"Signal 9 (SIGKILL) received by PID {victim.pid}" in report


@pytest.mark.slow
def test_long_work_outlasts_the_collective_timeout_and_a_frozen_step_does_not(tmp_path):
    class Slow(Demanding):
        def prepare(self):
            time.sleep(7 * self.world.rank)

        def scores(self, model, step):
            return {"slow": self.world.on_main(lambda: time.sleep(7) or 1.0)}

        def preview(self, model):
            time.sleep(7)
            return {}

    def freeze(cb):
        if cb.learn.step == 6 and cb.learn.world.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)

    def train():
        rk.learner(Slow, out=tmp_path, collective_timeout=5, cbs=Callback(after_batch=freeze)).run()

    with job(train, 2) as started:
        started.wait_for_step(tmp_path, 6)
        started.ranks[0].join(60)
        assert "Timed out waiting 5000ms" in started.outcomes()[0].err
    assert column(tmp_path, "val/slow") == {4: 1.0}


def test_changed_code_is_pointed_out_and_the_first_is_kept(tmp_path, monkeypatch):
    source, run = tmp_path / "my_callback.py", tmp_path / "run"
    monkeypatch.setitem(sys.modules, "my_callback", module := type(sys)("my_callback"))
    module.__file__, first = str(source), "from fastai.callback.core import Callback\nclass Mine(Callback): pass\n"
    for steps, text in enumerate([first, first, first + "Mine.order = 1\n"], start=1):
        source.write_text(text)
        exec(text, vars(module))
        rk.learner(SineFit, out=run, steps=steps, cbs=module.Mine()).run()
        assert ("code has changed since this run began: my_callback.py" in (run / "log.txt").read_text()) == (
            steps == 3
        )
    assert (run / "code" / "my_callback.py").read_text() == first


@pytest.mark.slow
@pytest.mark.parametrize("processes, settings", [(1, {"workers": 1}), (2, {"parallel": "fsdp"})])
def test_memory_is_flat_over_5000_steps(tmp_path, processes, settings):
    def measure(cb):
        if cb.learn.step in (1000, 5000):
            gc.collect()
            me = psutil.Process()
            print(sum(one.memory_info().rss for one in [me, *me.children()]), len(gc.get_objects()), me.num_fds())

    def train():
        every = {"eval_every": 250, "save_every": 100, "log_every": 10, "ema_decay": 0.9, "clip_norm": 1.0}
        rk.learner(SineFit, out=tmp_path, steps=5000, cbs=Callback(after_step=measure), **every, **settings).run()

    with job(train, processes) as started:
        for step in range(1000, 5000, 1000):  # on busy cores, the whole run outlasts the patience for one wait
            started.wait_until(lambda step=step: time.sleep(1) or max(losses(tmp_path), default=0) >= step)
        outcomes = started.finish()
    for outcome in outcomes:
        assert outcome.status == 0, outcome.err
        early, late = ([int(number) for number in line.split()] for line in outcome.out.splitlines())
        grown, objects, files = (after - before for before, after in zip(early, late, strict=True))
        print(f"from step 1,000 to 5,000: {grown / 1e6:+.2f} MB, {objects:+} objects, {files:+} open files")
        assert grown < 4e6 and objects < 1000 and files <= 2  # under 1 kB a step, and not an object each
