"""Folders, lists and shards that are a little untidy, as real ones are."""

import shutil

import pytest
from support import cli

from researchkit.encoder.config import EncoderConfig
from researchkit.encoder.datasets import find_sets
from researchkit.encoder.lists import read_list
from researchkit.encoder.stores import ShardStore
from researchkit.engine.world import World
from researchkit.media.shards import ShardWriter


@pytest.mark.parametrize(
    ("text", "labels", "split"),
    [
        ("image_path,label,split\na.png,cat,val", ["cat"], "val"),
        ("id,file_name,class_name,class_id\n7,a.png,cat,3", ["cat"], ""),
        ("filename,width,category\na.png,64,cat", ["cat"], ""),
        ("path,species\na.png,cat", ["cat"], ""),
        ("path,width,height\na.png,64,48", [], ""),
    ],
)
def test_usual_headers_are_understood(tmp_path, text, labels, split):
    (tmp_path / "list.csv").write_text(text)
    (entry,) = read_list(tmp_path / "list.csv")
    assert (entry.written, entry.labels, entry.split) == ("a.png", labels, split)


def test_a_list_with_one_dummy_label_is_unlabelled(example, tmp_path):
    (listed := tmp_path / "clips.csv").write_text("".join(f"{path},0\n" for path in example.data.glob("*/*/*.mp4")))
    (found,) = find_sets(EncoderConfig(data=(listed,)), World())
    assert found.classes == 0


def test_a_shards_photo_goes_before_its_depth_map(tmp_path):
    with ShardWriter(tmp_path / "shards") as writer:
        writer.write("a", {"depth.png": b"depth", "jpg": b"photo"})
    assert ShardStore(list(tmp_path.glob("shards/*.tar")), None).read(0) == b"photo"


def test_a_lone_clip_and_an_unknown_class_are_left_out_and_reported(example, trained, tmp_path):
    data = shutil.copytree(example.data, tmp_path / "data", ignore=shutil.ignore_patterns("*.mp4"))
    clip = shutil.copy(example.data / "train/up/000.mp4", data / "train/up")
    (found,) = find_sets(EncoderConfig(data=(data,)), World())
    assert (found.name, found.ignored) == ("images", [(clip, "too few of its kind to train on")])
    rows = [f"{path},{path.parent.name},{path.parent.parent.name}" for path in sorted(data.glob("*/*/*"))]
    odd = shutil.copy(data / "val/up/000.png", data / "odd.png")
    (listed := data / "all.csv").write_text("\n".join(["file,label,split", *rows, f"{odd},odd,val"]))
    skipped = cli("encoder", "eval", trained, "--data", listed, "--probe-epochs", 0, "--json").json()["skipped"]
    assert {entry["path"] for entry in skipped} == {clip, str(odd)}
