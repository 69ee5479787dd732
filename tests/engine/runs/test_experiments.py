"""Swapping, forking and comparing in detail, on the engine's own small recipe."""

import csv
import json
import shutil
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import own_parts
import pytest
import torch
from jobs import on_ranks
from support import assert_agree, assert_identical, cli, column, final_tensors, losses, succeed

import researchkit as rk
from researchkit.core.config import Settings
from researchkit.engine.config import TrainConfig
from researchkit.engine.recipe import Conversion
from researchkit.engine.runs.models import find_original
from researchkit.engine.runs.scores import record_evaluation
from researchkit.engine.synthetic import SineFit
from researchkit.engine.verbs.export import export_model, write_imported

RUN = {"steps": 8, "log_every": 1, "eval_every": 0, "keep_every": 4, "device": "cpu", "schedule": "linear"}


def learner(out=None, **settings):
    return rk.learner(SineFit, out=out, **RUN | settings)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return learner(tmp_path_factory.mktemp("parent"), cbs=own_parts.Plans(), warmup_steps=2).run()


@pytest.fixture
def fork(parent, tmp_path):
    start = parent.folder.checkpoints / "step_00000004"
    return partial(rk.learner, SineFit, out=tmp_path / "fork", fork_from=start, cbs=own_parts.Plans())


def adam_steps(learn):
    return {float(state["step"]) for state in learn.optimizer.state.values()}


@pytest.mark.parametrize("reset", ["optimizer", "schedule", "data"])
def test_a_fork_resets_one_thing_and_keeps_the_others(parent, fork, reset):
    learn = fork(fork_reset=reset, config=parent.folder.path / "config.yaml" if reset == "data" else None).run()
    assert adam_steps(learn) == {4 if reset == "optimizer" else 8}
    assert learn.plans.seen == {step: parent.plans.seen[step - 4 * (reset == "data")] for step in range(4, 8)}
    expected = (
        [0.01, 0.02, 0.02, 0.01] if reset == "schedule" else [parent.plans.rates[step] for step in range(4, 8)]
    )
    assert list(learn.plans.rates.values()) == pytest.approx(expected)


def test_another_batch_size_goes_on_where_the_data_was(parent, fork, tmp_path):
    learn = fork(batch_size=8).run()
    assert learn.plans.seen[4] + learn.plans.seen[5] == parent.plans.seen[4]
    start = learn.folder.checkpoints / "step_00000008"
    again = fork(fork_from=start, out=tmp_path / "again", batch_size=16, steps=9, cbs=own_parts.Plans()).run()
    assert again.plans.seen == {8: parent.plans.seen[6]}
    assert [entry["how"] for entry in again.lineage] == ["forked", "forked"]


def test_a_fork_may_change_optimiser_average_loss_and_what_is_frozen(parent, fork):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def forward(self, predicted, true):
            return self.scale * (predicted - true).abs()

    start = rk.load(parent.folder.path, 4, recipe=SineFit).state_dict()
    learn = fork(optimizer="sgd", ema_decay=0.9, loss=Scaled(), freeze="network.0")
    assert not learn.optimizer.state and "started afresh: optimizer" in learn.notes
    torch.testing.assert_close(learn.ema.average.state_dict(), start, rtol=0, atol=0)
    same = [name for name, value in learn.run().model.state_dict().items() if torch.equal(value, start[name])]
    assert same == ["network.0.weight", "network.0.bias"] and learn.wrapper.loss.scale < 1


def test_experiments_in_memory_leave_a_fork_unchanged(parent, fork):
    learn = fork()
    learn.fit(1)
    torch.testing.assert_close(
        final_tensors(learn.run().folder.path), final_tensors(parent.folder.path), rtol=0, atol=0
    )


def test_bad_forks(parent, fork, tmp_path):
    for settings, expected in [
        ({"fork_from": parent.folder.path}, "would end at step 8; raise --steps"),
        ({"fork_from": parent.folder.model}, "a model folder is for --init-from"),
        ({"fork_from": tmp_path / "nothing"}, "does not exist"),
        ({"out": parent.folder.path}, "not forked from"),
        ({"init_from": parent.folder.path}, "only one of"),
        ({"model": torch.nn.Linear(1, 1)}, "do not fit.*--init-from"),
        ({"fork_from": None, "fork_reset": "data"}, "needs --fork-from"),
    ]:
        with pytest.raises(rk.UserError, match=expected):
            fork(**settings)
    assert not (tmp_path / "fork").exists()
    fork(lr=0.5).run()
    with pytest.raises(rk.UserError, match="lr was 0.5"):
        fork(lr=0.1)
    with pytest.raises(rk.UserError, match="not forked from"):
        fork(lr=0.5, fork_from=parent.folder.checkpoints / "step_00000008")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_swapping_freezing_and_forking_agree_on_two_processes(parent, tmp_path, parallel):
    settings = {"fork_from": parent.folder.checkpoints / "step_00000004", "freeze": "network.0", "ema_decay": 0.9}
    settings |= {"loss": "torch.nn:L1Loss(reduction='none')", "metrics": "torch.nn.functional:mse_loss"}
    settings |= {"eval_every": 2, "batch_size": 7}
    rk.learner(SineFit, out=tmp_path / "one", **settings).run()
    on_ranks(2, lambda: rk.learner(SineFit, out=tmp_path / "two", parallel=parallel, **settings).run())
    for key in ("loss", "mse_loss", "val/loss", "val/mse_loss"):
        assert_agree(tmp_path / "two", tmp_path / "one", key)


NETWORK = """
import pathlib, torch
pathlib.Path({witness!r}).touch()
class Net(torch.nn.Linear):
    def __init__(self, description, bias=True):
        super().__init__(1, 1, bias)
        self.register_buffer("width", torch.tensor(description["width"]))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A config beside a module that leaves a witness when it is imported."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "project").mkdir()
    (folder / "my_net.py").write_text(NETWORK.format(witness=str(tmp_path / "imported")))
    (folder / "run.yaml").write_text("model: {name: 'my_net:Net', args: {bias: false}}")
    yield folder
    sys.modules.pop("my_net", None)


def test_a_models_code_travels_and_is_imported_only_when_asked(project, tmp_path):
    learn = learner(tmp_path / "run", config=project / "run.yaml").run()
    assert learn.model.network.width == 32 and learn.model.network.bias is None
    shutil.rmtree(project)
    (witness := tmp_path / "imported").unlink()
    del sys.modules["my_net"]
    export_model(SineFit, tmp_path / "run", shared := tmp_path / "shared")
    assert "needs its author's code" in (shared / "README.md").read_text()
    fork = partial(rk.learner, SineFit, fork_from=tmp_path / "run", steps=9)
    for untrusting in (
        partial(rk.load, shared, recipe=SineFit),
        partial(rk.load, tmp_path / "run", recipe=SineFit),
        fork,
    ):
        with pytest.raises(rk.UserError, match=r"my_net:Net\(bias=False\).*--trust-code"):
            untrusting()
    rk.compare(tmp_path / "run")
    assert not witness.exists()
    assert fork(trust_code=True).step == 8 and witness.exists()
    shutil.rmtree(tmp_path / "run")
    del sys.modules["my_net"]
    assert torch.equal(rk.load(shared, recipe=SineFit, trust_code=True).predict([0.5]), learn.predict([0.5]))


def test_a_named_model_starts_from_the_seed_and_resumes(project, tmp_path):
    learner(tmp_path / "whole", config=project / "run.yaml").run()
    torch.manual_seed(123)
    with pytest.raises(ConnectionError):
        learner(tmp_path / "broken", config=project / "run.yaml", cbs="own_parts:Fail(at=6)").run()
    learner(tmp_path / "broken", config=project / "run.yaml", cbs="").run()
    assert_identical(tmp_path / "broken", tmp_path / "whole")


def test_a_config_cannot_drop_a_part_that_python_gave(tmp_path):
    loss = torch.nn.L1Loss(reduction="none")
    learner(tmp_path / "a", loss=loss).run()
    again = partial(rk.learner, SineFit, config=tmp_path / "a" / "config.yaml")
    with pytest.raises(rk.UserError, match="L1Loss, was given in Python"):
        again(out=tmp_path / "b")
    again(out=tmp_path / "b", loss=loss).run()
    assert_identical(tmp_path / "b", tmp_path / "a")
    assert losses(again(out=tmp_path / "c", loss="").run().folder.path) == column(tmp_path / "c", "mse")


def test_a_sampler_may_give_plain_indices(tmp_path):
    learn = learner(tmp_path, sampler="own_parts:Counting(stride=2)", cbs=own_parts.Plans, batch_size=3).run()
    assert learn.plans.seen[1] == [6, 8, 10]


class Restless(own_parts.Counting):
    def __call__(self, step):
        return np.random.permutation(self.samples)[: self.batch_size]


@pytest.mark.parametrize(
    "parts, expected",
    [
        ({"loss": "no_module:loss"}, "cannot import the loss no_module:loss"),
        ({"loss": "own_parts.level"}, "write module:Name"),
        ({"loss": {"name": "own_parts:level", "value": 1}}, "args"),
        ({"loss": "own_parts:level(value=open('x'))"}, "plain values"),
        ({"loss": lambda predicted, true: (predicted - true).detach()}, "no gradient"),
        ({"loss": lambda predicted, true: predicted[:, None] - true}, r"shape \[3, 3\]"),
        ({"model": "math:pi"}, "cannot use your model"),
        ({"sampler": Restless}, "two different batches"),
        ({"sampler": own_parts.Counting(500, 200)}, "from 0 to 95"),
        ({"metrics": {"mse": own_parts.quarter}}, "mse is logged already"),
        ({"cbs": [print]}, "must be fastai Callbacks"),
        ({"freeze": "*"}, "no parameter to train"),
    ],
)
def test_bad_parts(parts, expected):
    with pytest.raises(rk.UserError, match=expected):
        learner(**parts)


def test_a_licence_follows_the_weights(parent, tmp_path):
    (original := tmp_path / "their|model").mkdir()
    (original / "README.md").write_text("---\ntags: [x]\nlicense: cc-by-nc-4.0\n---\nlicense: mit\n")
    found = Conversion({"width": 32}, parent.model.state_dict(), "raw", [], licence="unknown")
    source = find_original(SineFit, original)
    assert write_imported(SineFit, found, source._replace(licence="mine"), tmp_path / "stated") == "mine"
    write_imported(SineFit, found, source, tmp_path / "imported")
    learner(tmp_path / "tuned", init_from=tmp_path / "imported").run()
    shutil.rmtree(tmp_path / "imported")
    learner(tmp_path / "tuned", init_from=tmp_path / "imported", steps=9).run()
    rk.learner(SineFit, out=tmp_path / "fork", fork_from=tmp_path / "tuned", steps=10).run()
    export_model(SineFit, tmp_path / "fork" / "model", tmp_path / "shared")
    rows = [r"imported | their\|model | cc-by-nc-4.0", "fine-tuned | imported | ", "forked | step 9 of tuned | "]
    assert "\n".join(f"| {row} |" for row in rows) in (tmp_path / "shared" / "README.md").read_text()
    with pytest.raises(rk.UserError, match="where its run writes"):
        export_model(SineFit, tmp_path / "fork", tmp_path / "fork" / "model")


NAMES = ["=cmd|' calc'!A0", r"50%_{a}&\input x#$~^", '[*]é猫🙂<"-->', "@plain"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for number, name in enumerate(NAMES):
        learner(folder / name, lr=[0.01, 0.02][number // 2], seed=number, workers=0, eval_every=8 - number).run()
    return folder


def test_compare_averages_over_seeds(runs, tmp_path):
    files = {"csv": tmp_path / "t.csv", "curves": tmp_path / "c.png"}
    rows = cli("compare", *runs.iterdir(), runs, "--json", *(f"--{k}={v}" for k, v in files.items())).json()["rows"]
    assert [(row["settings"], set(row["runs"])) for row in rows] == [
        ({"lr": 0.01}, set(NAMES[:2])),
        ({"lr": 0.02}, set(NAMES[2:])),
    ]
    for key in ("loss", "val/loss"):
        values = [column(runs / name, key)[8] for name in NAMES[:2]]
        assert rows[0]["metrics"][key] == pytest.approx({"mean": np.mean(values), "std": np.std(values, ddof=1)})
    means = [row["metrics"]["loss"]["mean"] for row in rows]
    with files["csv"].open(encoding="utf-8") as file:
        written = list(csv.DictReader(file))
    assert [float(row["loss mean"]) for row in written] == means == rk.compare(runs)["loss mean"].tolist()
    assert not any(row["runs"].startswith(("=", "@")) for row in written) and NAMES[0] in written[0]["runs"]
    assert files["curves"].read_bytes().startswith(b"\x89PNG")
    assert f"{means[1]:.4g} ± " in succeed(cli("compare", runs)).out


def test_names_stay_text_in_latex(runs, tmp_path, typeset):
    rk.compare(runs, latex=tmp_path / "table.tex", metrics="loss")
    assert r"\input" not in (tmp_path / "table.tex").read_text()
    shown = typeset(tmp_path / "table.tex")
    assert all(text in shown for text in ("=cmd", "inputx#$", "[*]", "[U+732B][U+1F642]", "@plain"))


def test_protocols_are_never_mixed(runs, tmp_path):
    copies = [shutil.copytree(runs / name, tmp_path / str(number)) for number, name in enumerate(NAMES[:2])]
    for run, fid, extractor in zip(copies, (10.0, 200.0), ("inception", "dinov2"), strict=True):
        facts = {"step": 8, "weights": "raw", "protocol": "1000 samples", "extractor": extractor, "fid": fid}
        record_evaluation(run, facts, Settings())
        with (run / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": 8, "val/fid": fid, "val/extractor": extractor}) + "\n")
    table = cli("compare", *copies, "--json").json()
    (row,) = table["rows"]
    for prefix in ("val", "eval"):
        found = {
            table["protocols"][k].split()[-1]: v for k, v in row["metrics"].items() if k.startswith(f"{prefix}/fid")
        }
        assert found == {"inception": {"mean": 10, "std": None}, "dinov2": {"mean": 200, "std": None}}
    assert len(table["notes"]) == 4 and row["metrics"]["val/loss"]["std"] > 0


def test_unfinished_diverged_and_swapped_runs_stand_out(tmp_path):
    learner(tmp_path / "whole").run()
    with pytest.raises(ConnectionError):
        learner(tmp_path / "part", seed=1, cbs=own_parts.Fail(6)).run()
    learner(tmp_path / "own", loss=torch.nn.L1Loss(reduction="none")).run()
    diverged = shutil.copytree(tmp_path / "whole", tmp_path / "diverged")
    with (diverged / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "loss": null}\n{"step": 9, "lo')
    rows = {tuple(row["runs"]): row for row in cli("compare", tmp_path, "--json").json()["rows"]}
    assert {names: row["settings"] for names, row in rows.items()} == {
        ("diverged", "whole"): {"loss": None, "step": 8},
        ("part",): {"loss": None, "step": 5},
        ("own",): {"loss": "<L1Loss>", "step": 8},
    }
    assert rows["diverged", "whole"]["metrics"]["loss"] == {"mean": None, "std": None}


def test_forks_of_repeats_are_repeats(runs, tmp_path):
    for number, name in enumerate(NAMES):
        start = runs / name / "checkpoints" / "step_00000004"
        rk.learner(SineFit, out=tmp_path / str(number), fork_from=start, lr=0.001, steps=5).run()
    frame = rk.compare(tmp_path)
    assert frame[["parent lr", "runs"]].values.tolist() == [[0.01, "0, 1"], [0.02, "2, 3"]]


def test_bad_comparisons(runs, tmp_path):
    for arguments, expected in [
        ([], "nothing to compare"),
        ([tmp_path], "not a run folder"),
        ([tmp_path / "gone"], "does not exist"),
        ([runs, "--metrics", "val/los"], "did you mean 'val/loss'"),
        ([runs, "--curves", tmp_path / "c.doc"], ".png"),
    ]:
        assert (outcome := cli("compare", *arguments)).status == 2 and expected in outcome.err


def test_a_recipe_may_keep_a_parts_word_for_its_own_setting():
    @dataclass(frozen=True, kw_only=True)
    class Config(TrainConfig):
        loss: str = "l2"

    assert rk.learner(type("Mine", (SineFit,), {"config_class": Config}), loss="l1").config.loss == "l1"
