"""`rk.launch`, from a real Jupyter kernel."""

import threading

import psutil
import pytest
from fastai.callback.core import Callback
from jupyter_client.manager import start_new_kernel
from support import PATIENCE, assert_agree, losses, saved_steps, wait_until

import researchkit as rk
from researchkit.engine.synthetic import SineFit

SETTINGS = {"log_every": 1, "save_every": 0, "device": "cpu"}
FIRST_CELL = f"""
import os, torch
import researchkit as rk
from fastai.callback.core import Callback
from researchkit.engine.synthetic import SineFit

class Mishap(Callback):
    def __init__(self, happen):
        self.happen = happen

    def after_step(self):
        if self.learn.world.rank == 1 and self.learn.step == 3:
            self.happen()

def launch(out, **arguments):
    return rk.launch(SineFit, processes=2, out=out, **{SETTINGS}, **arguments)

torch.ones(1, requires_grad=True).backward()  # after which forking the kernel would be unsafe
"""


class Notebook:
    def __init__(self):
        self.manager, self.kernel = start_new_kernel(startup_timeout=PATIENCE)

    def run(self, cell, when_shown=None, act=None):
        """The cell's reply and what it printed; `act` is called as soon as that has `when_shown` in it."""
        shown = []

        def note(message):
            before = "".join(shown)
            shown.append(message["content"].get("text", ""))
            if when_shown and when_shown in "".join(shown) and when_shown not in before:
                act()

        return self.kernel.execute_interactive(cell, timeout=PATIENCE, output_hook=note)["content"], "".join(shown)

    def children(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


@pytest.fixture(scope="module")
def notebook():
    opened = Notebook()
    assert opened.run(FIRST_CELL)[0]["status"] == "ok"
    yield opened
    opened.kernel.stop_channels()
    opened.manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_run_with_the_notebooks_own_parts_shows_its_progress(notebook, tmp_path):
    reply, shown = notebook.run(
        "def rms(groups, lr):\n    return torch.optim.RMSprop(groups, lr)\n"
        f"facts = launch({str(tmp_path / 'two')!r}, steps=20, opt=rms, cbs=Mishap(lambda: print('from rank 1')))\n"
        f"rk.learner(SineFit, out={str(tmp_path / 'one')!r}, steps=20, opt=rms, **{SETTINGS}).run()\n"
        "assert (facts['status'], facts['step']) == ('finished', 20) and facts['val/loss'] > 0"
    )
    assert reply["status"] == "ok", reply
    assert all(text in shown for text in ("on 2 × cpu", "20/20 |", "from rank 1"))
    assert_agree(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments, kind, words",
    [
        ("cbs=Mishap(lambda: 1 / 0)", "RuntimeError", ["rank 1 failed", "in after_step", "ZeroDivisionError"]),
        ("cbs=Mishap(lambda: os.kill(os.getpid(), 9))", "RuntimeError", ["rank 1 was ended by SIGKILL"]),
        ("batch_size=1", "UserError", ["too small for 2 processes"]),
    ],
)
def test_any_ranks_error_is_the_cells(notebook, tmp_path, arguments, kind, words):
    reply, _ = notebook.run(f"launch({str(tmp_path)!r}, {arguments})")
    assert reply["ename"] == kind and all(word in reply["evalue"] for word in words), reply["evalue"]
    assert notebook.children() == []


@pytest.mark.slow
def test_the_stop_button_saves_on_all_ranks(notebook, tmp_path):
    cell = f"launch({str(tmp_path)!r}, endless=True, eval_every=5)"
    reply, shown = notebook.run(cell, "step 5: val/loss", notebook.manager.interrupt_kernel)
    assert reply["ename"] == "KeyboardInterrupt" and f"step {max(losses(tmp_path))} is saved" in shown
    assert saved_steps(tmp_path) == [max(losses(tmp_path))] and notebook.children() == []


@pytest.mark.slow
def test_a_killed_kernel_leaves_a_saved_run_and_no_process(notebook, tmp_path):  # the last to use that kernel
    notebook.kernel.execute(f"launch({str(tmp_path)!r}, endless=True)")
    wait_until(lambda: losses(tmp_path))
    torchrun, *ranks = notebook.children()
    psutil.Process(notebook.manager.provisioner.pid).kill()
    assert len(ranks) == 2 and psutil.wait_procs([torchrun, *ranks], 60)[1] == []
    assert saved_steps(tmp_path) == [max(losses(tmp_path))]


def test_mistakes_that_need_no_process_to_find(tmp_path):
    with pytest.raises(rk.UserError, match="processes cannot be 0"):
        rk.launch(SineFit, processes=0, out=tmp_path)
    lock = threading.Lock()
    with pytest.raises(rk.UserError, match="cannot be sent to other processes.*lock"):
        rk.launch(SineFit, out=tmp_path, cbs=Callback(after_step=lambda cb: lock))
