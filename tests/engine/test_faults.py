"""Disks that fill up, processes that die or fall silent, and work that takes long."""

import gc
import mmap
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent import futures
from multiprocessing import reduction
from unittest import mock

import psutil
import pytest
import torch
from demanding_recipe import Demanding
from fastai.callback.core import Callback
from jobs import job, on_ranks
from support import PATIENCE, assert_identical, column, command, losses, records, wait_until

import researchkit as rk
from researchkit.engine import state as staging
from researchkit.engine.callbacks.checkpointing import Checkpointing
from researchkit.engine.runs.models import open_model
from researchkit.engine.runtime import checkpoints
from researchkit.engine.runtime.checkpoints import Checkpoint
from researchkit.engine.runtime.distributed import World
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
    + [(1, {"save_patience": 0, "background_saves": False}, "checkpoints/step_00000008")],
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
    rk.learner(SineFit, out=tmp_path / "a", background_saves=False, **settings).run()
    monkeypatch.setattr(checkpoints, "write_tensors", write_late)
    release = Callback(after_step=lambda cb: cb.learn.step == 7 and three_steps_later.set())
    rk.learner(SineFit, out=tmp_path / "b", cbs=release, **settings).run()
    ours, theirs = (Checkpoint(tmp_path / run / "checkpoints/step_00000004").record["files"] for run in "ab")
    assert ours == theirs


def test_a_crash_lets_the_save_under_way_finish(tmp_path, monkeypatch):
    crashed, write = threading.Event(), checkpoints.write_tensors

    def crash(cb):
        if cb.learn.step == 5:
            threading.Timer(0.1, crashed.set).start()
            raise ConnectionError("the machine is gone")

    monkeypatch.setattr(checkpoints, "write_tensors", lambda *arguments: crashed.wait(20) and write(*arguments))
    with pytest.raises(ConnectionError):
        rk.learner(SineFit, out=tmp_path, save_every=4, cbs=Callback(after_step=crash)).run()
    assert saved(tmp_path) == ["step_00000004"]


def test_a_callbacks_own_save_is_on_disk_when_it_returns(tmp_path):
    def save(cb):
        cb.learn.checkpointing.save()
        assert saved(tmp_path)[-1] == f"step_{cb.learn.step:08d}"

    rk.learner(SineFit, out=tmp_path, steps=3, eval_every=0, cbs=Callback(after_batch=save)).run()


def test_a_background_save_that_gives_up_stops_the_run_before_the_next_is_due(tmp_path):
    def block(cb):
        cb.learn.folder.checkpoints.touch()
        if cb.learn.step == 21:
            futures.wait([cb.learn.checkpointing.writing])

    settings = {"save_every": 20, "eval_every": 0, "save_patience": 0}
    learn = rk.learner(SineFit, out=tmp_path, cbs=Callback(after_step=block), **settings)
    with pytest.raises(rk.UserError, match="cannot write .*step_00000020"):
        learn.run()
    assert learn.step == 21


@pytest.mark.parametrize("refusal", ["little is free", pytest.param("the kernel", marks=pytest.mark.slow)])
def test_one_rank_short_of_memory_makes_all_wait_for_their_saves(tmp_path, unbroken, refusal):
    def check(cb):
        if cb.learn.step in (5, 9):
            assert not cb.learn.checkpointing.writing and f"step_{cb.learn.step - 1:08d}" in saved(tmp_path)

    def train():
        if os.environ["RANK"] == "1" and refusal == "little is free":
            staging.free_memory = lambda: 1000
        elif os.environ["RANK"] == "1":
            staging.mmap = mock.Mock(mmap=mock.Mock(side_effect=OSError("Cannot allocate memory")))
        rk.learner(Demanding, out=tmp_path, cbs=Callback(after_step=check)).run()

    on_ranks(2, train)
    assert (tmp_path / "log.txt").read_text().count("too little free memory") == 1
    assert_identical(tmp_path, unbroken)


@pytest.mark.slow
def test_the_buffer_is_made_once_and_early_and_given_back(tmp_path, monkeypatch):
    made, held = [], {}

    def note(cb):
        cb.learn.checkpointing.wait()
        held[cb.learn.step] = cb.learn.checkpointing.staging.size > 0
        if cb.learn.step == 7:
            monkeypatch.setattr(staging, "free_memory", lambda: 0)

    def make(*arguments):
        made.append(weakref.ref(buffer := mmap.mmap(*arguments)))
        return buffer

    monkeypatch.setattr(staging, "mmap", mock.Mock(mmap=make, PAGESIZE=mmap.PAGESIZE))
    rk.learner(SineFit, out=tmp_path / "a", steps=3, save_every=3).run()
    assert not made, "a run whose only save is its last needs no copy"
    rk.learner(SineFit, out=tmp_path / "b", steps=7, save_every=3).run()
    assert [buffer() for buffer in made] == [None]
    rk.learner(SineFit, out=tmp_path / "c", steps=10, save_every=3, cbs=Callback(after_step=note)).run()
    assert [step for step in held if held[step]] == list(range(2, 10))


@pytest.mark.gpu
def test_a_gpus_state_is_staged_in_page_locked_memory():
    image = torch.randn(8, 64, 128, 128, device="cuda").to(memory_format=torch.channels_last)
    state, buffer = {"image": image, "step": torch.tensor(3.0)}, staging.Staging(World(image.device))
    for _ in range(2):
        buffer.reserve(staging.staged_bytes(state))
        image.add_(1)
        copied = buffer.copy(state)
        assert copied["image"][-1, -1, -1, -1].item() == image[-1, -1, -1, -1].item()
        assert copied["image"].is_pinned() and torch.equal(copied["image"], image.cpu())
        buffer.release()
        assert not copied["image"].is_pinned()


@pytest.mark.slow
def test_a_rank_that_freezes_in_a_background_save_does_not_hold_the_others(tmp_path):
    def train():
        if os.environ["RANK"] == "1":
            checkpoints.write_tensors = lambda *_: time.sleep(PATIENCE)
        freeze = Callback(
            after_batch=lambda cb: (
                cb.learn.step == 6 and cb.learn.world.rank and os.kill(os.getpid(), signal.SIGSTOP)
            )
        )
        rk.learner(Demanding, out=tmp_path, collective_timeout=5, cbs=freeze).run()

    with job(train, 2) as started:
        started.wait_for_step(tmp_path, 5)
        started.ranks[0].join(60)
        assert started.outcomes()[0].status == 1 and "Timed out waiting 5000ms" in started.outcomes()[0].err


@pytest.mark.parametrize("tail", ['{"step": 3, "lo', "\0" * 200_000, '{"step": 3}\n' * 20_000, None], ids=range(4))
def test_resuming_reads_only_the_end_of_the_metrics_and_mends_it(tmp_path, tail):
    settings = {"out": tmp_path, "log_every": 1, "eval_every": 0}
    rk.learner(SineFit, steps=2, **settings).run()
    file = tmp_path / "metrics.jsonl"
    kept = '{"step":0,   "note":"not written anew"}\n' + file.read_text()
    file.write_text(kept + tail if tail else kept.rstrip())
    rk.learner(SineFit, steps=4, **settings).run()
    assert file.read_text().startswith(kept)
    assert [record["step"] for record in records(tmp_path)] == [0, 1, 2, 3, 4]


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

def change(cb):
    cb.learn.checkpointing.wait()  # each save then meets one kind of weather
    events.pop(cb.learn.step, int)()

weather = Callback(before_batch=change)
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
