"""Latents, neighbour groups, MAR, evaluation, import and fine-tuning, through the command line."""

import argparse
import json
import os
import shutil
import urllib.request

import numpy as np
import pytest
import scipy.linalg
import torch
from jobs import job
from PIL import Image
from safetensors.torch import load_file
from small_models import save_autoencoder, save_image_encoder
from support import assert_agree, assert_identical, cli, column, contents, losses, spawn, succeed
from support import train_small_groupdiff as train
from torch_fidelity import FeatureExtractorInceptionV3

import researchkit as rk
from researchkit.groupdiff import metrics as reference
from researchkit.groupdiff.demo import write_digits
from researchkit.groupdiff.inference import Generator
from researchkit.groupdiff.model.network import GroupDiT
from researchkit.layers.image_features import open_encoder
from researchkit.show.grids import labelled_rows


def run(verb, *flags):
    return cli("groupdiff", verb, *flags)


def refused(outcome, *words):
    assert outcome.status == 2 and all(str(word) in outcome.err for word in words), outcome.err


@pytest.fixture(autouse=True)
def no_inception_download(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(urllib.request, "urlopen", offline)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


@pytest.fixture(scope="module")
def autoencoder(tmp_path_factory):
    return save_autoencoder(tmp_path_factory.mktemp("autoencoder"), seed=0)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_image_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def model(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    succeed(train(digits, folder))
    return folder


@pytest.mark.slow
def test_latents_and_neighbours_from_prepare_to_predict(digits, autoencoder, encoder, tmp_path):
    flags = ("--tokenizer", autoencoder, "--features", encoder, "--image-size", 16, "--patch-size", 2, "--flip")
    prepare = ("groupdiff", "prepare", "--data", digits, *flags, "--device", "cpu", "--json")
    caches = spawn(*prepare, "--cache-dir", tmp_path / "cache", processes=2).json()["caches"]
    assert caches.keys() == {"train latents", "val latents", "features", "neighbours"}
    prepared = contents(tmp_path / "cache")
    flags += ("--schedule", "constant")  # so that a longer run has the same rates
    succeed(train(digits, tmp_path / "prepared", *flags, "--cache-dir", tmp_path / "cache", "--workers", 1))
    assert contents(tmp_path / "cache") == prepared
    for steps in (2, 4):  # builds its own caches, and loses them in between
        succeed(train(digits, tmp_path / "unasked", *flags, "--cache-dir", tmp_path / f"cache{steps}", steps=steps))
    assert losses(tmp_path / "unasked") == losses(tmp_path / "prepared")
    succeed(run("predict", tmp_path / "prepared", "--label", 1, "--count", 2, "--out", tmp_path / "out"))
    assert [np.asarray(Image.open(path)).shape for path in (tmp_path / "out").iterdir()] == [(16, 16)] * 2


def test_neighbour_groups_are_nearer_than_class_groups(digits, encoder):
    def mean_cosine(**settings):
        learn = rk.learner("groupdiff", data=digits, batch_size=12, **settings)
        groups = [learn.dls.train_ds.sampler(step)["groups"].indices for step in range(60)]
        files = learn.recipe.data.files["train"]
        images = np.stack([Image.open(files.path(row)) for row in range(len(files))])[..., None]
        unit = torch.nn.functional.normalize(open_encoder(str(encoder))(torch.from_numpy(images))).double()
        return np.mean([(unit[group[1:]] @ unit[group[0]]).mean() for group in groups])

    near, alike, random = mean_cosine(features=encoder), mean_cosine(), mean_cosine(groups_by="random")
    assert 1 - near < 0.7 * (1 - alike) and alike > random


def test_another_autoencoder_is_noticed_and_a_moved_one_is_not(digits, tmp_path):
    first = save_autoencoder(tmp_path / "first", seed=0)
    succeed(train(digits, tmp_path / "run", "--tokenizer", first, "--patch-size", 2))
    moved = shutil.copytree(first, tmp_path / "moved")
    save_autoencoder(first, seed=1)
    predict = ("predict", tmp_path / "run", "--count", 1, "--out", tmp_path / "out")
    refused(run(*predict), first, "has changed", "--tokenizer")
    refused(
        train(digits, tmp_path / "run", "--tokenizer", first, "--patch-size", 2, steps=5),
        "differs in its tokenizer",
    )
    succeed(run(*predict, "--tokenizer", moved))
    succeed(train(digits, tmp_path / "run", "--tokenizer", moved, "--patch-size", 2, steps=5))
    succeed(run(*predict))


def test_a_missing_latent_never_shifts_a_label(autoencoder, tmp_path):
    for label, level in enumerate((0, 255)):
        (tmp_path / "data" / str(label)).mkdir(parents=True)
        for number in range(12):
            Image.new("L", (8, 8), level).save(tmp_path / "data" / str(label) / f"{number}.png")
    (tmp_path / "data" / "0" / "3.png").write_bytes(b"broken")
    settings = {"tokenizer": autoencoder, "group_size": 1, "label_dropout": 0, "batch_size": 24, "val_share": 0}
    learn = rk.learner("groupdiff", data=tmp_path / "data", **settings)
    batch, cache = learn.dls.one_batch(), learn.dls.train_ds.source.cache
    rows = batch.micro_batches[0]["singles"]
    assert list(batch.skipped) == [str(tmp_path / "data" / "0" / "3.png")] and rows["weight"].sum() == 23
    for index, label in zip(rows["index"][rows["weight"] > 0], rows["y"][rows["weight"] > 0], strict=True):
        assert np.allclose(cache.draw(int(index), None), cache.draw(0 if label == 0 else 23, None), atol=1e-5)
    assert not np.allclose(cache.draw(0, None), cache.draw(23, None), atol=1e-3)


def test_a_sequence_of_tokens(digits, autoencoder, tmp_path):
    succeed(train(digits, tmp_path, "--tokenizer", autoencoder, "--sequence"))
    model = rk.load(tmp_path)
    assert model.denoiser.input_shape == (4, 16) and model.predict("0", 2).shape == (2, 8, 8, 1)


@pytest.mark.parametrize("form", ["extractor", "trainer"])
def test_training_on_a_cache_of_the_originals(tmp_path, form):
    rng, samples = np.random.default_rng(0), []
    for index in range(40):
        arrays = {"vae-256": rng.standard_normal((1, 5, 4, 4)), "dinov2-l": rng.standard_normal((1, 6))}
        for entry, array in arrays.items():
            (tmp_path / "cache" / entry).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "cache" / entry / f"{index}_rank_0.npy", array.astype("float32"))
        name = f"{index}_rank_0.npy"
        listed = {entry: {"shape": array.shape, "path": name} for entry, array in arrays.items()}
        extractor = {"index": index, "rank": 0, "label": index // 20, "features": listed}
        trainer = {"id": f"{index}.jpg", "class": str(index // 20), "features": {e: f"{e}/{name}" for e in arrays}}
        samples.append(extractor if form == "extractor" else trainer)
    (tmp_path / "cache" / "metadata.json").write_text(
        json.dumps({"class_to_idx": {"a": 0, "b": 1}, "samples": samples})
    )
    (tmp_path / "cache" / "vae-256" / "7_rank_0.npy").unlink()
    facts = run("inspect", "--data", tmp_path / "cache", "--json").json()
    assert (facts["samples"], facts["classes"], len(facts["skipped"])) == (39, {"a": 19, "b": 20}, 1)
    outcome = succeed(
        train(tmp_path / "cache", tmp_path / "run", "--features", "dinov2-l", "--patch-size", 2, steps=9)
    )
    assert "7_rank_0.npy" in outcome.err and "pictures show latents" in outcome.err
    refused(run("predict", tmp_path / "run", "--out", tmp_path / "out"), "5 channels", "--tokenizer")


@pytest.mark.slow
def test_mar_resumes_agrees_across_processes_and_samples(digits, tmp_path):
    flags = ("--preset", "mar-tiny", "--patch-size", 2, "--save-every", 2, "--eval-every", 2)
    succeed(train(digits, tmp_path / "whole", *flags))
    for steps in (2, 4):
        succeed(train(digits, tmp_path / "resumed", *flags, steps=steps))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    config = tmp_path / "whole" / "config.yaml"
    succeed(
        spawn(
            "groupdiff",
            "train",
            "--config",
            config,
            "--out",
            tmp_path / "two",
            "--micro-batch-size",
            4,
            processes=2,
        )
    )
    for key in ("loss", "val/loss"):
        assert_agree(tmp_path / "two", tmp_path / "whole", key)
    model = rk.load(tmp_path / "whole")
    drawn = model.predict("1", 3).astype(int)
    assert np.abs(model.predict("1", 3, batch_size=1) - drawn).max() <= 1
    assert not np.array_equal(model.predict("1", 3, temperature=0.5), drawn)
    refused(run("predict", tmp_path / "whole", "--guidance-low", 0.5, "--out", tmp_path / "out"), "does not apply")


def evaluate(model, digits, encoder, *flags):
    return (
        "groupdiff",
        "eval",
        model,
        "--data",
        digits,
        "--split",
        "all",
        "--extractor",
        encoder,
        "--json",
        *flags,
    )


def test_fid_is_that_of_the_saved_samples(model, digits, encoder, tmp_path):
    saving = ("--count", 150, "--save-samples", tmp_path / "samples.npz", "--save-stats", tmp_path / "stats.npz")
    facts = cli(*evaluate(model, digits, encoder, *saving, "--guidance", 3)).json()
    samples = np.load(tmp_path / "samples.npz")["arr_0"]
    real = np.stack([Image.open(path) for path in digits.glob("*/*.png")])[..., None]
    a, b = (open_encoder(str(encoder))(torch.from_numpy(images)).double().numpy() for images in (samples, real))
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(np.cov(a.T) + np.cov(b.T) - 2 * root)
    assert facts["fid"] == pytest.approx(expected, rel=1e-3) and samples.shape == (150, 8, 8, 1)
    assert (facts["extractor"], facts["samples"], facts["sampler"]) == (str(encoder), 150, "euler, 3 steps")
    assert "guidance 3.0" in facts["guidance"] and facts["sfid"] is None and 0 <= facts["precision"] <= 1

    again = run("eval", model, "--stats", tmp_path / "stats.npz", "--count", 150, "--guidance", 3, "--json").json()
    assert (again["fid"], again["extractor"], again["precision"]) == (facts["fid"], str(encoder), None)


def test_a_sweep_of_guidance_reports_the_best_of_the_single_scores(model, digits, encoder, tmp_path):
    flags = evaluate(model, digits, encoder, "--count", 24)
    single = {g: cli(*flags, "--guidance", g, "--save-samples", tmp_path / f"{g}.npz").json() for g in (9, 1)}
    swept = cli(*flags, "--guidance", 9, 1, "--save-samples", tmp_path / "best.npz").json()
    best = min(single, key=lambda g: single[g]["fid"])
    assert [(row["guidance"], row["fid"]) for row in swept["sweep"]] == [(g, single[g]["fid"]) for g in single]
    assert (swept["best_guidance"], swept["fid"]) == (best, single[best]["fid"]) and "9, 1" in swept["protocol"]
    assert np.array_equal(*(np.load(tmp_path / f"{name}.npz")["arr_0"] for name in ("best", best)))


def test_samples_that_repeat_training_images_are_counted(model, digits, encoder, monkeypatch):
    flags = evaluate(model, digits, encoder, "--count", 12)
    assert cli(*flags).json()["near_copies"] == 0
    splits = rk.learner("groupdiff", config=model / "config.yaml", out=None).recipe.data.sources
    copies, fresh = (splits[name].draw(0, None, flip=name == "train") for name in ("train", "val"))
    drawn = torch.tensor(np.stack([copies, fresh, fresh, fresh]))
    monkeypatch.setattr(Generator, "sample", lambda self, labels, *_: drawn.repeat(len(labels), 1, 1, 1))
    facts = cli(*flags).json()
    assert facts["near_copies"] == 0.25 and facts["near_copies_among"].startswith(f"{len(splits['train'].labels)} ")


def test_a_grid_is_one_sheet_of_the_same_images(model, tmp_path):
    succeed(run("predict", model, "--grid", "--out", tmp_path / "sheet.png"))
    succeed(run("predict", model, "--grid", "--out", tmp_path / "folder"))
    assert list(contents(tmp_path)) == ["folder/grid.png", "sheet.png"]
    loaded = rk.load(model)
    rows = np.split(loaded.predict(count=4 * len(loaded.classes)), len(loaded.classes))
    assert np.array_equal(Image.open(tmp_path / "sheet.png"), labelled_rows(rows, loaded.classes))
    refused(run("predict", model, "--grid", "--out", tmp_path / "sheet.jpg"), "PNG")


def test_a_transform_of_cached_latents_is_refused(digits, autoencoder):
    with pytest.raises(rk.UserError, match="cached"):
        rk.learner("groupdiff", data=digits, tokenizer=autoencoder, patch_size=2, transform=torch.clone)


@pytest.mark.slow
def test_two_processes_score_as_one(model, digits, encoder, tmp_path):
    flags = evaluate(model, digits, encoder, "--count", 35, "--batch-size", 16, "--device", "cpu")
    one = cli(*flags, "--save-samples", tmp_path / "one.npz").json()
    two = spawn(
        *flags, "--save-samples", tmp_path / "two.npz", "--cache-dir", tmp_path / "cache", processes=2
    ).json()
    assert two == one | {"fid": pytest.approx(one["fid"], rel=1e-4)}
    assert (
        np.abs(np.load(tmp_path / "one.npz")["arr_0"].astype(int) - np.load(tmp_path / "two.npz")["arr_0"]).max()
        <= 1
    )


@pytest.mark.slow
def test_inception_is_the_default_where_its_weights_are(model, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", None)
    with monkeypatch.context() as patch:  # random weights in the published layout
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, tmp_path / "nothing.pth")
        network = FeatureExtractorInceptionV3("inception", ["2048"], str(tmp_path / "nothing.pth"))
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    folder = tmp_path / "torch" / "hub" / "checkpoints"
    folder.mkdir(parents=True)
    torch.save(network.state_dict(), folder / "weights-inception-2015-12-05-6726825d.pth")
    facts = run("eval", model, "--data", digits, "--limit", 4, "--json").json()
    assert (
        facts["extractor"] == "inception"
        and facts["fid"] > 0
        and facts["sfid"] > 0
        and facts["inception_score"] >= 1
    )


def test_dinov2_stands_in_where_they_are_not(model, digits, encoder, monkeypatch, caplog):
    monkeypatch.setattr(reference, "open_encoder", lambda name: open_encoder(str(encoder)))
    outcome = run("eval", model, "--data", digits, "--json")
    assert outcome.json()["extractor"] == "facebook/dinov2-small" and "cannot be compared" in caplog.text
    refused(run("eval", model, "--data", digits, "--extractor", "inception"), "weights-inception", "save it as")


def test_bad_evaluations(model, digits, encoder, tmp_path):
    np.savez(tmp_path / "inception.npz", mu=np.zeros(2048), sigma=np.eye(2048, dtype="float32"))
    refused(
        run("eval", model, "--stats", tmp_path / "inception.npz", "--extractor", encoder), "inception.npz", "2048"
    )
    refused(run("eval", model), "--data")
    refused(run("eval", model, "--data", digits, "--split", "test"), "no test samples")
    refused(cli(*evaluate(model, digits, encoder, "--count", 1)), "at least 2")
    refused(cli(*evaluate(model, digits, encoder, "--save-samples", digits / "samples.npz")), "inside the data")


def test_scores_during_training_are_evals_and_leave_the_run_alone(model, digits, encoder, tmp_path):
    scoring = (
        "--fid-samples",
        12,
        "--extractor",
        encoder,
        "--eval-every",
        1,
        "--fid-every",
        3,
        "--keep-best",
        "val/fid",
    )
    succeed(train(digits, tmp_path, *scoring, "--tensorboard"))
    assert losses(tmp_path) == losses(model)
    scores = column(tmp_path, "val/fid")
    facts = run(
        "eval", tmp_path, "--data", digits, "--extractor", encoder, "--count", 12, "--checkpoint", "best", "--json"
    ).json()
    assert list(scores) == [3, 4] and facts["fid"] == pytest.approx(min(scores.values()), rel=1e-4)
    assert column(tmp_path, "val/protocol")[3] == facts["protocol"]


@pytest.mark.golden
@pytest.mark.parametrize(
    "name, source", [("dit_plain", "dit"), ("sit_plain", "sit"), ("dit_grouped", None), ("sit_grouped", None)]
)
def test_the_import_verb_reproduces_the_originals(shared, tmp_path, name, source):
    golden = shared / "golden" / "groupdiff"
    arrays = {key: torch.from_numpy(value) for key, value in np.load(golden / f"{name}.npz").items()}
    weights = load_file(golden / f"{name}.safetensors")
    stale = {key: torch.zeros_like(value) for key, value in weights.items()}
    torch.save(
        {"model": stale, "ema" if source else "model_ema": weights, "args": argparse.Namespace()}, tmp_path / "a.pt"
    )
    succeed(
        run(
            "import",
            tmp_path / "a.pt",
            "--out",
            tmp_path / "model",
            "--heads",
            4,
            *(("--source", source) if source else ()),
        )
    )
    network, (x, t, y) = rk.load(tmp_path / "model").denoiser, (arrays[key] for key in "xty")
    with torch.no_grad():
        if source is None:
            output, expected = network(x, t, y, arrays["slots_g4"].flatten(), 4), arrays["out_g4"]
        else:
            output = network(x, 1 - t if source == "sit" else t, y, torch.zeros_like(y))
            expected = -arrays["out"] if source == "sit" else arrays["out"]
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.golden
def test_an_imported_mar_samples(shared, tmp_path):
    succeed(run("import", shared / "golden" / "groupdiff" / "mar.safetensors", "--out", tmp_path, "--heads", 4))
    model = rk.load(tmp_path)
    assert model.predict("0", 2, sampling_steps=3).shape == (2, *model.denoiser.input_shape[1:], 3)


def test_a_pickled_payload_is_refused_and_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"ema": Payload()}, tmp_path / "trap.pt")
    refused(run("import", tmp_path / "trap.pt", "--out", tmp_path / "model"), "trap.pt")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "model").exists()


def test_a_plain_dit_becomes_a_grouped_one_on_other_classes(digits, autoencoder, tmp_path):
    torch.manual_seed(0)
    sizes = {"input_size": 8, "patch_size": 2, "channels": 4, "width": 32, "depth": 2, "heads": 2}
    plain = GroupDiT(**sizes, num_classes=5, num_slots=1, learn_variance=True).state_dict()
    weights = {key: value if key == "pos_embed" else torch.randn_like(value) / 10 for key, value in plain.items()}
    del weights["sample_embedder.embedding_table.weight"]
    torch.save(weights, tmp_path / "DiT-tiny.pt")
    (tmp_path / "classes.txt").write_text("\r\n".join(["cat", "2", "dog", "0", "emu", ""]), encoding="utf-16")
    importing = ("--heads", 2, "--tokenizer", autoencoder, "--classes", tmp_path / "classes.txt")
    succeed(run("import", tmp_path / "DiT-tiny.pt", "--out", tmp_path / "plain", *importing))

    tuning = (
        "train",
        "--data",
        digits,
        "--out",
        tmp_path / "run",
        "--init-from",
        tmp_path / "plain",
        "--image-size",
        16,
    )
    tuning += ("--batch-size", 8, "--sampling-steps", 2, "--device", "cpu")
    outcome = succeed(run(*tuning, "--steps", 0))
    assert "new classes start from the null class (1 of 3): '1'" in outcome.err and "slot table grew" in outcome.err
    before, after = (rk.load(tmp_path / name).denoiser for name in ("plain", "run"))
    x, t = torch.randn(4, 4, 8, 8), torch.full((4,), 500)
    expected = before(x, t, torch.tensor([3, 5, 1, 5]), torch.zeros(4, dtype=torch.long))
    torch.testing.assert_close(after(x, t, torch.arange(4), torch.arange(4)), expected)

    refused(run(*tuning, "--out", tmp_path / "other", "--width", 48), "plain", "width is 32, not 48")
    refused(run(*tuning, "--out", tmp_path / "other", "--heads", 4), "plain", "heads is 2, not 4")
    assert f"reads its autoencoder from {tmp_path / 'plain' / 'autoencoder'}; keep that folder" in outcome.err
    for file in ("config.json", "model.safetensors"):
        (tmp_path / "plain" / file).unlink()
    assert run(*tuning, "--steps", 2, "--json").json()["step"] == 2


def test_attention_across_a_group(model, tmp_path):
    succeed(run("predict", model, "--label", 1, "--count", 1, "--attention", 0, 1, "--out", tmp_path))
    assert np.array_equal(Image.open(tmp_path / "attention.png"), rk.load(model).attention("1", (0, 1)))
    refused(run("predict", model, "--attention", 0, 9, "--out", tmp_path), "no patch column 9")


@pytest.mark.slow
@pytest.mark.parametrize("space", ["pixels", "latents"])
def test_real_photos_with_dinov2_neighbours(unpacked, autoencoder, tmp_path, space):
    data, dino = unpacked("groupdiff/clothing"), "facebook/dinov2-small"
    flags = ("--data", data, "--features", dino, "--limit", 200, "--device", "cpu")
    flags += ("--tokenizer", autoencoder, "--image-size", 32) if space == "latents" else ()
    assert "neighbours" in run("prepare", *flags, "--json").json()["caches"]
    succeed(run("train", *flags, "--out", tmp_path / "run", "--steps", 60, "--log-every", 1))
    assert losses(tmp_path / "run")[60] < 0.9 * losses(tmp_path / "run")[1]
    facts = run("eval", tmp_path / "run", "--data", data, "--limit", 40, "--extractor", dino, "--json").json()
    assert facts["extractor"] == dino and facts["fid"] > 0
    succeed(run("predict", tmp_path / "run", "--label", "hat", "--count", 4, "--out", tmp_path / "out"))
    assert [Image.open(path).size for path in (tmp_path / "out").iterdir()] == [(32, 32)] * 4


@pytest.mark.slow
def test_dit_xl_takes_a_step_in_groups_of_four(tmp_path):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, **blocks).save_pretrained(tmp_path / "stride_8")
    settings = {"tokenizer": tmp_path / "stride_8", "groups_by": "class", "batch_size": 5, "val_share": 0}
    data = write_digits(tmp_path / "digits", 5, classes=1)

    def take_a_step():
        learn = rk.learner(
            "groupdiff", preset="dit-xl", data=data, grad_checkpointing=True, max_val_batches=0, **settings
        )
        assert learn.dls.one_batch().micro_batches[0]["groups"]["x"].shape == (4, 4, 32, 32)
        learn.fit(1)
        assert learn.recorder.losses[0] > 0.9 and learn.model.denoiser.final_layer.linear.weight.abs().max() > 0

    with job(take_a_step) as started:  # in a process of its own, since malloc keeps its gigabytes afterwards
        (outcome,) = started.finish(within=1200)
    assert outcome.status == 0, outcome.err


def test_features_in_bfloat16_have_a_cache_of_their_own(digits, encoder, tmp_path):
    def learner(bf16):
        settings = {"features": encoder, "features_bf16": bf16, "cache_dir": tmp_path, "device": "cpu"}
        return rk.learner("groupdiff", data=digits, **settings)

    exact, decided, rounded = (learner(bf16).recipe for bf16 in (False, None, True))
    assert decided.config.features_bf16 is False and decided.prepared.caches == exact.prepared.caches
    first, second = (np.load(one.prepared.caches["features"] / "features.npy") for one in (exact, rounded))
    assert 0 < np.abs(first - second).max() < 0.1 * np.abs(first).max()
