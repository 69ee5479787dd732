"""A signal or the time limit saves the present step on every process, and the run goes on from there."""

import json
import signal
import threading
import time
from pathlib import Path

import pytest
from demanding_recipe import Demanding
from fastai.callback.core import Callback
from jobs import job, on_ranks
from jupyter_client.manager import start_new_kernel
from support import (
    PATIENCE,
    assert_identical,
    losses,
    running_until,
    saved_steps,
    train_small_groupdiff,
    wait_until,
)

import researchkit as rk
from researchkit.engine.recipe import find_recipe
from researchkit.engine.synthetic import SineFit

NO_SAVES = {"save_every": 0, "log_every": 1, "device": "cpu"}


def held_at(step, gate, event="after_backward"):
    """A callback that makes the file `gate` at `step`, and waits until it is gone."""

    def hold(cb):
        if cb.learn.step == step and cb.learn.world.is_main:
            gate.touch()
            while gate.exists():
                time.sleep(0.01)

    return Callback(**{event: hold})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    on_ranks(2, lambda: rk.learner(Demanding, out=run, **NO_SAVES).run())
    return run


@pytest.mark.parametrize(
    "number, rank, step, event",
    [
        (signal.SIGTERM, 0, 5, "after_backward"),
        (signal.SIGUSR1, 1, 7, "after_backward"),  # a validation is due
        (signal.SIGINT, 1, 4, "before_validate"),
    ],
)
def test_a_signal_to_one_rank_and_its_workers_saves_and_stops_all(tmp_path, unbroken, number, rank, step, event):
    run, gate = tmp_path / "run", tmp_path / "gate"

    def train():
        rk.learner(Demanding, out=run, workers=1, cbs=held_at(step, gate, event), **NO_SAVES).run()

    with job(train, 2) as started:
        started.wait_until(gate.exists)
        started.send(number, rank)
        gate.unlink()
        for outcome in started.finish():
            assert "KeyboardInterrupt" in outcome.err if number == signal.SIGINT else outcome.status == 128 + number
    assert saved_steps(run) == [step + (event == "after_backward")] == [max(losses(run))]
    assert f"stopped by {number.name}" in (run / "log.txt").read_text()
    on_ranks(2, lambda: rk.learner(Demanding, out=run, **NO_SAVES).run())
    assert_identical(run, unbroken)


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    run, gate = tmp_path / "run", tmp_path / "gate"
    with job(lambda: rk.learner(SineFit, out=run, cbs=held_at(5, gate), **NO_SAVES).run()) as started:
        started.wait_until(gate.exists)
        started.send(signal.SIGINT)
        started.wait_until(lambda: "interrupt again" in started.outcomes()[0].err)
        time.sleep(1.1)
        started.send(signal.SIGINT)
        assert "KeyboardInterrupt" in started.finish()[0].err
    assert saved_steps(run) == []


def test_one_ranks_time_limit_stops_all_and_is_no_failure(tmp_path, unbroken):
    def train():
        for _ in range(12):
            learn = rk.learner(Demanding, out=tmp_path, time_limit=60, **NO_SAVES)
            learn.run(started=time.monotonic() - 3600 * learn.world.rank)
            print(learn.step, learn.interrupts.reason)

    for outcome in on_ranks(2, train):
        assert outcome.out.splitlines() == [f"{step} the time limit" for step in range(1, 12)] + ["12 None"]
    assert_identical(tmp_path, unbroken)


def test_the_command_says_whether_it_stopped_or_finished(tmp_path):
    data = find_recipe("groupdiff").example(tmp_path / "data").data
    flags = ("--time-limit", 1e-6, "--eval-every", 0, "--json")
    facts = [train_small_groupdiff(data, tmp_path / "run", *flags, steps=2).json() for _ in range(2)]
    assert [(one["status"], one["step"]) for one in facts] == [("stopped", 1), ("finished", 2)]


def test_handlers_are_put_back_and_other_threads_can_train(tmp_path):
    before = [signal.getsignal(number) for number in signal.Signals]
    rk.learner(SineFit, out=tmp_path, steps=1).run()
    assert [signal.getsignal(number) for number in signal.Signals] == before
    thread = threading.Thread(target=rk.learner(SineFit, out=tmp_path, steps=2).run)
    thread.start()
    thread.join()
    assert saved_steps(tmp_path) == [1, 2]


@pytest.mark.slow
def test_sigterm_to_torchrun(tmp_path):
    settings = json.dumps([{"out": str(tmp_path), "endless": True, "workers": 1, **NO_SAVES}])
    script = Path(__file__).with_name("demanding_recipe.py")
    with running_until(tmp_path, 6, settings, script=script, processes=2) as torchrun:
        torchrun.terminate()
        torchrun.wait(PATIENCE)
    assert saved_steps(tmp_path) == [max(losses(tmp_path))]


@pytest.mark.slow
def test_a_notebooks_stop_button(tmp_path):
    manager, kernel = start_new_kernel(startup_timeout=PATIENCE)
    try:
        # Waiting for this reply also discards the late answers to a slow start's greetings.
        kernel.execute_interactive("import researchkit as rk", timeout=PATIENCE)
        kernel.execute(
            "from researchkit.engine.synthetic import SineFit\n"
            f"learn = rk.learner(SineFit, out={str(tmp_path)!r}, endless=True, workers=1, **{NO_SAVES})\n"
            "learn.run()"
        )
        wait_until(lambda: len(losses(tmp_path)) >= 5)
        manager.interrupt_kernel()
        assert kernel.get_shell_msg(timeout=PATIENCE)["content"]["ename"] == "KeyboardInterrupt"
        assert saved_steps(tmp_path) == [step := max(losses(tmp_path))]
        assert kernel.execute_interactive(f"assert learn.step == {step}", timeout=60)["content"]["status"] == "ok"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
