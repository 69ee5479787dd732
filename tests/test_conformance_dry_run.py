"""A dry run says what the run then does, and writes no run."""

import os

import pytest
import torch
from safetensors.torch import save
from support import cli, succeed
from test_conformance import trained_cases

from researchkit.engine.recipe import find_recipe
from researchkit.engine.verbs.costs import count_pass
from researchkit.groupdiff.demo import write_digits

case = trained_cases({"steps": 4, "eval_every": 4, "save_every": 0, "device": "cpu"})


def bytes_below(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_dry_run_counts_what_the_run_has(case, tmp_path):
    facts = cli(*case.train(tmp_path / "run", "--dry-run", "--json", "--peak-tflops", 1)).json()
    learn = case.learner(None)
    assert not (tmp_path / "run").exists() and facts["downloads"] == []
    assert facts["samples"] == {"train": len(learn.dls.train_ds), "val": len(learn.dls.valid_ds)}
    assert (facts["steps"], facts["epochs"]) == (4, 4 / learn.steps_per_epoch)
    assert facts["parameters"] == sum(one.numel() for one in learn.wrapper.parameters())
    stored = sum(path.stat().st_size for path in case.reference.glob("checkpoints/*4/*.safetensors"))
    assert facts["disk_gb"]["checkpoints"] * 1e9 == pytest.approx(stored, rel=0.25, abs=50_000)
    assert facts["step_seconds"] == pytest.approx(facts["flops_per_sample"] * learn.config.batch_size / 0.45e12)


def test_the_activations_are_what_a_pass_holds(case):
    learn = case.learner(None)
    counted = count_pass(learn, learn.config.batch_size).activations
    batch = learn.dls.train.one_batch()
    learn.wrapper.begin_step(batch)
    with torch.profiler.profile(profile_memory=True) as profiler:
        terms = learn.wrapper(batch.micro_batches[0])
    held = sum(event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")
    inputs = []
    batch.mapped(torch.Tensor, lambda tensor: inputs.append(tensor.nbytes))
    assert terms and 0.75 * held <= counted <= 1.35 * held + sum(inputs)


def test_a_timed_dry_run_speaks_in_words_and_knows_what_is_done(case):
    said = succeed(cli(*case.train(case.reference, "--dry-run"))).out
    assert "time: about 0 ms" in said and "from timed steps" in said and "activations" in said


def test_caches_are_scaled_from_a_trial_and_not_built(tmp_path, monkeypatch):
    monkeypatch.setattr(find_recipe("encoder"), "trial_samples", lambda self: 600)
    data = write_digits(tmp_path / "digits")
    flags = ("--data", data, "--labels", "clusters", "--teacher", "pixels", "--val-share", 0)
    flags += ("--cache-dir", tmp_path / "cache")
    facts = cli("encoder", "train", *flags, "--dry-run", "--peak-tflops", 1, "--json").json()
    assert not list(tmp_path.glob("cache/features-*"))
    succeed(cli("encoder", "prepare", *flags))
    assert facts["disk_gb"]["caches"] * 1e9 == pytest.approx(bytes_below(tmp_path / "cache"), rel=0.3)


def test_under_torchrun_one_process_estimates_for_all(tmp_path, monkeypatch):
    flags = (
        "groupdiff",
        "train",
        "--data",
        write_digits(tmp_path, 60, 3),
        "--dry-run",
        "--peak-tflops",
        1,
        "--json",
    )
    alone = cli(*flags).json()
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "2", "RANK": "0"})
    shared = cli(*flags, "--parallel", "fsdp").json()
    assert shared["micro_batch_size"] == 16 and shared["seconds"] == pytest.approx(alone["seconds"] / 2, rel=0.01)
    assert shared["memory_gb"]["optimiser"] == alone["memory_gb"]["optimiser"] / 2


def test_a_large_download_is_named_and_not_made(hub, tmp_path, monkeypatch):
    from researchkit.layers.downloads import noting_downloads

    hub.files["them/net"] = {"config.json": b"{}", "model.safetensors": save({"weight": torch.zeros(100_000)})}
    monkeypatch.setattr("researchkit.engine.verbs.dry_run.noting_downloads", lambda: noting_downloads(most=1e-4))
    flags = ("--data", write_digits(tmp_path / "digits", 60, 3), "--labels", "clusters", "--teacher", "them/net")
    (found,) = cli("encoder", "train", *flags, "--dry-run", "--json").json()["downloads"]
    assert found == {"name": "them/net", "gb": pytest.approx(4e-4, rel=0.01), "fetched": False}
    assert not list(tmp_path.glob("downloads/**/*.safetensors"))


def test_a_small_download_is_made_and_named(hub, tmp_path):
    from researchkit.layers.downloads import noting_downloads
    from researchkit.layers.pretrained import fetch_weights

    hub.files["them/net"] = {"model.safetensors": save({"weight": torch.zeros(100_000)})}
    for expected in (["them/net"], []):
        with noting_downloads() as found:
            fetch_weights("them/net")
        assert [one["name"] for one in found if one["fetched"]] == expected
