"""The same run on one, two and three real processes."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from demanding_recipe import Demanding, train_all
from jobs import on_ranks
from support import assert_agree, assert_identical, column, running_until, spawn

import researchkit as rk
from researchkit.engine.recipe import find_recipe
from researchkit.engine.runtime.checkpoints import Checkpoint, list_checkpoints
from researchkit.engine.runtime.distributed import join_world

SCRIPT = Path(__file__).with_name("demanding_recipe.py")
VARIANTS = {
    "plain": {},
    "per_module": {"clip_per_module": True, "optimizer": "sgd"},
    "one_val_sample": {"limit": 1, "steps": 4},
    "fp16": {"precision": "fp16"},
}


def train(processes, *runs):
    on_ranks(processes, lambda: train_all(runs))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each process count is started once, for several runs."""
    root = tmp_path_factory.mktemp("runs")
    for name, settings in VARIANTS.items():
        rk.learner(Demanding, out=root / f"{name}_1", **settings).run()
    train(
        3,
        *({"out": root / f"{name}_3", **settings} for name, settings in VARIANTS.items()),
        {"out": root / "moving", "steps": 4},
        {"out": root / "resumed_3", "steps": 8},
        {"out": root / "resumed_3", "steps": 12},
    )
    train(
        2,
        {"out": root / "plain_2", "micro_batch_size": 2, "cbs": ["CountExchanges"]},
        {"out": root / "one_val_sample_2", **VARIANTS["one_val_sample"]},
        {"out": root / "moving", "steps": 8},
        {"out": root / "stopped", "cbs": ["StopOnRank1"]},
    )
    rk.learner(Demanding, out=root / "moving", steps=12).run()
    return root


@pytest.mark.parametrize("run", ["plain_2", "plain_3", "per_module_3", "one_val_sample_2", "one_val_sample_3"])
@pytest.mark.parametrize("key", ["loss", "pair", "frame", "grad_norm", "samples_seen", "skipped", "val/loss"])
def test_process_counts_agree(runs, run, key):
    assert_agree(runs / run, runs / f"{run[:-2]}_1", key)


def test_fp16_skips_the_same_steps_everywhere(runs):
    assert None in column(runs / "fp16_3", "grad_norm").values(), "nothing overflowed, so nothing was tested"
    state = Checkpoint(list_checkpoints(runs / "fp16_3" / "checkpoints")[12]).read()
    taken = sum(norm is not None for norm in column(runs / "fp16_3", "grad_norm").values())
    assert state["optimizer/table/step"] == state["optimizer/model.1.bias/step"] == taken
    assert state["weights/table"].rows(0, 7).isfinite().all()


def test_a_run_moves_from_three_processes_to_two_to_one(runs):
    assert_agree(runs / "moving", runs / "plain_1")
    moved, whole = (
        Checkpoint(runs / run / "checkpoints" / "step_00000012").read() for run in ("moving", "plain_1")
    )
    for name in ("weights/table", "optimizer/table/exp_avg"):
        torch.testing.assert_close(moved[name].rows(0, 7), whole[name].rows(0, 7), atol=1e-5, rtol=1e-4)


def test_three_processes_resume_bit_for_bit(runs):
    assert_identical(runs / "resumed_3", runs / "plain_3")


def test_one_process_can_stop_them_all(runs):
    assert max(list_checkpoints(runs / "stopped" / "checkpoints")) == 6


def test_accumulation_exchanges_gradients_once_a_step(runs):
    assert (runs / "plain_2" / "exchanges").read_text() == "12"


@pytest.mark.slow
def test_a_batch_too_small_for_its_processes(tmp_path):
    data = find_recipe("groupdiff").example(tmp_path / "data").data
    flags = ("--data", data, "--out", tmp_path / "run", "--batch-size", 4, "--variant", "f", "--device", "cpu")
    outcome = spawn("groupdiff", "train", *flags, processes=2)
    assert "error: a batch of 4 is too small for 2 processes" in outcome.err and "exitcode: 2" in outcome.err
    assert not (tmp_path / "run").exists()


def test_a_second_trainer_is_refused_and_a_killed_launcher_frees_the_folder(tmp_path):
    endless = {"out": str(tmp_path / "run"), "endless": True}
    with running_until(tmp_path / "run", 10, json.dumps([endless]), script=SCRIPT, processes=2):
        with pytest.raises(rk.UserError, match="another trainer"):
            rk.learner(Demanding, out=tmp_path / "run").run()
    learn = rk.learner(Demanding, out=tmp_path / "run", steps=1).run()
    assert learn.step >= 8
    shutil.rmtree(tmp_path / "run")  # fails if an orphan is still writing


def test_restarted_ranks_are_not_misled_by_what_their_predecessors_left_in_the_launchers_store():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for processes, late in [(3, None), (2, "0"), (2, "1")]:

        def meet(processes=processes, late=late):
            time.sleep(os.environ["RANK"] == late)
            assert join_world("cpu", timeout=20).total({"ranks": 1}) == {"ranks": processes}

        on_ranks(processes, meet, environment)


def test_values_of_any_length_are_gathered():
    def gather():
        world = join_world("cpu")
        for lengths in [(0, 1), (3, 100_000), *((length, 490) for length in range(480, 520))]:
            assert world.all_gather(bytes(lengths[world.rank])) == [bytes(length) for length in lengths]

    on_ranks(2, gather)
