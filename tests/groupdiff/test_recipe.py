"""GroupDiff as its users meet it."""

import csv
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from support import (
    assert_agree,
    assert_identical,
    cli,
    column,
    contents,
    losses,
    records,
    spawn,
    succeed,
    train_small_groupdiff,
)
from support import train_small_groupdiff as train
from torch import nn

import researchkit as rk
from researchkit.core.config import resolve_config
from researchkit.engine.runtime.distributed import World
from researchkit.groupdiff.config import PRESETS, GroupDiffConfig
from researchkit.groupdiff.data.groups import ByClass, EpochPlan
from researchkit.groupdiff.demo import judge, write_digits
from researchkit.groupdiff.metrics import Extractor
from researchkit.groupdiff.original.weights import describe
from researchkit.groupdiff.recipe import GroupDiff
from researchkit.media.images import center_crop, read_image


def pictures(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.iterdir())])


@pytest.fixture(scope="module")
def run(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    succeed(train(digits, folder))
    return folder


@given(
    st.integers(1, 150),
    st.integers(1, 12),
    st.integers(2, 5),
    st.integers(1, 4),
    st.integers(0, 9),
    st.integers(0, 99),
)
def test_every_epoch_plan_keeps_its_promises(samples, classes, size, groups, singles, epoch):
    labels, batch_size = np.random.default_rng(epoch).integers(classes, size=samples), groups * size + singles
    plan = EpochPlan(samples, batch_size, size, groups, 0, [ByClass(labels)])
    grouped, single = plan.epoch(epoch)
    assert grouped.shape == (plan.steps_per_epoch, groups * size) and single.shape == (
        plan.steps_per_epoch,
        singles,
    )
    if samples >= batch_size:
        assert len({*grouped.ravel(), *single.ravel()}) == plan.steps_per_epoch * batch_size
        pure = sum(len(set(labels[group])) == 1 for group in grouped.reshape(-1, size))
        assert pure >= min(grouped.size // size, (np.bincount(labels) // size).sum())


def test_every_image_is_as_likely_to_be_grouped():
    plan = EpochPlan(40, 20, 4, 1, 0, [ByClass(np.arange(40) // 20)])
    times = np.bincount(np.concatenate([plan.epoch(epoch)[0].ravel() for epoch in range(1000)]))
    assert np.abs(times - 200).max() < 50


@pytest.mark.parametrize(
    "preset, parameters",
    [("dit-base", 130_318_880), ("dit-large", 457_844_768), ("dit-xl", 674_839_328), ("dit-huge", 950_929_952)]
    + [("sit-small", 39_261_200), ("sit-base", 130_306_576), ("sit-large", 457_828_368), ("sit-xl", 674_820_880)]
    + [("mar-base", 207_924_768), ("mar-large", 478_326_304), ("mar-huge", 942_403_104)],
)
def test_presets_have_the_published_sizes(preset, parameters):
    config = resolve_config(GroupDiffConfig, PRESETS, None, {"preset": preset})
    description = describe(config, [str(label) for label in range(1000)], (4, 32, 32), {})
    with torch.device("meta"):
        model = GroupDiff.build_model(description)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


def rows_of(learn, part, key, steps=150):
    batches = (learn.dls.train.one_batch(step).micro_batches[0] for step in range(steps))
    return torch.cat([batch[part][key] for batch in batches])


def test_variant_f_drops_labels_by_group_and_keeps_times_close(digits):
    learn = rk.learner("groupdiff", data=digits, variant="f", arch="dit", time_offset=0.1, batch_size=16)
    null, times = rows_of(learn, "groups", "y").view(-1, 4) == 3, rows_of(learn, "groups", "t").view(-1, 4)
    assert torch.equal(null.all(1), null.any(1)) and 0.06 < null.float().mean() < 0.14
    assert 150 < (times.amax(1) - times.amin(1)).max() <= 200


def test_a_plain_model_still_trains_its_null_label(digits):
    learn = rk.learner("groupdiff", data=digits, group_size=1, batch_size=8)
    assert 0.07 < (rows_of(learn, "singles", "y") == 3).float().mean() < 0.13


def test_flips_are_drawn_in_training_only(digits):
    plain, flipping = (rk.learner("groupdiff", data=digits, flip=flip) for flip in (False, True))
    before, after = (rows_of(learn, "singles", "x", 10) for learn in (plain, flipping))
    same, mirrored = ((after == other).flatten(1).all(1) for other in (before, before.flip(-1)))
    assert (same | mirrored).all() and 0.4 < mirrored.float().mean() < 0.6
    assert flipping.validate() == plain.validate()


def test_decay_spares_vectors_and_embeddings(digits):
    learn = rk.learner("groupdiff", data=digits, depth=1)
    decayed = {id(p) for group in learn.optimizer.param_groups if group["weight_decay"] for p in group["params"]}
    names = {name.removeprefix("denoiser.") for name, p in learn.model.named_parameters() if id(p) in decayed}
    layers = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2", "adaLN_modulation.1"]
    expected = [f"blocks.0.{layer}" for layer in layers] + ["final_layer.adaLN_modulation.1", "final_layer.linear"]
    assert names == {f"{name}.weight" for name in expected}


@pytest.mark.parametrize(
    "flags, methods",
    [
        (["--arch", "dit"], ["ddpm", "ddim"]),
        (["--arch", "dit", "--noise-schedule", "cosine", "--variant", "f", "--time-offset", 0.1], ["ddpm"]),
        (["--variant", "f", "--groups-by", "random", "--qk-norm"], ["sde", "sde-reference", "euler", "heun"]),
        (["--group-size", 1, "--channels", 3], ["euler"]),
    ],
)
def test_each_kind_of_model_trains_alike_in_micro_batches_and_samples(digits, tmp_path, flags, methods):
    succeed(train(digits, tmp_path / "whole", *flags, "--lr", 0.2))
    succeed(train(digits, tmp_path / "pieces", *flags, "--lr", 0.2, "--micro-batch-size", 5))
    for key in ("loss", "val/loss"):
        assert_agree(tmp_path / "pieces", tmp_path / "whole", key)
    assert ("vb" in records(tmp_path / "whole")[0]) == ("dit" in flags)
    model = rk.load(tmp_path / "whole")
    drawn = [model.predict("0", 5, sampling_method=method) for method in methods]
    assert drawn[0].shape == (5, 8, 8, 3 if "--channels" in flags else 1)
    assert len({images.tobytes() for images in drawn}) == len(methods)


def test_predict_writes_what_the_model_draws(run, tmp_path):
    succeed(cli("groupdiff", "predict", run, "--label", 2, "--count", 7, "--seed", 5, "--out", tmp_path))
    model = rk.load(run)
    assert np.array_equal(pictures(tmp_path), model.predict("2", 7, seed=5)[..., 0])
    for change in [
        {"seed": 6},
        {"guidance": 4},
        {"uncond_group_size": 1},
        {"cond_group_size": 4},
        {"guidance_low": 0.5},
    ]:
        assert not np.array_equal(pictures(tmp_path), model.predict("2", 7, **{"seed": 5} | change)[..., 0]), change
    succeed(cli("groupdiff", "predict", run, "--label", 1, "--count", 2, "--seed", 5, "--out", tmp_path))
    assert len(pictures(tmp_path)) == 9


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--label", "nine"], "unknown class 'nine'; choose from: 0, 1, 2"),
        (["--count", 0], "count cannot be 0"),
        (["--sampling-method", "ddim"], "does not suit a flow model"),
        (["--uncond-group-size", 8], "groups of at most 4"),
        (["--checkpoint", 3], "no checkpoint of step 3"),
    ],
)
def test_bad_predictions(run, tmp_path, flags, expected):
    outcome = cli("groupdiff", "predict", run, "--out", tmp_path / "out", *flags)
    assert outcome.status == 2 and expected in outcome.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--batch-size", 4], "raise --batch-size to 8"),
        (["--variant", "f", "--batch-size", 10], "multiple of 4"),
        (["--image-size", 10], "multiple of the patch size"),
        (["--heads", 5], "number of heads"),
        (["--sampling-method", "ddpm"], "does not suit a flow model"),
    ],
)
def test_bad_training(digits, tmp_path, flags, expected):
    outcome = train(digits, tmp_path / "run", *flags)
    assert outcome.status == 2 and expected in outcome.err and not (tmp_path / "run").exists()


def test_three_images_of_one_class_with_an_odd_name(digits, tmp_path):
    folder = tmp_path / "-Café $1$ <b>"
    folder.mkdir()
    for path in sorted((digits / "0").iterdir())[:3]:
        shutil.copy(path, folder)
    succeed(train(folder, tmp_path / "run"))
    succeed(
        cli(
            "groupdiff",
            "predict",
            tmp_path / "run",
            f"--label={folder.name}",
            "--count",
            3,
            "--out",
            tmp_path / "out",
        )
    )
    assert len(pictures(tmp_path / "out")) == 3


def test_litter_changes_nothing(digits, run, tmp_path):
    data = shutil.copytree(digits, tmp_path / "wrapping" / "digits")
    for litter in (".DS_Store", "0/._0000.png", "1/Thumbs.db", "__MACOSX/0/a.png", "2/.ipynb_checkpoints/a.png"):
        (data / litter).parent.mkdir(parents=True, exist_ok=True)
        (data / litter).write_bytes(b"litter")
    succeed(train(data.parent, tmp_path / "run"))
    assert_identical(tmp_path / "run", run)


def test_an_unreadable_image_is_skipped_logged_and_counted(digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    (data / "1" / "broken.jpg").write_bytes(b"\xff\xd8 cut short")
    (data / "2" / "empty.png").touch()
    for steps in (14, 21):
        succeed(train(data, tmp_path / "run", steps=steps))
    log = (tmp_path / "run" / "log.txt").read_text()
    assert log.count("broken.jpg") == log.count("empty.png: the file is empty") == 1
    assert column(tmp_path / "run", "skipped")[21] == 2 and column(tmp_path / "run", "samples_seen")[21] < 21 * 12
    facts = cli("groupdiff", "inspect", "--data", data, "--json").json()
    assert facts["samples"] == 90 and facts["classes"].keys() == {"0", "1", "2"}
    assert sorted(entry["path"] for entry in facts["skipped"]) == [
        str(data / "1/broken.jpg"),
        str(data / "2/empty.png"),
    ]


@pytest.mark.parametrize("every", [1, 2, 7])
def test_too_many_unreadable_images_stop_the_run_with_the_list(digits, tmp_path, every):
    data = shutil.copytree(digits, tmp_path / "data")
    broken = sorted(data.glob("*/*.png"))[::every]
    for path in broken:
        path.write_bytes(b"not a picture")
    outcome = train(data, tmp_path / "run", steps=50)
    listed = outcome.err.partition("too many unreadable files")[2]
    assert outcome.status == 2 and sum(str(path) in listed for path in broken) > 10
    assert cli("groupdiff", "inspect", "--data", data, "--json").json()["samples"] == 90 - len(broken)


def test_a_users_dataset_model_and_loss(tmp_path):
    class Shapes(torch.utils.data.Dataset):
        classes, targets = ["dark", "light"], [0, 1] * 20

        def __len__(self):
            return 40

        def __getitem__(self, index):
            return torch.rand(1, 8, 8) + self.targets[index] - 1, self.targets[index]

    class Linear(nn.Conv2d):
        def forward(self, x, t, y, slots, groups):
            return super().forward(x)

    def absolute(output, x0, x_t, t, noise):
        return {"mae": (output - (noise - x0)).abs().mean((1, 2, 3))}

    for name, workers in [("a", 0), ("b", 2)]:
        torch.manual_seed(0)
        parts = {"dataset": {"train": Shapes(), "val": Shapes()}, "model": Linear(1, 1, 1), "loss": absolute}
        rk.learner(
            "groupdiff", out=tmp_path / name, steps=6, log_every=1, workers=workers, device="cpu", **parts
        ).run()
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert column(tmp_path / "a", "mae") == losses(tmp_path / "a")
    assert "class Shapes" in "".join(text.decode() for text in contents(tmp_path / "a" / "code").values())
    with pytest.raises(rk.UserError, match="trained with your .*Linear"):
        rk.load(tmp_path / "a")
    assert rk.load(tmp_path / "a", model=Linear(1, 1, 1)).predict("light", 2).shape == (2, 8, 8, 1)


def test_a_users_dataset_is_surveyed_like_a_folder(tmp_path):
    class Photos(list):
        def __getitem__(self, index):
            if index == 5:
                raise OSError("cannot identify image file")
            return super().__getitem__(index)

    photos = Photos([(Image.new("L", (8, 8)), 0)] + [(Image.new("RGB", (8, 8), "red"), 1)] * 31)
    terms = {"loss": lambda output, *_: {"loss": output.flatten(1).mean(1), "one": torch.ones(len(output))}}
    learn = rk.learner(
        "groupdiff", dataset={"train": photos, "valid": photos}, out=tmp_path, steps=1, lr=0, device="cpu", **terms
    ).run()
    assert (learn.config.channels, learn.skipped.count, learn.scores["val/loss"]) == (3, 2, 1)
    for items, expected in [
        ([(np.full((1, 8, 8), 255.0), 0)], "scale floats"),
        ([(photos[0][0], "cat")], "whole numbers"),
    ]:
        with pytest.raises(rk.UserError, match=expected):
            rk.learner("groupdiff", dataset=items)


def test_broken_validation_data_is_found_before_training(digits, tmp_path):
    val = shutil.copytree(digits, tmp_path / "val")
    for path in sorted(val.glob("*/*.png"))[::2]:
        path.write_bytes(b"not a picture")
    outcome = train(digits, tmp_path / "run", "--val-data", val)
    assert outcome.status == 2 and "too many unreadable" in outcome.err and not (tmp_path / "run").exists()


def test_awkward_images_train(shared, tmp_path):
    awkward = shared / "data" / "groupdiff" / "awkward"
    succeed(train(awkward, tmp_path, steps=2))
    assert column(tmp_path, "skipped")[2] == 0
    assert cli("groupdiff", "inspect", "--data", awkward, "--json").json()["samples"] == len(
        list(awkward.iterdir())
    )


@pytest.mark.slow
def test_real_photos_agree_across_processes_workers_and_micro_batches(unpacked, tmp_path):
    base = ("groupdiff", "train", "--preset", "tiny", "--data", unpacked("groupdiff/clothing"), "--device", "cpu")
    base += ("--steps", 20, "--log-every", 1)
    succeed(cli(*base, "--out", tmp_path / "one"))
    for name, flags in {"two": (), "workers": ("--workers", 2), "halves": ("--micro-batch-size", 8)}.items():
        succeed(spawn(*base, "--out", tmp_path / name, *flags, processes=2))
        for key in ("loss", "val/loss"):
            assert_agree(tmp_path / name, tmp_path / "one", key)


@pytest.mark.slow
def test_tiny_learns_fashion_mnist(unpacked, tmp_path):
    data = unpacked("groupdiff/fashion_mnist")
    succeed(cli("groupdiff", "train", "--preset", "tiny", "--data", data, "--out", tmp_path / "run"))
    classes = sorted(path.name for path in (data / "train").iterdir())
    for name in classes:
        succeed(
            cli("groupdiff", "predict", tmp_path / "run", "--label", name, "--count", 50, "--out", tmp_path / name)
        )
    real, drawn = ([pictures(root / name) for name in classes] for root in (data / "train", tmp_path))
    real_labels, labels = (np.repeat(range(len(classes)), [len(one) for one in both]) for both in (real, drawn))
    agreement, spread = judge(np.concatenate(real), real_labels, np.concatenate(drawn), labels)
    seconds = max(column(tmp_path / "run", "elapsed").values())
    print(f"trained for {seconds:.0f} s; agreement {agreement:.3f}, spread {spread:.3f}")
    assert agreement >= 0.75 and 0.7 <= spread <= 1.3


@pytest.mark.slow
def test_small_draws_new_clothes_of_the_class_asked_for(unpacked, tmp_path):
    data, run, drawn, table = (
        unpacked("groupdiff/clothing"),
        *(tmp_path / name for name in ("run", "a.npz", "a.csv")),
    )
    succeed(cli("groupdiff", "train", "--preset", "small", "--data", data, "--out", run, "--seed", 3))
    flags = ["--extractor", "dinov2-s", "--count", 200, "--seed", 7, "--save-samples", drawn, "--per-sample", table]
    scores = cli("groupdiff", "eval", run, "--data", data, *flags, "--json").json()
    caches = cli("groupdiff", "prepare", "--preset", "small", "--data", data, "--json").json()["caches"]
    train, val = (sorted(data.glob(f"{split}/*/*")) for split in ("train", "val"))
    classifier = make_pipeline(Normalizer(), LogisticRegression(C=2000, max_iter=2000))
    classifier.fit(np.load(f"{caches['features']}/features.npy"), [file.parent.name for file in train])
    extractor = Extractor("dinov2-s", World())
    photos = np.stack([np.asarray(center_crop(read_image(file), 96)) for file in val])
    real = classifier.score(extractor(photos)["features"], [file.parent.name for file in val])
    asked = [row["class"] for row in csv.DictReader(table.read_text("utf-8-sig").splitlines())]
    agreement = classifier.score(extractor(np.load(drawn)["arr_0"])["features"], asked)
    print(f"agreement {agreement:.3f}; of real photos {real:.2f}", scores)
    assert real >= 0.8 and agreement >= 0.6 and scores["near_copies"] < 0.1


def test_a_finished_run_refuses_a_sampling_flag_that_it_cannot_store(tmp_path):
    data, run = write_digits(tmp_path / "data", 60, classes=3), tmp_path / "run"
    for _ in range(2):
        succeed(train_small_groupdiff(data, run, "--guidance", 2, steps=1))
    assert "--guidance would have no effect" in train_small_groupdiff(data, run, "--guidance", 5, steps=1).err
    succeed(train_small_groupdiff(data, run, "--guidance", 5, steps=2))
    assert rk.load(run).settings()["guidance"] == 5
