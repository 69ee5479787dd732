"""Real processes that start in a moment: they are forked from a server that has imported torch and fastai once."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import cloudpickle
from support import PATIENCE, Outcome, free_port, losses

from researchkit.engine.train.launch import pickled

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["warm_start"])


def _be_a_rank(work, environment, output):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # of loader workers, as in any other process
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor, suffix in [(1, "out"), (2, "err")]:
        os.dup2(os.open(f"{output}.{suffix}", os.O_WRONLY | os.O_APPEND), descriptor)
    status = cloudpickle.loads(work)()
    sys.exit(status if isinstance(status, int) else 0)


class Job:
    """Ranks on loopback, each the leader of a process group that holds its loader workers."""

    def __init__(self, work, processes, folder, env):
        cloudpickle.register_pickle_by_value(sys.modules[work.__module__])  # test modules cannot be imported
        common = {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.folder, self.ranks = folder, []
        for rank in range(processes):
            for suffix in ("out", "err"):
                (folder / f"{rank}.{suffix}").touch()
            environment = os.environ | common | {"RANK": str(rank), "OMP_NUM_THREADS": "1"} | env
            arguments = (pickled(work), environment, folder / str(rank))
            self.ranks.append(_server.Process(target=_be_a_rank, args=arguments))
            with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), OMP_NUM_THREADS="1"):
                self.ranks[-1].start()

    def outcomes(self):
        texts = [[self.folder / f"{rank}.{kind}" for kind in ("out", "err")] for rank in range(len(self.ranks))]
        return [Outcome(p.exitcode, *map(Path.read_text, own)) for p, own in zip(self.ranks, texts, strict=True)]

    def is_alive(self):
        return all(process.is_alive() for process in self.ranks)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.is_alive() or condition(), self.outcomes()
            assert time.monotonic() < deadline, "the job hangs"
            time.sleep(0.002)

    def wait_for_step(self, run, step):
        self.wait_until(lambda: max(losses(run), default=0) >= step)

    def send(self, number, rank=0):
        """Signal a rank and its workers, as a terminal or a scheduler does."""
        os.killpg(self.ranks[rank].pid, number)

    def finish(self, within=PATIENCE):
        deadline = time.monotonic() + within
        for process in self.ranks:
            process.join(max(deadline - time.monotonic(), 0))
            assert not process.is_alive(), f"the job hangs: {self.outcomes()}"
        return self.outcomes()

    def kill(self):
        for process in self.ranks:
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
            process.join()


@contextmanager
def job(work, processes=1, env=None):
    """Start `work` on that many ranks, and SIGKILL what is left of them on the way out."""
    with tempfile.TemporaryDirectory() as folder:
        started = Job(work, processes, Path(folder), env or {})
        try:
            yield started
        finally:
            started.kill()


def on_ranks(processes, work, env=None):
    """Do `work` to its end, which must be a good one on every rank."""
    with job(work, processes, env) as started:
        outcomes = started.finish()
    assert [outcome.status for outcome in outcomes] == [0] * processes, "\n".join(o.err for o in outcomes)
    return outcomes
