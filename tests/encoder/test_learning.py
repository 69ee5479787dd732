"""The presets at full length. Run with -rP to see the figures."""

import hashlib
import shutil
import time

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from support import cli, succeed

import researchkit as rk
from researchkit.encoder.config import EvalOptions
from researchkit.encoder.demo import DEMO, held_out_scores
from researchkit.encoder.recipe import Encoder
from researchkit.encoder.verbs.evaluate import evaluate

pytestmark = pytest.mark.slow

DINOV2 = "facebook/dinov2-small"


def test_unlabelled_fashion_mnist(unpacked, tmp_path):
    folder = unpacked("groupdiff/fashion_mnist")
    files = {split: sorted(folder.glob(f"{split}/*/*")) for split in ("train", "val")}
    (tmp_path / "photos").mkdir()
    for file in files["train"]:
        name = hashlib.md5(str(file.relative_to(folder)).encode()).hexdigest()
        shutil.copyfile(file, tmp_path / "photos" / f"{name}{file.suffix}")
    accuracy, started = {}, time.monotonic()
    for name, flags in {"untrained": ["--steps", 0], "trained": []}.items():
        succeed(
            cli(
                "encoder",
                "train",
                "--preset",
                "tiny",
                "--data",
                tmp_path / "photos",
                "--out",
                tmp_path / name,
                *flags,
            )
        )
        known, asked = (
            (rk.load(tmp_path / name).predict(own), [file.parent.name for file in own]) for own in files.values()
        )
        accuracy[name] = KNeighborsClassifier(5, metric="cosine").fit(*known).score(*asked)
    print(accuracy, f"{time.monotonic() - started:.0f} s")
    assert accuracy["trained"] >= max(0.79, accuracy["untrained"] + 0.05)


def test_scenes_through_the_codec(shared, tmp_path):
    data = ("--data", shared / "data/encoder/scenes")
    succeed(cli("encoder", "train", "--preset", "tiny", *data, "--out", tmp_path))
    print(scores := cli("encoder", "eval", tmp_path, *data, "--json").json())
    assert scores["knn_top1"] >= 0.85 and "codec patches" in scores["protocol"]


def test_codec_patches_beat_frames_on_brief_movements(tmp_path):
    scores = {
        name: held_out_scores(rk.learner(Encoder, out=tmp_path / name, **settings).run())["knn_top1"]
        for name, settings in DEMO.runs(tmp_path).items()
    }
    print(scores)
    assert scores["codec"] >= scores["frames"] + 0.2


@pytest.mark.parametrize("flags, least", [((), 0.82), (("--labels", "clusters"), 0.71)])
def test_dinov2_fine_tuned_on_clothing(flags, least, unpacked, tmp_path):
    data = ("--data", unpacked("groupdiff/clothing"), "--image-size", 98)
    started = time.monotonic()
    succeed(cli("encoder", "train", "--init-from", DINOV2, *data, *flags, "--seed", 3, "--out", tmp_path))
    seconds = time.monotonic() - started
    scores = [
        cli("encoder", "eval", model, *data, "--probe-epochs", 0, "--json").json() for model in (DINOV2, tmp_path)
    ]
    before, after = (one["knn_top1"] for one in scores)
    print(f"5-NN {before:.2f}, then {after:.2f} after {seconds:.0f} s")
    assert after >= least


def test_codec_patches_beat_frames_from_dinov2_too(tmp_path):
    scores = {}
    for name, demo in DEMO.runs(tmp_path).items():
        settings = {key: demo[key] for key in ("data", "num_frames", "codec_ratio", "frames_ratio")}
        started = time.monotonic()
        learn = rk.learner(Encoder, init_from=DINOV2, video_size=84, seed=3, out=tmp_path / name, **settings).run()
        options = EvalOptions(data=learn.config.data, probe_epochs=0)
        scores[name] = evaluate(learn.model.eval(), options, learn.world)["knn_top1"]
        print(f"{name}: 5-NN {scores[name]:.2f} after {time.monotonic() - started:.0f} s")
    assert scores["codec"] >= scores["frames"] + 0.2


def test_base_takes_a_step_on_an_image_and_a_clip(example, tmp_path):
    settings = {"batch_size": 2, "limit": 2, "codec_ratio": 1, "frames_ratio": 0, "max_val_batches": 0}
    learn = rk.learner("encoder", preset="base", data=example.data, **settings)
    before = [parameter.detach().clone() for parameter in learn.wrapper.parameters()]
    assert learn.dls.train.one_batch().micro_batches[0]["videos/codec"]["patches"].shape == (1, 2048, 3, 14, 14)
    learn.fit(1)
    assert learn.step == 1 and all(parameter.isfinite().all() for parameter in learn.wrapper.parameters())
    assert not any(torch.equal(*pair) for pair in zip(before, learn.wrapper.parameters(), strict=True))
