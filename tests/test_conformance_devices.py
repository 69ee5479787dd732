"""What every recipe promises on a GPU, as far as a CPU can show it."""

import pytest
import torch
from emulated_cuda import emulated_cuda
from fastai.callback.core import Callback
from jobs import on_ranks
from support import assert_agree, cli, column, succeed
from test_conformance import trained_cases

from researchkit.engine.recipe import find_recipe

case = trained_cases({"steps": 4, "log_every": 1, "eval_every": 4, "save_every": 2, "device": "cpu"})
ON_CUDA = ("--device", "cuda", "--precision", "fp32")


def test_the_emulation_catches_a_planted_mix():
    with emulated_cuda():
        layer = torch.nn.Linear(2, 2).to("cuda")
        assert layer(torch.ones(2, device="cuda")).device.type == "cuda"
        assert layer.bias[torch.tensor([0])].detach().cpu().numpy().shape == (1,)
        with pytest.raises(RuntimeError, match="two devices"):
            layer(torch.ones(2))
        with pytest.raises(TypeError, match="numpy"):
            layer.bias.detach().numpy()


def test_every_verb_keeps_to_one_device(case, tmp_path):
    recipe, run = find_recipe(case.name), tmp_path / "run"
    plain = ["--workers", 0, "--no-pin-memory", "--no-background-saves"]
    plain += ["--no-flex-attention"] * ("flex_attention" in recipe.config_class.hints())
    with emulated_cuda() as operators:
        for steps in (2, 4):
            flags = ("--cache-dir", tmp_path / "cache", "--steps", steps, "--schedule-steps", 4)
            succeed(cli(*case.train(run, *ON_CUDA, *plain, *flags)))
        trained = operators.count
        case.predict(run, tmp_path, *ON_CUDA)
        predicted = operators.count
        succeed(cli(case.name, "eval", run, "--data", case.example.data, *ON_CUDA))
        assert 0 < trained < predicted < operators.count
    assert_agree(run, case.reference)


class RunsOut(Callback):
    """On the last process, once: in a step's forward pass, or once most gradients have been made."""

    def __init__(self, step, backward=False):
        self.at, self.backward = step, backward

    def fail(self, *_):
        learn = self.learn
        if learn.training and learn.step == self.at and learn.world.rank == learn.world.size - 1:
            self.at = None
            raise torch.OutOfMemoryError("pretend")

    def before_fit(self):
        first = next(one for one in self.learn.model.parameters() if one.requires_grad)
        self.learn.cleanup.enter_context(
            first.register_hook(self.fail)
            if self.backward
            else self.learn.wrapper.register_forward_pre_hook(self.fail)
        )


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_running_out_of_memory_changes_no_loss(case, tmp_path, processes):
    def train():
        for name, backward in {"forward": False, "backward": True}.items():
            learn = case.learner(tmp_path / name, cbs=RunsOut(1, backward)).run()
            size = learn.dls.train.steps.micro_batch_size
            assert size < learn.config.batch_size / processes
            assert case.learner(tmp_path / name).dls.train.steps.micro_batch_size == size

    train() if processes == 1 else on_ranks(2, train)
    for name in ("forward", "backward"):
        assert_agree(tmp_path / name, case.reference)
        assert column(tmp_path / name, "samples_seen") == column(case.reference, "samples_seen")
        assert "step 2 ran out of memory" in (tmp_path / name / "log.txt").read_text()


def test_muon_trains_hidden_matrices(case):
    if not find_recipe(case.name).__module__.startswith("researchkit."):
        pytest.skip("another recipe's network may have no blocks")
    learn = case.learner(None, optimizer="muon")
    hidden = [one for group in learn.optimizer.param_groups if group["hidden"] for one in group["params"]]
    assert hidden and all(one.ndim > 1 for one in hidden)
