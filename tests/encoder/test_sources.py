"""Every kind of data, and what is wrong with it."""

import hashlib
import json
import shutil
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, losses, succeed

import researchkit as rk
from researchkit.core.errors import Unreadable
from researchkit.encoder.data.index import apportion
from researchkit.encoder.model.patches import Tokens, pasted
from researchkit.engine.feeds import Row
from researchkit.media.recordio import RecordFile
from researchkit.media.shards import ShardWriter


@pytest.fixture
def train(small, tmp_path):
    return lambda *flags: cli("encoder", "train", *small, "--out", tmp_path / "run", *flags)


@pytest.fixture
def clips(example, tmp_path):
    """The example's training clips, as `data/clip N.mp4`, with their labels."""
    (tmp_path / "data").mkdir()
    found = sorted(example.data.glob("train/*/*.mp4"))
    return [(shutil.copy(path, tmp_path / "data" / f"clip {n}.mp4"), n // 3) for n, path in enumerate(found)]


def sets_of(small, **settings):
    return {one.name: one for one in rk.learner("encoder", config=small[1], **settings).recipe.sets}


def refusal(outcome):
    assert outcome.status == 2 and "Traceback" not in outcome.err, outcome.err
    return outcome.err


@pytest.mark.parametrize("indexed", [True, False])
def test_recordio_written_by_mxnet(shared, tmp_path, indexed):
    folder = shared / "data/encoder/recordio"
    records = RecordFile(
        folder / "frames.rec" if indexed else shutil.copy(folder / "frames.rec", tmp_path / "a.rec")
    )
    expected = json.loads((folder / "frames.json").read_text())
    assert len(records) == len(expected)
    for number, entry in enumerate(expected):
        assert records[number].labels.tolist() == entry["labels"]
        assert hashlib.sha256(records[number].image).hexdigest() == entry["jpeg_sha256"]


@given(
    st.lists(
        st.one_of(st.binary(max_size=40), st.just(struct.pack("<I", 0xCED7230A)), st.just(bytes([28, 0, 0, 0])))
    )
)
def test_any_bytes_give_records_or_a_reason(tmp_path_factory, pieces):
    (path := tmp_path_factory.getbasetemp() / "any.rec").write_bytes(b"".join(pieces))
    records = RecordFile(path)
    for number in range(len(records)):
        with suppress(Unreadable):
            assert len(records[number].labels) >= 1


def test_recordio_trains_as_images_or_as_text(shared, small, train):
    folder = shared / "data/encoder/recordio"
    expected = np.array([entry["labels"] for entry in json.loads((folder / "frames.json").read_text())])
    for data in (folder, folder / "frames.rec", folder / "frames.*"):
        samples = sets_of(small, data=data, first_label=2, label_columns=4)["images"].splits["train"]
        np.testing.assert_array_equal(samples.labels, expected[samples.rows, 2:6])
    for kind, varies in [("image", True), ("ocr", False)]:
        feed = rk.learner("encoder", config=small[1], data=folder, kind=kind).dls.train_ds
        first, second = (feed.load(Row("images", 0, step=step)) for step in (0, 1))
        assert (first["patches"] != second["patches"]).any() == varies
        assert sorted(first["labels"]) == sorted(second["labels"]) and (first["labels"] != second["labels"]).any()
    assert "frames.rec, record 0: the label" in refusal(train("--data", folder, "--classes", 3))


def test_folders_lists_and_shards_give_the_same_run(example, small, tmp_path):
    for split in ("train", "val"):
        files = sorted(example.data.glob(f"{split}/*/*.mp4"))
        labels = [sorted({file.parent.name for file in files}).index(file.parent.name) for file in files]
        pairs = list(zip(files, labels, strict=True))
        (tmp_path / f"{split}.txt").write_text("".join(f"{file} {label}\n" for file, label in pairs))
        (tmp_path / f"{split}.csv").write_text(
            "".join(f"{file},{file.parent.name}\r\n" for file in files), "utf-8-sig"
        )
        with ShardWriter(tmp_path / "shards" / split, 100) as writer:
            for number, (file, label) in enumerate(pairs):
                writer.write(f"{number:03d}", {"video.mp4": file.read_bytes(), "cls": b"%d" % label})
    sources = {
        "folders": ["--data", example.data, "--kind", "video"],
        "list": ["--data", tmp_path / "train.txt", "--val-data", tmp_path / "val.txt"],
        "table": ["--data", tmp_path / "train.csv", tmp_path / "val.csv"],
        "shards": ["--data", tmp_path / "shards"],
    }
    scores = {}
    for name, flags in sources.items():
        steps = 0 if name == "shards" else 4  # shards are shuffled in another order
        succeed(cli("encoder", "train", *small, *flags, "--steps", steps, "--out", tmp_path / "runs" / name))
    assert (
        losses(tmp_path / "runs/folders") == losses(tmp_path / "runs/list") == losses(tmp_path / "runs/table") != {}
    )
    for name, data in [("shards", tmp_path / "shards"), ("folders", example.data)]:
        scores[name] = rk.learner("encoder", config=small[1], data=data, kind="video").validate()
    assert scores["shards"] == scores["folders"]


def test_stored_indices_are_used_only_where_sound(clips, small, tmp_path):
    sound = np.array([0, 1, 2, 3, 9, 14, 21, 30], np.int32)
    np.save(tmp_path / "data/sound index.npy", sound)
    np.save(tmp_path / "data/zeros.npy", np.zeros(8, np.int32))
    (tmp_path / "data/pickled.npy").write_bytes(b"\x80\x04N.")
    names = ["sound index", "zeros", "pickled", "absent"]
    (listed := tmp_path / "data/all.txt").write_text(
        "".join(f"clip 0.mp4 {n} 5 {name}.npy\n" for n, name in enumerate(names))
    )

    def chosen(row, **settings):
        feed = rk.learner("encoder", config=small[1], data=listed, val_share=0, **settings).dls.train_ds
        return (feed.load(Row("videos/codec", row))["positions"] @ [4, 2, 1]).tolist()

    computed = chosen(0, stored_indices=False)
    assert chosen(0) == sound.tolist() != computed
    assert [chosen(row) for row in (1, 2, 3)] == [computed] * 3


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("a.txt", "clip 0.mp4 1 2\n\nclip 1.mp4 1\n", "a.txt, line 3: 1 labels, where the first line has 2"),
        ("a.txt", "clip 0.mp4 1\nclip 1.mp4 9\n", "a.txt, line 2: the label 9 is not a whole number from 0 to 3"),
        ("a.txt", "clip 0.mp4 1\nclip 1.mp4 -1\n", "a.txt, line 2: the label -1"),
        ("a.txt", "clip 0.mp4 1\nwhat is this\n", "a.txt, line 2: expected a file"),
        ("a.csv", "clip 0.mp4,1\nclip 1.mp4,1.5\n", "a.csv, line 2: the label 1.5"),
        ("a.csv", "clip 0.mp4,1\nclip 1.mp4,2\nclip 2.mp4,two\n", "a.csv, line 3: the label two"),
        ("a.csv", "clip 0.mp4,1\nnotes.doc,2\n", "a.csv, line 2: 'notes.doc' is not the name of an image"),
        ("a.csv", "\n", "a.csv lists no files"),
    ],
)
def test_bad_lists(clips, train, tmp_path, name, text, expected):
    (tmp_path / "data" / name).write_text(text)
    assert expected in refusal(train("--data", tmp_path / "data" / name, "--classes", 4))


@pytest.mark.parametrize("flags", [[], ["--codec-ratio", 0]])
def test_bad_videos_are_skipped_and_never_swapped(shared, clips, small, train, tmp_path, flags):
    clips[0][0].write_bytes(b"")
    clips[1][0].write_bytes(clips[1][0].read_bytes()[:300])
    shutil.copyfile(shared / "data/encoder/videos/audio_only.mp4", clips[2][0])
    (listed := tmp_path / "data/all.csv").write_text("".join(f"{path.name},{label}\n" for path, label in clips))
    skipped = cli("encoder", "inspect", *small, "--data", listed, "--json").json()["skipped"]
    assert {entry["path"] for entry in skipped} == {str(path) for path, _ in clips[:3]}
    assert len({entry["reason"] for entry in skipped}) == 3
    log = succeed(train("--data", listed, "--val-share", 0, "--batch-size", 12, *flags)).err
    assert all(entry["reason"] in log for entry in skipped)
    records = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [record["samples_seen"] for record in records] == [9, 18, 27, 36]


@pytest.mark.parametrize("suffix", [".mp4", ".jpg"])
@pytest.mark.parametrize("folders", [["a", "b"], ["a"]])
def test_a_run_stops_when_every_file_is_bad(train, tmp_path, suffix, folders):
    for folder in folders:
        (tmp_path / "data" / folder).mkdir(parents=True)
        for number in range(4):
            (tmp_path / "data" / folder / f"{number}{suffix}").write_bytes(b"not a picture")
    assert "too many unreadable files" in refusal(train("--data", tmp_path / "data"))


def test_clusters_replace_folder_names_when_asked(example, small, tmp_path):
    given_, clustered = (
        sets_of(small, data=example.data, labels=labels, classes=8) for labels in ("auto", "clusters")
    )
    for name in ("images", "videos"):
        assert (given_[name].classes, given_[name].class_names) == (4, ["down", "left", "right", "up"])
        assert clustered[name].classes == 8 and clustered[name].splits["val"].labels.shape == (4, 2)
    assert "have no labels" in refusal(
        cli("encoder", "prepare", *small, "--data", example.data / "train/up", "--labels", "given")
    )


def test_a_folder_of_photos_beside_a_folder_of_clips(example, small, tmp_path):
    shutil.copytree(example.data / "train", tmp_path / "photos", ignore=shutil.ignore_patterns("*.mp4"))
    shutil.copytree(example.data / "train/up", tmp_path / "clips", ignore=shutil.ignore_patterns("*.png"))
    for data in (tmp_path, [tmp_path / "photos", tmp_path / "clips"]):
        sets = sets_of(small, data=data, val_share=0)
        assert (sets["images"].class_names, sets["videos"].class_names) == (["down", "left", "right", "up"], None)


def test_codec_rows_hold_the_pixels_of_their_positions(example, small):
    for room in (1, 0):
        settings = {"data": example.data, "video_size": 28, "steps": 1000, "frame_cache": room}
        feed = rk.learner("encoder", config=small[1], **settings).dls.train_ds
        whole = feed.sets["videos"].splits["train"].video(5).frames(range(8), (28, 28))
        assert bool(feed.clips["videos"].cache) == bool(room)
        for mode in ("codec", "frames"):
            row = feed.load(Row(f"videos/{mode}", 5))
            seen = pasted(Tokens(np.ones_like(row["patches"]), row["positions"]), (8, 4, 4)) == 1
            assert row["patches"].dtype == np.uint8 and seen.mean() == 2 / 8
            np.testing.assert_array_equal(
                pasted(Tokens(row["patches"], row["positions"]), (8, 4, 4))[seen], whole[seen]
            )


@given(st.lists(st.integers(1, 10**7), min_size=1, max_size=6), st.integers(6, 5000))
def test_shares_add_up_and_leave_nobody_out(weights, total):
    shares = apportion(total, weights)
    assert sum(shares) == total and min(shares) >= 1
    assert np.abs(np.array(shares) - total * np.array(weights) / sum(weights)).max() < len(weights)
