"""Folders, lists and shards that are a little untidy, as real ones are."""

import shutil

import numpy as np
import pytest
from PIL import Image
from support import cli

from researchkit.core.randomness import keyed_rng
from researchkit.encoder.config import EncoderConfig
from researchkit.encoder.data.feed import PatchFeed
from researchkit.encoder.data.index import find_sets, open_sets
from researchkit.encoder.data.prepare import Teacher, prepare_set
from researchkit.encoder.data.readers import ShardStore, read_list
from researchkit.encoder.model.patches import random_box
from researchkit.engine.runtime.distributed import CacheBuilder, World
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


@pytest.mark.parametrize(
    ("settings", "short_side"),
    [({}, 64), ({"crop_area": 0.2}, 128), ({"crop_area": 0}, 512), ({"kind": "ocr"}, 128)],
)
def test_a_large_jpeg_is_decoded_as_small_as_its_crops_allow(tmp_path, settings, short_side):
    for name in ("train/a", "train/b", "val/a"):
        (tmp_path / name).mkdir(parents=True)
        Image.radial_gradient("L").resize((768, 512)).save(tmp_path / name / "photo.jpg", comment=name)
    config = EncoderConfig(data=(tmp_path,), image_size=(42,), **settings)
    sets = [prepare_set(one, config, Teacher("pixels"), CacheBuilder(None)) for one in open_sets(config, World())]
    train, val = (PatchFeed(sets, split, config).images["images"](0) for split in ("train", "val"))
    assert (train.height, val.height) == (short_side, 128)
    boxes = np.array([random_box(train.size, (42, 42), config.crop_area, keyed_rng(n, "box")) for n in range(20)])
    assert (boxes[:, 2:] - boxes[:, :2]).min() >= 42
