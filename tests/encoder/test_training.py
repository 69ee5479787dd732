"""Runs with several heads, on several processes, and with each option."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from support import assert_agree, cli, column, losses, spawn, succeed

import researchkit as rk
from researchkit.encoder.original.weights import read_centres


def learner(small, example, **settings):
    return rk.learner("encoder", config=small[1], **{"data": example.data} | settings)


@pytest.mark.slow
def test_a_checkpoint_from_two_processes_resumes_on_one_and_on_three(small, example, tmp_path):
    """With micro-batches of two, some processes hold no row of one set; three cannot share two classes evenly."""
    entries = [
        {
            "name": "photos",
            "data": str(example.data),
            "kind": "image",
            "batch_size": 2,
            "labels": "clusters",
            "classes": 2,
        },
        {"name": "clips", "data": str(example.data), "kind": "video", "batch_size": 5, "loss_weight": 0.5},
    ]
    settings = yaml.safe_load(small[1].read_text()) | {"datasets": entries, "batch_size": 7, "clip_norm": 0.1}
    settings |= {"schedule_steps": 12, "eval_every": 6, "micro_batch_size": 2, "frame_counts": [2, 1, 4]}
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))

    def train(out, steps, processes):
        arguments = ("encoder", "train", "--config", config, "--out", tmp_path / out, "--steps", steps)
        succeed(spawn(*arguments, processes=processes) if processes > 1 else cli(*arguments))
        return tmp_path / out

    whole, half = train("whole", 12, 1), train("half", 6, 2)
    for processes in (1, 3):
        shutil.copytree(half, tmp_path / f"on{processes}")
        resumed = train(f"on{processes}", 12, processes)
        for key in ("loss", "photos/loss", "clips/loss", "grad_norm", "val/loss"):
            assert_agree(resumed, whole, key)
        ours, theirs = (read_centres(run, "clips", (4, 32), range(4)) for run in (resumed, whole))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    for step, loss in losses(whole).items():
        assert loss == pytest.approx(column(whole, "photos/loss")[step] + 0.5 * column(whole, "clips/loss")[step])


@pytest.mark.slow
def test_the_other_verbs_and_a_frozen_backbone_on_two_processes(small, example, trained, tmp_path):
    def commands(out):
        data = ("--data", example.data)
        return [
            ["prepare", *small, *data, "--labels", "clusters", "--cache-dir", out / "cache"],
            ["train", *small, *data, "--out", out / "frozen", "--freeze-backbone", "--micro-batch-size", 3],
            ["train", *small, *data, "--out", out / "reference", "--head", "reference", "--sample-rate", 1],
            ["predict", trained, example.data, "--out", out / "all.npy", "--batch-size", 5],
            ["eval", trained, *data, "--probe-epochs", 5, "--per-sample", out / "answers.csv"],
        ]

    for command in commands(tmp_path / "one"):
        succeed(cli("encoder", *command))
    listed = json.dumps([["encoder", *map(str, command)] for command in commands(tmp_path / "two")])
    succeed(spawn(listed, script=Path(__file__).with_name("run_commands.py"), processes=2))
    one, two = tmp_path / "one", tmp_path / "two"
    for run in ("frozen", "reference"):
        assert_agree(two / run, one / run)
    np.testing.assert_allclose(np.load(two / "all.npy"), np.load(one / "all.npy"), atol=1e-5)
    assert (two / "answers.csv").read_text() == (one / "answers.csv").read_text()
    labels = [
        {path.parent.name: path.read_bytes() for path in out.glob("cache/nearest*/*.npy")} for out in (one, two)
    ]
    assert labels[0] == labels[1] != {}
    untrained = learner(small, example).model.state_dict()
    torch.testing.assert_close(rk.load(two / "frozen").state_dict(), untrained, rtol=0, atol=0)


def test_a_step_changes_only_active_centres(small, tmp_path):
    learn = rk.learner(
        "encoder", config=small[1], synthetic="image", out=tmp_path, steps=1, batch_size=4, sample_rate=0.1
    )
    weight = learn.wrapper.heads["images_head"].weight
    before, labels = weight.detach().clone(), learn.dls.train.one_batch().micro_batches[0]["images"]["labels"]
    learn.run()
    changed = (weight != before).any(1)
    assert changed[labels].all() and 100 < changed.sum() < 180
    assert torch.equal(learn.optimizer.state[weight]["step"], changed.float())


def test_each_set_has_its_own_settings(small, example, trained, tmp_path):
    own = {"margin": 0.4, "filter": 0.5, "sample_rate": 0.2, "head_lr_scale": 0, "centres": trained}
    entries = [{"name": "videos", "kind": "video", "data": example.data, "batch_size": 7, **own}]
    entries += [{"name": "keys", "kind": "ocr", "data": example.data}]
    learn = rk.learner("encoder", config=small[1], datasets=entries, out=tmp_path).run()
    videos, other = learn.wrapper.tasks.values()
    assert (videos.head.margin.size, videos.head.margin.filter, videos.sample_rate) == (0.4, 0.5, 0.2)
    assert (other.head.margin.size, other.sample_rate, len(learn.dls.train_ds.sampler(0)["keys"].indices)) == (
        0.1,
        0.5,
        3,
    )
    assert torch.equal(videos.head.weight, read_centres(trained, "videos", (4, 32), range(4)))
    assert "already finished" in succeed(cli("encoder", "train", "--config", tmp_path / "config.yaml")).out
    entries[0]["margin"] = 0.3
    with pytest.raises(rk.UserError, match="margin of videos"):
        rk.learner("encoder", config=small[1], datasets=entries, out=tmp_path)


def test_the_batch_is_the_sum_of_the_sets(example):
    entries = [{"name": kind, "kind": kind, "data": example.data, "batch_size": 3} for kind in ("image", "video")]
    settings = {key: value for key, value in example.settings.items() if key != "batch_size"} | {
        "datasets": entries
    }
    assert rk.learner("encoder", **settings, samples=60).total_steps == 10
    with pytest.raises(rk.UserError, match="a batch of 8 does not fit"):
        rk.learner("encoder", **settings, batch_size=8)


@pytest.mark.parametrize(
    "settings, modes",
    [
        ({"batch_size": 1}, {"codec", "frames", "collage"}),
        ({"batch_size": 1, "codec_ratio": 0.5, "frames_ratio": 0.5}, {"codec", "frames"}),
        ({"batch_size": 2, "codec_ratio": 0, "frames_ratio": 0, "grey": True}, {"collage"}),
        (
            {"tokens": 5, "frame_counts": [1, 4], "margin_kind": "arcface", "optimizer": "sgd"},
            {"codec", "frames", "collage"},
        ),
    ],
)
def test_any_ratio_trains_at_any_batch_size(small, example, tmp_path, settings, modes):
    learn = learner(small, example, kind="video", steps=20, out=tmp_path, **settings).run()
    assert {part for step in range(20) for part in learn.dls.train_ds.sampler(step)} == {
        f"videos/{mode}" for mode in modes
    }
    assert np.isfinite(list(losses(tmp_path).values())).all() and len(losses(tmp_path)) == 20


def test_more_frames_mean_fewer_clips(small, example):
    loader = learner(small, example, kind="video", frame_counts=[1, 2, 4]).dls.train
    for step, (rows, tokens) in enumerate([(20, 4), (10, 8), (5, 16), (20, 4)]):
        parts = loader.one_batch(step).micro_batches[0].values()
        assert sum(len(part["patches"]) for part in parts) == rows
        assert {part["patches"].shape[1] for part in parts} == {tokens}


def test_a_second_stage_starts_from_the_first(example, trained, tmp_path):
    flags = ("--init-from", trained, "--image-size", 28, 42, "--num-frames", 2, "--steps", 0)
    succeed(cli("encoder", "train", "--data", example.data, "--kind", "image", "--out", tmp_path, *flags))
    torch.testing.assert_close(
        *(load_file(run / "model/model.safetensors") for run in (tmp_path, trained)), rtol=0, atol=0
    )


def test_own_network_loss_and_data(small, tmp_path):
    class MeanColour(torch.nn.Linear):
        def forward(self, patches, positions):
            return super().forward(patches.mean(1))

    items = [(np.full((20, 20, 3), 250 * (n % 2), np.uint8), n % 2) for n in range(40)]
    parts = {"model": MeanColour(147, 32), "loss": lambda targets, negatives: (negatives - targets + 1).relu()}
    learn = rk.learner("encoder", config=small[1], dataset=items, out=tmp_path, steps=10, **parts).run()
    assert losses(tmp_path)[1] > losses(tmp_path)[10] == 0 and learn.predict(items[0][0]).shape == (1, 32)


def test_a_transform_may_resize_images_and_move_only_clips_without_codec_input(example, small):
    def first_batch(**settings):
        learn = rk.learner("encoder", config=small[1], data=example.data, **settings)
        return learn.dls.train.one_batch().micro_batches[0]

    def mirrored(pixels):
        return pixels.flip(-1)

    with pytest.raises(rk.UserError, match="patches that the codec chose"):
        first_batch(transform=mirrored)
    frames = {"codec_ratio": 0, "frames_ratio": 1}
    plain, turned = (first_batch(**frames, transform=one)["videos/frames"]["patches"] for one in (None, mirrored))
    assert torch.equal(turned.unflatten(1, (-1, 2)).flip(2, -1).flatten(1, 2), plain)  # two patches to a row
    corner = first_batch(transform=lambda pixels: pixels[:, :1, :1] if pixels.ndim == 3 else pixels)
    assert not corner["images"]["patches"].float().std((1, 3, 4)).any()
