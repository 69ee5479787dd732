"""The sample index and the training record, against plain comparisons of whole files."""

import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import cli, succeed

import researchkit as rk
from researchkit.core.errors import UserError
from researchkit.encoder.config import EncoderConfig
from researchkit.encoder.data.index import find_sets
from researchkit.engine.runs.trained import TrainingRecord
from researchkit.engine.runtime.distributed import World
from researchkit.engine.verbs.evaluate import eval_rows
from researchkit.grasp.config import GraspConfig
from researchkit.grasp.data.index import index_of as grasp_index
from researchkit.grasp.data.index import open_labels, training_data
from researchkit.media.file_lists import FileList
from researchkit.media.fingerprints import Contents, first_copies
from researchkit.media.images import read_image
from researchkit.media.index import TEST, TRAIN, VAL, SampleIndex, split
from researchkit.media.shards import write_shard
from researchkit.views.config import ViewsConfig
from researchkit.views.data.index import open_data
from researchkit.views.discs import write_discs


def data_of(number):
    """Half of these have one size, and differ only where no excerpt looks."""
    return bytes(5000) + bytes([number]) + bytes(20_000) if number % 2 else b"photo %d" % number


def index_of(samples):
    names, numbers, splits = zip(*samples, strict=True)
    contents = Contents.of([data_of(number) for number in numbers])
    return SampleIndex.of(names.__getitem__, names.__getitem__, np.array(splits), contents), np.array(numbers)


named = st.sampled_from([TRAIN] * 6 + [VAL, TEST])
samples = st.lists(st.tuples(st.text(max_size=4), st.integers(0, 30), named), min_size=1, max_size=40)


@given(samples, st.floats(0, 0.9))
def test_no_bytes_lie_on_both_sides_and_only_leaks_are_lost(samples, share):
    index, numbers = index_of(samples)
    splits = split(index, share)
    held = {*numbers[splits.rows["val"]], *numbers[splits.rows["test"]]}
    assert not held & set(numbers[splits.rows["train"]]) and set(numbers[splits.leaks]) <= held
    assert sorted(np.concatenate([*splits.rows.values(), splits.leaks])) == list(range(len(samples)))
    assert len(set(splits.groups)) == len(set(numbers))


@given(samples, samples, st.sampled_from(["val", "test"]), st.booleans())
def test_a_score_has_no_trained_sample_or_is_called_a_training_score(before, after, name, whole):
    (index, numbers), (other, others) = index_of(before), index_of(after)
    run = split(index, 0.3)
    model, trained = (
        SimpleNamespace(training_record=TrainingRecord().after_training(run)),
        numbers[run.rows["train"]],
    )
    try:
        chosen = eval_rows(split(other, 0.3), name, model, SimpleNamespace(data=["data"]), whole)
    except UserError as error:
        assert f"has no {name} samples" in str(error)
        return
    if chosen.split == name:
        assert not np.isin(others[chosen.rows], trained).any()
    else:
        assert chosen.split == "train" and "training scores" in chosen.notes[0]


def test_only_files_of_equal_size_are_opened_and_many_are_read_once(tmp_path, monkeypatch):
    rows = []
    for number in range(2600):
        (path := tmp_path / str(number)).write_bytes(
            b"x" * (9 + number) if number < 300 else b"%08d" % min(number, 2598)
        )
        rows.append((path.name, str(path), path.stat().st_size, 0))
    opened, real = [], os.open
    monkeypatch.setattr(
        os, "open", lambda path, *rest, **more: opened.append(Path(path)) or real(path, *rest, **more)
    )
    monkeypatch.setattr("researchkit.media.fingerprints._WORTH_CACHING", 0)  # as on a slow disk
    monkeypatch.setattr("researchkit.media.fingerprints._STAMPING", 0)
    monkeypatch.setattr("researchkit.media.fingerprints._WORTH_THREADS", 0)
    for most in (2300, 64 + 2):
        opened.clear()
        contents = pickle.loads(pickle.dumps(Contents.of_files(FileList.of(rows))))
        assert first_copies(contents, np.arange(2600)).tolist() == [*range(2599), 2598]
        numbers = {int(path.name) for path in opened if path.parent == tmp_path}
        assert min(numbers) >= 300 and len(numbers) <= most


def test_a_photo_is_known_in_a_shard_and_in_another_data_set(tmp_path):
    for number in range(12):
        (tmp_path / "loose" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(tmp_path / "loose" / "ab"[number % 2] / f"{number}.png")
    photos = sorted((tmp_path / "loose").glob("*/*"))
    members = [{"png": path.read_bytes(), "cls": b"%d" % (number % 2)} for number, path in enumerate(photos)]
    write_shard(tmp_path / "train-000.tar", ((str(number), one) for number, one in enumerate(members[:8])))
    write_shard(tmp_path / "val-000.tar", ((str(number), one) for number, one in enumerate(members[8:])))
    loose, packed = find_sets(EncoderConfig(data=(tmp_path / "loose", tmp_path / "*.tar"), val_share=0.9), World())
    assert [loose.splits["train"].where(row) for row in range(len(loose.splits["train"]))] == [
        *map(str, photos[:8])
    ]
    assert (len(packed.splits["train"]), len(packed.splits["val"])) == (8, 4)


def test_grasp_shards_of_other_photos_under_the_same_names_are_told_apart(tmp_path):
    for name, shade in {"known": 0, "fresh": 200}.items():
        (tmp_path / name).mkdir()
        for number in range(4):
            Image.new("RGB", (16, 16), (number, shade, 0)).save(tmp_path / name / f"{number}.bmp")
        rows = "".join(f"{number}.bmp,the block,8,8,6,3,0\n" for number in range(4))
        (tmp_path / name / "grasps.csv").write_text(f"image,text,x,y,width,height,angle\n{rows}")
        succeed(cli("grasp", "prepare", "--data", tmp_path / name, "--out", tmp_path / f"{name} shards"))
    config = GraspConfig(val_share=0)
    both = training_data(open_labels([tmp_path / "*shards"], config), None, config).sample_splits
    record = TrainingRecord().after_training(both)
    for name in ("known", "fresh"):
        assert record.trained(grasp_index(open_labels([tmp_path / name], config), config), np.arange(4)).all()


def test_scenes_are_copies_by_two_frames_and_not_by_a_black_one(tmp_path):
    discs = write_discs(tmp_path / "discs", 8, frames=7, side=8)
    for scene in discs.glob("0*"):
        for frame in "01":
            Image.new("RGB", (8, 8)).save(scene / f"{frame}.png")
    (discs / "00007").rename(discs / "trimmed")
    for frame in "23":
        (discs / "trimmed" / f"frame {frame}.png").write_bytes((discs / "00003" / f"{frame}.png").read_bytes())
    splits = open_data(ViewsConfig(data=(discs,), num_frames=2), World()).sample_splits
    assert splits.duplicates() == [(str(discs / "trimmed"), str(discs / "00003"))]


def test_a_run_does_not_resume_on_any_edited_file(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(600):
        Image.new("RGB", (8, 8), (number % 256, number // 256, 0)).save(data / f"{number:03}.bmp")
    settings = {"data": data, "out": tmp_path / "run", "steps": 0, "eval_every": 0, "val_share": 0, "depth": 1}
    before = rk.learner("groupdiff", **settings).run().identity
    Image.new("RGB", (8, 8), "white").save(data / "001.bmp")
    assert rk.learner("groupdiff", **settings | {"out": tmp_path / "other", "seed": 1}).run().identity == before
    assert len(rk.compare(tmp_path / "run", tmp_path / "other")) == 2
    with pytest.raises(UserError, match="the train data differs in the bytes of its files"):
        rk.learner("groupdiff", **settings)


HEIC = Path(__file__).with_name(
    "turned.heic"
)  # stored with red on the left, and tagged to turn a quarter clockwise


def test_heic_is_read_upright():
    pixels = np.asarray(read_image(HEIC)).astype(int)
    assert pixels.shape == (96, 64, 3)
    np.testing.assert_allclose(pixels[[10, 85], 32], [[220, 30, 30], [30, 30, 220]], atol=6)


@pytest.mark.parametrize("recipe", ["encoder", "groupdiff"])
def test_heic_photos_are_trained_on(tmp_path, recipe):
    for number in range(6):
        (folder := tmp_path / "phone" / ("hat", "socks")[number % 2]).mkdir(parents=True, exist_ok=True)
        if number % 2:
            (folder / f"{number}.HEIC").write_bytes(HEIC.read_bytes())
        else:
            Image.new("RGB", (32, 32), (number, 0, 0)).save(folder / f"{number}.jpg")
    flags = ("--data", tmp_path / "phone", "--val-share", 0, "--batch-size", 12, "--steps", 1)
    said = succeed(cli(recipe, "train", *flags, "--out", tmp_path / "run")).err
    assert "6 training" in said and "skipped" not in said and "left out" not in said
    assert recipe == "encoder" or rk.load(tmp_path / "run").classes == ["hat", "socks"]
