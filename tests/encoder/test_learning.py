"""The presets at full length. Run with -rP to see the figures."""

import hashlib
import shutil
import time

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from support import cli, succeed

import researchkit as rk
from researchkit.encoder.demo import DEMO, held_out_scores
from researchkit.encoder.recipe import Encoder

pytestmark = pytest.mark.slow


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


def test_base_takes_a_step_on_an_image_and_a_clip(example, tmp_path):
    settings = {"batch_size": 2, "limit": 2, "codec_ratio": 1, "frames_ratio": 0, "max_val_batches": 0}
    learn = rk.learner("encoder", preset="base", data=example.data, **settings)
    before = [parameter.detach().clone() for parameter in learn.wrapper.parameters()]
    assert learn.dls.train.one_batch().micro_batches[0]["videos/codec"]["patches"].shape == (1, 2048, 3, 14, 14)
    learn.fit(1)
    assert learn.step == 1 and all(parameter.isfinite().all() for parameter in learn.wrapper.parameters())
    assert not any(torch.equal(*pair) for pair in zip(before, learn.wrapper.parameters(), strict=True))
