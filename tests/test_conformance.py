"""What every recipe promises. A recipe joins by registering its entry point and defining `example`."""

import faulthandler
import json
import math
import multiprocessing
import random
import re
import shutil
import signal
import threading
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
import yaml
from fastai.callback.core import Callback
from jobs import on_ranks
from kills import KINDS, Killer
from support import (
    PATIENCE,
    assert_agree,
    assert_identical,
    cli,
    column,
    contents,
    devices,
    final_tensors,
    losses,
    running_until,
    saved_steps,
    spawn,
    succeed,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from tqdm.auto import tqdm

import researchkit as rk
from researchkit.engine.recipe import Example, find_recipe
from researchkit.engine.runtime.checkpoints import Checkpoint, list_checkpoints
from researchkit.engine.wrapper import reduce_terms

STEPS = 20
RUN = {"preset": "tiny", "steps": STEPS, "log_every": 1, "eval_every": 8, "save_every": 3, "device": "cpu"}


@dataclass
class Case:
    name: str
    example: Example
    config: Path
    reference: Path  # an unbroken run in one process

    def train(self, out, *flags, data=None):
        return (
            self.name,
            "train",
            "--config",
            self.config,
            "--data",
            data or self.example.data,
            "--out",
            out,
            *flags,
        )

    def learner(self, out, **settings):
        return rk.learner(self.name, config=self.config, out=out, **{"data": self.example.data} | settings)

    def predict(self, model, folder, *flags):
        out = folder / self.example.predict_out
        succeed(cli(self.name, "predict", model, *self.example.predict_flags, "--out", out, *flags))
        return contents(out)


def trained_cases(run):
    """A fixture of each recipe's example, trained with the settings `run`."""

    @pytest.fixture(scope="module", params=sorted(entry_points(group="researchkit.recipes").names))
    def case(request, tmp_path_factory):
        folder = tmp_path_factory.mktemp(request.param)
        example = find_recipe(request.param).example(folder / "data")
        (folder / "settings.yaml").write_text(yaml.safe_dump(example.settings | run))
        case = Case(request.param, example, folder / "settings.yaml", folder / "reference")
        case.learner(case.reference).run()
        return case

    return case


FROM_SHARDS = [pytest.param("grasp-shards", marks=pytest.mark.slow)]  # the example, as `prepare` packs it


@pytest.fixture(scope="module", params=[*sorted(entry_points(group="researchkit.recipes").names), *FROM_SHARDS])
def case(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp(request.param), request.param.removesuffix("-shards")
    example = find_recipe(name).example(folder / "data")
    if name != request.param:
        succeed(cli(name, "prepare", "--data", example.data, "--out", folder / "shards", "--shard-size", 8))
        example = replace(example, data=folder / "shards")
    (folder / "settings.yaml").write_text(yaml.safe_dump(example.settings | RUN))
    case = Case(name, example, folder / "settings.yaml", folder / "reference")
    before = contents(example.data)
    succeed(cli(*case.train(case.reference)))
    assert contents(example.data) == before
    return case


class Crash(Callback):
    def __init__(self, at):
        self.at = at

    def after_step(self):
        if self.learn.step == self.at:
            raise ConnectionError("the machine is gone")


class CrashBeforeSaving(Callback):
    def before_checkpoint(self):
        raise ConnectionError("the machine is gone")


def test_the_run_folder_is_complete(case):
    names = {"config.yaml", "env.json", "code", "metrics.jsonl", "log.txt", "checkpoints", "media", "model"}
    assert names <= {path.name for path in case.reference.iterdir()}
    assert list(losses(case.reference)) == list(range(1, STEPS + 1))
    assert list(column(case.reference, "val/loss")) == [8, 16, 20]
    assert len(list((case.reference / "media").iterdir())) >= 3
    assert json.loads((case.reference / "env.json").read_text())["torch"] == torch.__version__
    assert {"step_00000018", "step_00000020"} <= {path.name for path in (case.reference / "checkpoints").iterdir()}


def test_the_stored_config_repeats_the_run(case, tmp_path):
    succeed(cli(case.name, "train", "--config", case.reference / "config.yaml", "--out", tmp_path))
    assert_identical(tmp_path, case.reference)


def test_another_seed_is_another_run(case, tmp_path):
    succeed(cli(*case.train(tmp_path, "--seed", 1, "--steps", 2)))
    assert losses(tmp_path)[2] != losses(case.reference)[2]


def test_a_finished_run_says_so_and_stays_as_it_is(case, tmp_path):
    run = shutil.copytree(case.reference, tmp_path / "run")
    assert "already finished" in succeed(cli(*case.train(run))).out
    assert contents(run) | {"log.txt": b""} == contents(case.reference) | {"log.txt": b""}


def test_crashes_change_nothing(case, tmp_path):
    for step in (2, 8, 9, 17, 20):  # before any checkpoint, around validations, and on the last step
        with pytest.raises(ConnectionError):
            case.learner(tmp_path, cbs=Crash(step)).run()
    case.learner(tmp_path).run()
    assert_identical(tmp_path, case.reference)


def test_sigkill_changes_nothing(case, tmp_path):
    with running_until(tmp_path, 9, *case.train(tmp_path, "--workers", 1)):
        pass
    assert not (tmp_path / "model").exists(), "the kill came too late to test anything"
    assert "resuming from step" in succeed(cli(*case.train(tmp_path))).err
    assert_identical(tmp_path, case.reference)


@pytest.mark.slow
def test_ten_sigkills_at_random_moments_change_nothing(case, tmp_path):
    settings = {"steps": 48, "save_every": 2, "ema_decay": 0.9, "schedule": "cosine"}
    run, rng = tmp_path / "run", random.Random(case.name)
    plan = zip(KINDS, sorted(rng.sample(range(1, 32), len(KINDS))), strict=True)
    killers = [Killer(kind, step, rng.random()) for kind, step in plan]

    def be_killed(killer):
        faulthandler.dump_traceback_later(PATIENCE / 2, exit=True)
        tqdm.set_lock(threading.RLock())  # or it could die holding a lock that all of its siblings share
        case.learner(run, cbs=killer, **settings).run()

    def supervise():  # its children are forked with the recipe's libraries loaded
        case.learner(tmp_path / "unbroken", **settings).run()
        for killer in killers:
            victim = multiprocessing.Process(target=be_killed, args=(killer,))
            victim.start()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL and not (run / "model").exists(), killer.kind
            assert killer.kind not in ("save", "prune") or list(run.glob("checkpoints/.partial*")), killer.kind
            for checkpoint in list_checkpoints(run / "checkpoints").values():
                Checkpoint(checkpoint).verify()
        case.learner(run, **settings).run()

    on_ranks(1, supervise)
    assert list(losses(run)) == list(range(1, 49)) and not list(run.rglob(".partial*"))
    assert_identical(run, tmp_path / "unbroken")
    assert best_of(run) == best_of(tmp_path / "unbroken")


def best_of(run):
    last = Checkpoint(list_checkpoints(run / "checkpoints")[max(saved_steps(run))])
    best = last.record["values"]["checkpointing/best"]
    assert best and {entry["step"] for entry in best.values()} <= set(saved_steps(run))
    return best


class Stop(Callback):
    def __init__(self, at):
        self.at = at

    def after_batch(self):
        self.learn.stopping |= self.training and self.learn.step == self.at


@pytest.mark.slow
def test_resuming_around_an_epochs_end_and_a_validation_repeats_and_skips_nothing(case, tmp_path):
    epoch = len(case.learner(None).dls.train)
    settings = {"steps": 2 * epoch + 4, "eval_every": epoch + 2, "ema_decay": 0.9, "schedule": "cosine"}

    def learner(name, *cbs):
        return noting_samples(case.learner(tmp_path / name, cbs=cbs, **settings), tmp_path / f"{name}.txt")

    learner("unbroken").run()
    for step in (epoch - 1, epoch, epoch + 1):
        assert learner("run", Stop(step)).run().step == step
    with pytest.raises(ConnectionError):  # its scores are logged, and its checkpoint is not written
        learner("run", CrashBeforeSaving()).run()
    assert list(column(tmp_path / "run", "val/loss")) == [epoch + 2] == [max(saved_steps(tmp_path / "run")) + 1]
    assert learner("run", Stop(epoch + 2)).run().step == epoch + 2
    learner("run").run()
    assert noted(tmp_path / "run.txt") == noted(tmp_path / "unbroken.txt")
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert best_of(tmp_path / "run") == best_of(tmp_path / "unbroken")


def test_augmentations_differ_across_epochs_and_repeat_across_reruns(case, tmp_path):
    for name in "ab":
        loader = noting_samples(case.learner(None), tmp_path / name).dls.train
        for step in range(3 * len(loader)):
            loader.one_batch(step)
    assert noted(tmp_path / "a") == noted(tmp_path / "b")
    looks = defaultdict(list)
    for _, sample, look in noted(tmp_path / "a"):
        looks[sample].append(look)
    again = [seen for seen in looks.values() if len(seen) >= 3]
    assert again and sum(len(set(seen)) > 1 for seen in again) > len(again) / 2


@pytest.mark.slow
def test_few_validation_samples_score_the_same_on_any_process_count(case):
    def validate():
        for samples in (7, 1):
            learn = case.learner(case.reference, val_batch_size=samples, max_val_batches=1)
            print(json.dumps([learn.validate()["val/loss"], learn.validation.counts["samples"]]))

    def scores(processes):
        outcomes = on_ranks(processes, validate)
        return [[number for line in one.out.splitlines() for number in json.loads(line)] for one in outcomes]

    (alone,) = scores(1)
    assert alone[1::2] == [min(7, len(case.learner(None).dls.valid_ds)), 1]
    assert scores(2) + scores(3) == [pytest.approx(alone, rel=1e-5)] * 5


def test_two_processes_agree_with_one(case, tmp_path):
    facts = spawn(*case.train(tmp_path, "--json"), processes=2).json()
    assert facts["step"] == STEPS
    assert_agree(tmp_path, case.reference)
    assert_agree(tmp_path, case.reference, "val/loss")
    assert column(tmp_path, "samples_seen") == column(case.reference, "samples_seen")


def fingerprint(sample):
    """A hash of a sample's numbers, which include its crop and its noise."""
    arrays = [
        np.asarray(v) for v in sample.values() if isinstance(v, np.ndarray | np.generic | torch.Tensor | float)
    ]
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def noting_samples(learn, file):
    """Make the learner add a line to `file` for each training sample that it loads."""
    feed, load = learn.dls.train.dataset, learn.dls.train.dataset.load

    def load_and_note(row):
        sample = load(row)
        with file.open("a") as lines:
            lines.write(f"{row.step} {row.part}/{row.index} {fingerprint(sample)}\n")
        return sample

    feed.load = load_and_note
    return learn


def noted(file):
    return {tuple(line.split()) for line in file.read_text().splitlines()}


@pytest.mark.slow
def test_a_run_goes_from_one_process_to_two_to_three_to_one_and_from_ddp_to_fsdp(case, tmp_path):
    def train(*legs, out=tmp_path / "run"):
        for until, parallel in legs:
            learn = case.learner(out, parallel=parallel, cbs=Stop(until))
            assert noting_samples(learn, out.with_suffix(".txt")).run().step == until

    train((STEPS, "ddp"), out=tmp_path / "unbroken")
    train((3, "ddp"))
    on_ranks(2, lambda: train((6, "ddp"), (10, "fsdp")))
    on_ranks(3, lambda: train((14, "fsdp"), (15, "ddp"), (17, "fsdp")))
    train((STEPS, "ddp"))
    assert noted(tmp_path / "run.txt") == noted(tmp_path / "unbroken.txt")
    for key in ("loss", "lr", "samples_seen", "val/loss"):
        assert_agree(tmp_path / "run", case.reference, key)


@pytest.mark.slow
def test_fsdp_agrees_with_micro_batches_and_recomputation_and_leaves_a_whole_model(case, tmp_path):
    half = -(-case.learner(None).config.batch_size // 4)
    flags = ("--parallel", "fsdp", "--micro-batch-size", half, "--grad-checkpointing")
    on_ranks(2, lambda: succeed(cli(*case.train(tmp_path / "run", *flags))))
    for key in ("loss", "grad_norm", "val/loss"):
        assert_agree(tmp_path / "run", case.reference, key)
    assert case.predict(tmp_path / "run", tmp_path / "a") == case.predict(tmp_path / "run/model", tmp_path / "b")
    assert contents(tmp_path / "run" / "media").keys() == contents(case.reference / "media").keys()


def test_a_replay_names_the_samples_that_fail(case):
    learn = case.learner(case.reference)
    assert learn.replay(3) == []
    with torch.no_grad():
        for parameter in learn.model.parameters():
            parameter.fill_(math.nan)
    names = [fault["samples"] for fault in learn.replay(3)]
    assert len(set(names)) > 1 and all(names)


def test_workers_change_nothing(case, tmp_path):
    succeed(cli(*case.train(tmp_path, "--workers", 2)))
    assert_identical(tmp_path, case.reference)


def test_micro_batches_and_recomputation_agree(case, tmp_path):
    half = case.learner(None).config.batch_size // 2
    succeed(cli(*case.train(tmp_path, "--micro-batch-size", half, "--val-batch-size", 3, "--grad-checkpointing")))
    for key in ("loss", "grad_norm", "val/loss"):
        assert_agree(tmp_path, case.reference, key)


def test_the_notebook_tools_leave_the_run_unchanged(case, tmp_path):
    matplotlib.use("agg")
    steps = []
    learn = case.learner(tmp_path / "run", cbs=Callback(after_step=lambda cb: steps.append(cb.learn.step)))
    learn.dls.show_batch()
    assert 0 < learn.lr_find(num_it=30).valley < 10
    assert "Total params" in learn.summary()
    learn.show_results()
    learn.validate()
    assert not (tmp_path / "run").exists()
    steps.clear()
    learn.run()
    assert steps == list(range(1, STEPS + 1))
    assert_identical(tmp_path / "run", case.reference)
    assert len(learn.recorder.plot_loss().lines[0].get_ydata()) == STEPS - 5


def test_an_exported_model_stands_alone(case, tmp_path):
    run = shutil.copytree(case.reference, tmp_path / "run")
    expected = case.predict(run, tmp_path / "a")
    assert expected and case.predict(run / "checkpoints" / f"step_{STEPS:08d}", tmp_path / "b") == expected
    assert case.predict(run, tmp_path / "c", "--checkpoint", 18, "--weights", "raw") != expected
    succeed(cli(case.name, "export", run, "--out", tmp_path / "exported"))
    shutil.rmtree(run)
    moved = (tmp_path / "exported").rename(tmp_path / "moved")
    assert case.predict(moved, tmp_path / "d") == expected
    model = rk.load(moved)
    assert isinstance(model, torch.nn.Module) and callable(model.predict) and not model.training


def test_no_steps_give_the_untrained_model(case, tmp_path):
    succeed(cli(*case.train(tmp_path, "--steps", 0)))
    torch.testing.assert_close(
        rk.load(tmp_path).state_dict(), case.learner(None).model.state_dict(), rtol=0, atol=0
    )
    succeed(cli(*case.train(tmp_path)))
    assert_identical(tmp_path, case.reference)


def test_moved_data_resumes_and_changed_data_does_not(case, tmp_path):
    run, data = (
        shutil.copytree(case.reference, tmp_path / "run"),
        shutil.copytree(case.example.data, tmp_path / "copy"),
    )
    succeed(cli(*case.train(run, "--steps", STEPS + 1, data=data)))
    assert max(losses(run)) == STEPS + 1
    refused = cli(*case.train(run, "--steps", STEPS + 2, "--limit", 17, "--lr", 0.123, data=data))
    assert refused.status == 2 and "now has 17" in refused.err and "is now 0.123" in refused.err
    for file in sorted(path for path in data.rglob("[!.]*") if path.is_file() and path.suffix != ".csv")[1::7]:
        file.unlink()
    refused = cli(*case.train(run, "--steps", STEPS + 2, data=data))
    assert refused.status == 2 and re.search("cannot resume .*the (train|val) data", refused.err), refused.err


def test_inspect_counts_the_samples(case, tmp_path):
    flags = ("--config", case.config, "--data", case.example.data, "--out", tmp_path / "look.png", "--json")
    facts, dls = cli(case.name, "inspect", *flags).json(), case.learner(None).dls
    assert facts["samples"] >= len(dls.train_ds) + len(dls.valid_ds) > 0
    assert facts["skipped"] == [] and (tmp_path / "look.png").exists()


def test_inspect_details_what_a_run_is_given(case, tmp_path):
    flags = ("--config", case.config, "--data", case.example.data, "--out", tmp_path / "look.png", "--details")
    facts, learn = cli(case.name, "inspect", *flags, "--json").json(), case.learner(None)
    assert {row["split"] for row in facts["raw_samples"]} == {"train", "val"}
    assert (tmp_path / "look.details.png").exists()
    described = {row["name"]: row for row in facts["first_batch"] + facts["parameters"]}
    parts = learn.dls.train.one_batch().micro_batches[0]
    given = {f"{part}.{name}": value for part, fields in parts.items() for name, value in fields.items()}
    for name, value in (given | dict(learn.wrapper.named_parameters())).items():
        if isinstance(value, torch.Tensor) and value.numel():
            expected = {"shape": list(value.shape), "max": value.max().item(), "nan": False}
            assert described[name].items() >= (expected | {"nonzero": value.count_nonzero().item()}).items(), name


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--batch-sise", 8], "did you mean '--batch-size'"),
        (["--steps", "many"], "many"),
        (["--steps", -1], "steps cannot be -1"),
        (["--lr", "nan"], "finite"),
        (["--steps", 3, "--epochs", 3], "only one of steps and epochs"),
        (["--preset", "tinny"], "did you mean 'tiny'"),
        (["--device", "tpu"], "unknown device"),
        (["--val-data", "nowhere"], "nowhere"),
    ],
)
def test_bad_flags(case, tmp_path, flags, expected):
    outcome = cli(*case.train(tmp_path / "run", *flags))
    assert outcome.status == 2 and expected in outcome.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "text, expected", [("batchsize: 8", "did you mean 'batch_size'"), ("seed: [1]", "seed cannot be [1]")]
)
def test_bad_files(case, tmp_path, text, expected):
    (tmp_path / "bad.yaml").write_text(text)
    outcome = cli(
        case.name, "train", "--config", tmp_path / "bad.yaml", "--data", case.example.data, "--out", tmp_path
    )
    assert outcome.status == 2 and expected in outcome.err and "bad.yaml" in outcome.err


@pytest.mark.parametrize("exists", [False, True])
def test_missing_and_empty_data(case, tmp_path, exists):
    if exists:
        (tmp_path / "photos").mkdir()
    for arguments in [
        case.train(tmp_path / "run", data=tmp_path / "photos"),
        (case.name, "inspect", "--data", tmp_path / "photos"),
    ]:
        outcome = cli(*arguments)
        assert outcome.status == 2 and str(tmp_path / "photos") in outcome.err and not (tmp_path / "run").exists()


def test_nothing_is_written_inside_the_data(case):
    outcome = cli(*case.train(case.example.data / "run"))
    assert outcome.status == 2 and "inside the data" in outcome.err and not (case.example.data / "run").exists()


def test_a_missing_model(case, tmp_path):
    outcome = cli(
        case.name, "predict", tmp_path / "nothing", *case.example.predict_flags, "--out", tmp_path / "out"
    )
    assert outcome.status == 2 and "nothing does not exist" in outcome.err


def assert_near(run, other, tolerance):
    for step, loss in losses(run).items():
        assert math.isclose(loss, losses(other)[step], rel_tol=tolerance), f"step {step}"


@devices
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_float32_and_resume(case, tmp_path, device, precision):
    settings = {"device": device, "precision": precision, "steps": 8}
    case.learner(tmp_path / "whole", **settings).run()
    assert_near(tmp_path / "whole", case.reference, 0.05)
    assert losses(tmp_path / "whole")[8] != losses(case.reference)[8]
    with pytest.raises(ConnectionError):
        case.learner(tmp_path / "broken", cbs=Crash(5), **settings).run()
    case.learner(tmp_path / "broken", **settings).run()
    assert_near(tmp_path / "broken", tmp_path / "whole", 0 if device == "cpu" else 0.01)


@pytest.mark.slow
@devices
@pytest.mark.parametrize("scope", ["whole", "blocks"])
def test_a_compiled_run_agrees_and_resumes_uncompiled(case, tmp_path, device, scope):
    torch.compiler.reset()
    compiled = {
        "compile": True,
        "compile_scope": scope,
        "compile_backend": "aot_eager" if device == "cpu" else "inductor",
    }
    settings = {"device": device, "precision": "fp32", "tf32": False}
    case.learner(tmp_path, steps=8, eval_every=8 * (device == "cpu"), **compiled, **settings).run()
    case.learner(tmp_path, **settings).run()
    assert_near(tmp_path, case.reference, 1e-3)
    assert final_tensors(tmp_path).keys() == final_tensors(case.reference).keys()


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["whole", "blocks"])
def test_the_network_compiles_once_and_without_a_break(case, tmp_path, scope, monkeypatch):
    graphs, original = [], torch.compile  # the inputs of each graph

    def listing(graph, inputs):
        graphs.append(inputs)
        return graph

    monkeypatch.setattr(torch, "compile", lambda work, **how: original(work, **how | {"backend": listing}))
    torch.compiler.reset()
    settings = {"compile": True, "compile_scope": scope, "eval_every": 0}
    case.learner(tmp_path / "first", steps=1, **settings).run()
    at_first = len(graphs)
    torch.compiler.reset()
    graphs.clear()
    learn = case.learner(tmp_path / "run", **settings).run()
    assert len(graphs) == at_first > 0
    if scope == "whole":
        # Grasp's text tower takes strings, and runs before the graph.
        network = {
            id(weight)
            for name, weight in learn.model.named_parameters()
            if weight in learn.optimizer.state
            and not (case.name == "grasp" and re.search(r"backbone\.(?!visual)", name))
        }
        assert network and any(network <= set(map(id, inputs)) for inputs in graphs)


@devices
def test_measuring_a_run_does_not_change_it(case, tmp_path, device):
    settings = {"device": device, "precision": "fp32", "tf32": False}
    case.learner(tmp_path, profile=True, peak_tflops=1, **settings).run()
    assert_identical(tmp_path, case.reference) if device == "cpu" else assert_near(tmp_path, case.reference, 1e-2)
    assert list(column(tmp_path, "mfu")) == list(range(1, STEPS + 1)) and not column(case.reference, "mfu")
    assert "backward" in (tmp_path / "profile" / "summary.txt").read_text()


def with_input_gradient(layer):
    """The count gives first layers a gradient for their input too."""
    return lambda x, weight, *rest: layer(
        x.clone().requires_grad_() if weight.requires_grad and not x.requires_grad else x, weight, *rest
    )


def test_the_counted_operations_are_those_of_a_real_step(case, monkeypatch):
    learn = case.learner(None, peak_tflops=1)
    batch = learn.dls.train.one_batch(0)
    for name in ("linear", "conv2d"):
        monkeypatch.setattr(torch.nn.functional, name, with_input_gradient(getattr(torch.nn.functional, name)))
    learn.wrapper.begin_step(batch)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for micro_batch in batch.micro_batches:
            reduce_terms(learn.wrapper(micro_batch), batch.counts)[0].backward()
    counted = learn.utilisation.flops_per_sample * batch.counts["samples"]
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_are_measured_together(case, tmp_path, parallel):
    succeed(spawn(*case.train(tmp_path, "--profile", "--peak-tflops", 1, "--parallel", parallel), processes=2))
    assert_agree(tmp_path, case.reference)
    per_sample = column(tmp_path, "mfu")[1] * 2e12 / column(tmp_path, "samples_per_second")[1]
    assert per_sample == pytest.approx(case.learner(None, peak_tflops=1).utilisation.flops_per_sample, rel=0.1)
    assert (tmp_path / "profile" / "trace_rank1.json").exists()


class ForbidWaiting(Callback):
    """Fail if the host reads a tensor's value during steps 3 to 6."""

    def __init__(self, monkeypatch):
        self.patch, self.watched = monkeypatch, []

    def before_batch(self):
        if self.learn.step == 2:
            for reader in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
                self.patch.setattr(torch.Tensor, reader, lambda *_, reader=reader: pytest.fail(f"called {reader}"))
            self._debug("error")
        if self.learn.step == 6:
            self.patch.undo()
            self._debug("default")
        self.watched.append(self.learn.step)

    def _debug(self, mode):
        if self.learn.world.device.type == "cuda":
            torch.cuda.set_sync_debug_mode(mode)


@devices
def test_steps_that_do_not_log_do_not_wait_for_the_device(case, tmp_path, device, monkeypatch):
    guard = ForbidWaiting(monkeypatch)
    case.learner(tmp_path, device=device, steps=7, log_every=7, save_every=0, eval_every=0, cbs=guard).run()
    assert guard.watched == list(range(7))
