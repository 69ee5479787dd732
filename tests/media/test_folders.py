import os
import pickle
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

from researchkit.core.errors import UserError
from researchkit.media.file_lists import FileList
from researchkit.media.folders import ClassFolders, scan_class_folders
from researchkit.media.index import TRAIN, held_out, split
from researchkit.media.paths import expand_paths

PETS = [f"{kind}/{kind}{number}.png" for kind in ("cat", "dog") for number in range(20)]


@pytest.fixture(autouse=True)
def inside_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lay_out(root, names):
    for name in names:
        path = os.path.join(root, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(os.fsencode(os.path.basename(name)))


def names(files):
    return [files.name(row) for row in range(len(files))]


def identity(found):
    return {split: files.identity() for split, files in found.splits.items()}


def summary(found):
    """Such as "train cat 1 | val dog 2": the split, class and file stem of each sample."""
    return " | ".join(
        f"{split} {found.classes[files.labels[row]]} {files.path(row).stem}"
        for split, files in found.splits.items()
        for row in range(len(files))
    )


@pytest.mark.parametrize("name", ["clothing", "fashion_mnist"])
def test_real_data_matches_torchvision(unpacked, name):
    root = unpacked(f"groupdiff/{name}")
    found = scan_class_folders([str(root)])
    assert list(found.splits) == ["train", "val"] and not found.ignored
    for name, files in found.splits.items():
        expected = ImageFolder(root / name)
        assert found.classes == expected.classes
        assert [(str(files.path(row)), files.labels[row]) for row in range(len(files))] == expected.samples


@pytest.mark.parametrize(
    ("files", "data", "val_data", "expected"),
    [
        ("r/b/1 r/a/x/y/2", "r", "", "train a 2 | train b 1"),
        ("r/w/w/b/1 r/w/w/a/2 r/cover", "r", "", "train a 2 | train b 1"),
        ("r/TRAIN/a/1 r/Validation/a/2 r/Test/a/3 r/extra/4", "r", "", "train a 1 | val a 2 | test a 3"),
        ("r/train/train/a/1 r/train/train/b/2 r/valid/valid/b/3", "r", "", "train a 1 | train b 2 | val b 3"),
        ("r/train/a/1 r/train/b/2 r/test/3", "r", "", "train a 1 | train b 2"),
        ("r/train/a/1 r/train/b/2 r/docs/3", "r", "", "train a 1 | train b 2"),
        ("r/train/a/x/1 r/train/a/y/2", "r", "", "train a 1 | train a 2"),
        ("r/train/1 r/val/2", "r", "", "train r 1 | val r 2"),
        ("r/bus/1 r/train/2", "r", "", "train bus 1 | train train 2"),
        ("r/bus/1 r/train/2", "r/*", "", "train bus 1 | train train 2"),
        ("r/a/1 r/test/2", "r", "", "train a 1 | train test 2"),
        ("r/a/1", "r", "", "train a 1"),
        ("r/a/1 r/b/2 r/val/b/3", "r", "", "train a 1 | train b 2 | val b 3"),
        ("r/1 r/2 r/more/3", "r/*", "", "train r 1 | train r 2 | train r 3"),
        ("r/a/1 r/__MACOSX/a/._1", "r/a r/__MACOSX", "", "train a 1"),
        ("r/1 r/2 r/more/3", "r/", "", "train r 1 | train r 2 | train r 3"),
        ("r/a/1 r/b/x/2 r/b/y/3 r/cover", "r/*", "", "train a 1 | train b 2 | train b 3"),
        ("r/a/images/1 r/b/images/2", "r/*", "", "train a 1 | train b 2"),
        ("r/a/1 r/a/2 r/b/3", "r/*/[13].png", "", "train a 1 | train b 3"),
        ("r/a/1 r/b/2", "r r/a r/b/2.png ./r r/a/.. r/**", "", "train a 1 | train b 2"),
        ("r/a/1 r/b/2 s/b/3 s/c/4", "s r", "", "train a 1 | train b 2 | train b 3 | train c 4"),
        ("r/train/a/1 r/val/a/2", "r/*", "", "train a 1 | val a 2"),
        ("r/train/a/1 r/train/b/2 r/val/a/3", "r/*/a", "", "train a 1 | val a 3"),
        ("r/train/a/1 r/val/a/2", "r/val", "", "train a 2"),
        ("r/train/a/1 r/val/a/2 r/test/a/3", "r", "r/test", "train a 1 | val a 3 | test a 3"),
        ("r/a/1 s/train/a/2 s/val/a/3", "r", "s", "train a 1 | val a 3"),
        ("r/a/1 r/b/2 s/b/x/3 s/b/y/4", "r", "s", "train a 1 | train b 2 | val b 3 | val b 4"),
        ("r/1 s/2", "r", "s", "train r 1 | val r 2"),
    ],
)
def test_layouts(files, data, val_data, expected):
    lay_out(".", [f"{name}.png" for name in files.split()])
    assert summary(scan_class_folders(data.split(), val_data.split())) == expected


@pytest.mark.parametrize(
    ("files", "data", "message"),
    [
        ("r/a/1.png", "s", "s does not exist"),
        ("r/a/1.png", "r/z*", "matches nothing"),
        ("r/.DS_Store", "r", "no usable files in .*r.*empty"),
        ("r/a/1.cr2", "r", r"\.cr2 files are not read"),
        ("r/a.csv", "r/a.csv", "no usable files in .*a.csv"),
        ("r/a/1.png s/notes.txt", "r s", "no usable files in .*s"),
        ("r/pets.TAR.GZ", "r/pets.TAR.GZ", "unpack it"),
        ("r/train/a/1.png r/val/b/2.png", "r", "'b' has validation files.*one of: a"),
        ("r/train/a/1.png r/train/b/2.png r/val/3.png", "r", "val has no class folders"),
        ("r/val/a/1.png r/test/a/2.png", "r", "no train folder"),
        ("r/1.png r/2.png r/3.png r/a/4.png r/b/5.png", "r", "classes are unclear"),
        ("r/1.png", "", "no data was given"),
    ],
)
def test_mistakes(files, data, message):
    lay_out(".", files.split())
    with pytest.raises(UserError, match=message):
        scan_class_folders(data.split())


def test_messy_equals_clean_and_is_left_alone(tmp_path, monkeypatch):
    lay_out("clean", PETS)
    litter = [
        "cat/._cat1.png",
        "cat/Thumbs.db",
        "cat/cat1.png~",
        ".git/1.png",
        "__MACOSX/cat/1.png",
        "dog/@eaDir/1.png",
    ]
    lay_out("messy [1]/pets", PETS + litter + ["cover.png", "cat/notes.txt"])
    root = tmp_path / "messy [1]/pets"
    (root / "empty").mkdir()
    (root / "cat/up").symlink_to(tmp_path)
    (root / "cat/self").symlink_to("self")
    os.mkfifo(root / "dog/pipe.png")
    clean, before = scan_class_folders(["clean"]), list(os.walk(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path, real=os.scandir: nullcontext(list(real(path))[::-1]))
        messy = scan_class_folders(["messy [1]"])
    assert (messy.classes, identity(messy)) == (clean.classes, identity(clean))
    held = [split(found.index(), 0.1).rows["val"].tolist() for found in (messy, clean)]
    assert held[0] == held[1] != [] and list(os.walk(tmp_path)) == before
    ignored = [os.path.relpath(path, root) for path, _ in messy.ignored]
    assert ignored == ["cat/notes.txt", "cat/self", "cat/up", "cover.png", "dog/pipe.png", "empty"]


def test_links_are_followed_and_broken_files_stay(tmp_path):
    lay_out(".", ["store/1.png", "r/b/2.PNG"])
    (tmp_path / "r/a").symlink_to(tmp_path / "store")
    (tmp_path / "r/b/3.png").symlink_to("gone")
    (tmp_path / "r/b/4.png").touch()
    found = scan_class_folders(["r"])
    assert summary(found) == "train a 1 | train b 2 | train b 3 | train b 4"
    assert identity(found)["train"]["samples"] == 4


def test_a_renamed_flat_folder_is_the_same_data(monkeypatch):
    lay_out("cats", [f"{number}.png" for number in range(30)])
    shutil.copytree("cats", "copy")
    original = scan_class_folders(["cats"])
    monkeypatch.chdir("copy")
    copy = scan_class_folders(["."])
    assert (original.classes, copy.classes) == (["cats"], ["copy"])
    assert identity(copy) == identity(original)


def test_unicode_spellings_agree_and_raw_bytes_survive():
    raw = os.fsdecode(b"z/\xff.png")
    for root, accent in [("linux", "\u00e9"), ("mac", "e\u0301")]:
        lay_out(root, [f"{accent}t{accent}/{accent}/1.png", raw])
    linux, mac = (scan_class_folders([root]) for root in ("linux", "mac"))
    assert mac.classes == ["z", "\u00e9t\u00e9"] and identity(mac) == identity(linux)
    files = pickle.loads(pickle.dumps(mac.splits["train"]))
    assert files.name(0) == raw and [files.path(row).read_bytes() for row in (0, 1)] == [b"\xff.png", b"1.png"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda path: path.write_text("CAT1.png"), {"bytes"}),
        (lambda path: path.write_text("longer than before"), {"sizes", "bytes"}),
        (lambda path: path.rename(path.with_name("cat1.jpg")), {"names"}),
        (lambda path: os.utime(path, (0, 0)), set()),
    ],
)
def test_identity_names_what_changed(tmp_path, change, expected):
    lay_out("r", PETS)
    before = identity(scan_class_folders(["r"]))["train"]
    change(tmp_path / "r/cat/cat1.png")
    after = identity(scan_class_folders(["r"]))["train"]
    assert {key for key in before if before[key] != after[key]} == expected


def test_other_suffixes():
    lay_out("r", ["a/1.mp4", "a/2.png", "b/3.MP4"])
    assert summary(scan_class_folders(["r"], suffixes=[".MP4"])) == "train a 1 | train b 3"


def test_expand_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lay_out(".", ["a1/x", "a2/x", "a[1]/x"])
    assert expand_paths(["~/a2", "~/a[1]", "~/a?"]) == [tmp_path / name for name in ("a2", "a[1]", "a1")]
    with pytest.raises(UserError, match="empty"):
        expand_paths([""])


rows = st.lists(st.tuples(st.binary(max_size=6).map(os.fsdecode), st.integers(0, 3)), min_size=1, max_size=30)


def held_among(files, share):
    index = ClassFolders([], files, np.full(len(files), TRAIN), []).index()
    return held_out(index, np.arange(len(files)), share)


@given(rows, st.floats(0, 0.999))
def test_no_class_is_wholly_held_out(rows, share):
    files = FileList.of([(name, name, 0, label) for name, label in rows])
    assert set(files.labels[~held_among(files, share)]) == {label for _, label in rows}


def test_the_split_has_its_share_and_survives_growth():
    files = FileList.of([(f"{number}.png", "", 0, 0) for number in range(5000)])
    held = held_among(files, 0.2)
    assert held.mean() == pytest.approx(0.2, abs=0.02)
    np.testing.assert_array_equal(held_among(files.subset(range(0, 5000, 3)), 0.2), held[::3])


@given(rows, st.data())
def test_subsets_behave_like_lists(rows, data):
    indices = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1)))
    subset = FileList.of([(name, name, 0, label) for name, label in rows]).subset(indices)
    assert list(zip(names(subset), subset.labels, strict=True)) == [rows[index] for index in indices]
    assert subset.labels.dtype == np.int64
