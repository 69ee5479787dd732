"""Lists and RecordIO files in the layouts of UCF101, HMDB51 and InsightFace."""

import io
import struct

import numpy as np
import pytest
from PIL import Image
from support import cli, succeed

import researchkit as rk
from researchkit.encoder.config import EncoderConfig
from researchkit.encoder.data.index import find_sets
from researchkit.engine.runtime.distributed import World
from researchkit.media.images import write_image

ACTIONS = "Diving", "Archery", "Rowing"


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)


def write_actions(folder):
    """Five files of each class; the first two are for testing."""
    rows = [(f"{action}/v_{number}.png", label + 1) for label, action in enumerate(ACTIONS) for number in range(5)]
    for seed, (name, _) in enumerate(rows):
        write_image(folder / name, noise(seed))
    return [row for row in rows if row[0][-5] > "1"], [row for row in rows if row[0][-5] <= "1"]


def write_list(path, rows, labelled=True):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{name} {label}\r\n" if labelled else f"{name}\r\n" for name, label in rows))
    return path


def classes_by_split(data, val_data=()):
    """The number of classes, and the class of each folder's files in each split."""
    (found,) = find_sets(EncoderConfig(data=tuple(data), val_data=tuple(val_data), val_share=0), World())
    pairs = {
        name: sorted((part.where(n).split("/")[-2], int(part.labels[n, 0])) for n in range(len(part)))
        for name, part in found.splits.items()
    }
    assert all(part.image(n) for part in found.splits.values() for n in range(len(part))) and not found.ignored
    return found.classes, pairs


def expected(count, classes=ACTIONS):
    return sorted([(action, number) for number, action in enumerate(classes)] * count)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("lists", ["videos", "ucfTrainTestlist"])
@pytest.mark.parametrize("names", [("trainlist01", "testlist01"), ("TrainImages", "TestImages")])
def test_a_test_list_is_not_trained_on(tmp_path, names, lists, labelled):
    train, test = write_actions(tmp_path / "videos")
    first = write_list(tmp_path / lists / f"{names[0]}.txt", train)
    second = write_list(tmp_path / lists / f"{names[1]}.txt", test[2:], labelled)
    held = [pair for pair in expected(2) if pair[1]]
    assert classes_by_split([first, second]) == (3, {"train": expected(3), "val": [], "test": held})
    assert classes_by_split([first], [second]) == (3, {"train": expected(3), "val": held, "test": []})


def test_a_test_list_without_labels_is_scored(tmp_path):
    train, test = write_actions(tmp_path / "data")
    lists = (
        write_list(tmp_path / "data/trainlist01.txt", train),
        write_list(tmp_path / "data/testlist01.txt", test, False),
    )
    flags = "--data", *lists, "--batch-size", 4, "--val-share", 0, "--eval-every", 0
    succeed(cli("encoder", "train", *flags, "--out", tmp_path / "run", "--steps", 1))
    scores = cli(
        "encoder", "eval", tmp_path / "run", "--data", *lists, "--split", "test", "--probe-epochs", 0, "--json"
    ).json()
    assert (scores["split"], scores["samples"], scores["left_out"]) == ("test", 6, 0)


def test_a_fork_gets_a_new_head_when_its_classes_are_counted_anew(tmp_path):
    train, _ = write_actions(tmp_path / "data")
    same = {
        "data": write_list(tmp_path / "data/train.txt", train),
        "batch_size": 4,
        "val_share": 0,
        "eval_every": 0,
    }
    parent = rk.learner("encoder", out=tmp_path / "run", steps=1, reader_version=1, **same).run()
    fork = rk.learner("encoder", out=tmp_path / "fork", steps=2, fork_from=tmp_path / "run", **same).run()
    assert [learn.recipe.sets[0].classes for learn in (parent, fork)] == [4, 3]
    assert "started afresh: heads.images_head.weight" in (tmp_path / "fork/log.txt").read_text()


def test_hmdbs_numbers_are_splits(tmp_path):
    write_actions(tmp_path / "hmdb51_org")
    rows = [(f"v_{number}.png", mark) for number, mark in enumerate([2, 1, 0, 1, 1])]
    lists = [write_list(tmp_path / "splits" / f"{action}_test_split1.txt", rows) for action in ACTIONS]
    classes = sorted(ACTIONS)
    assert classes_by_split(lists) == (3, {"train": expected(3, classes), "val": [], "test": expected(1, classes)})


def write_faces(folder, labels_of, header_first, indexed):
    records = []
    for key in range(1, 13):
        Image.fromarray(noise(key)).save(file := io.BytesIO(), "JPEG")
        records.append((key, labels_of((key - 1) // 4), file.getvalue()))
    records.insert(0 if header_first else 12, (0, [13, 16], b""))
    records += [(13 + person, [4 * person + 1, 4 * person + 5], b"") for person in range(3)]
    with (
        open(folder / "train.rec", "wb") as file,
        open(folder / ("train.idx" if indexed else "notes"), "w") as index,
    ):
        for key, labels, picture in records:
            print(key, file.tell(), sep="\t", file=index)
            head = (
                struct.pack("<IfQQ", 0, *labels, key, 0)
                if len(labels) == 1
                else struct.pack("<IfQQ2f", 2, 0, key, 0, *labels)
            )
            payload = head + picture
            file.write(struct.pack("<II", 0xCED7230A, len(payload)) + payload + bytes(-len(payload) % 4))


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("header_first", [True, False])
@pytest.mark.parametrize("labels_of", [lambda person: [person], lambda person: [person, 1]], ids=["one", "array"])
def test_face_records_are_pictures_of_people(tmp_path, labels_of, header_first, indexed):
    write_faces(tmp_path, labels_of, header_first, indexed)
    report = cli("encoder", "inspect", "--data", tmp_path, "--json").json()
    assert (report["samples"], report["sets"]["images"]["classes"], report["skipped"]) == (12, 3, [])
    (found,) = find_sets(EncoderConfig(data=(tmp_path,), val_share=0), World())
    assert found.splits["train"].labels.tolist() == [[key // 4] for key in range(12)]


def test_a_run_does_not_resume_on_other_training_labels(tmp_path):
    train, _ = write_actions(tmp_path / "data")
    flags = "--data", tmp_path / "data/train.txt", "--batch-size", 4, "--val-share", 0, "--out", tmp_path / "run"
    write_list(tmp_path / "data/train.txt", train)
    succeed(cli("encoder", "train", *flags, "--steps", 0))
    write_list(tmp_path / "data/train.txt", [(train[0][0], 2), *train[1:]])
    refused = cli("encoder", "train", *flags, "--steps", 1)
    assert refused.status == 2 and "the train data differs in its class numbers" in refused.err


def test_labels_that_differ_only_in_case_are_not_two_classes(tmp_path):
    (tmp_path / "list.csv").write_text("file,label\na.png,cat\nb.png,dog\nc.png,CAT\n")
    refused = cli("encoder", "inspect", "--data", tmp_path / "list.csv")
    assert refused.status == 2 and "line 4: the labels 'CAT' and 'cat' differ only in case" in refused.err
