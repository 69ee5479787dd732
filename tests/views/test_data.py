import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import cli, column

from researchkit.core.errors import Unreadable, UserError
from researchkit.engine.feeds import Row
from researchkit.engine.plans import BlockShuffled
from researchkit.engine.runtime.distributed import World
from researchkit.media.shards import ShardWriter, write_shard
from researchkit.media.video import write_video
from researchkit.views.config import ViewsConfig
from researchkit.views.data.camera_files import (
    read_index,
    read_middlebury,
    read_projection,
    read_realestate,
    read_transforms,
    true_poses,
)
from researchkit.views.data.feed import ClipFeed
from researchkit.views.data.index import find_scenes, open_data
from researchkit.views.data.readers import ClipSampler
from researchkit.views.discs import write_discs

QUICK = ("--preset", "tiny", "--image-size", 8, "--steps", 2, "--log-every", 1)


def counting(count):
    """Frames whose grey level is four times their number."""
    return np.arange(0, 4 * count, 4, dtype=np.uint8)[:, None, None, None] * np.ones((16, 24, 3), np.uint8)


def opened(*paths, **settings):
    config = ViewsConfig().updated({"data": paths, "image_size": 16, "num_frames": 3, **settings})
    return open_data(config, World()), config


def names(split):
    return [split.name(number) for number in range(len(split))]


@given(st.integers(2, 9), st.integers(0, 200), st.floats(0.5, 120), st.floats(0.1, 60), st.integers(0, 99))
def test_clips_are_distinct_inside_the_video_and_within_their_span(frames, extra, native, fps, seed):
    sampler, count, rng = ClipSampler(frames, fps), frames + extra, np.random.default_rng(seed)
    stride = max(round(native / fps), 1)
    clips = {jitter: sampler.draw(count, native, jitter, rng) for jitter in ("none", "local", "random")}
    for clip in [*clips.values(), sampler.middle(count, native)]:
        assert (
            len(set(clip)) == frames and 0 <= clip.min() and clip.max() < count and np.ptp(clip) < frames * stride
        )
    assert set(np.diff(clips["none"])) == {min(stride, count // frames)}
    assert (np.diff(clips["local"]) > 0).all()


@pytest.mark.parametrize("stride, nudges", [(1, {0}), (2, {0, 1}), (3, {-1, 0, 1}), (4, {-1, 0, 1, 2})])
def test_local_jitter_has_the_originals_range(stride, nudges):
    rng = np.random.default_rng(0)
    assert {ClipSampler(3, 1).draw(3 * stride, stride, "local", rng)[1] - stride for _ in range(99)} == nudges


def test_the_feed_samples_by_frame_rate_and_ntsc_is_30(tmp_path):
    write_video(tmp_path / "ntsc.mp4", counting(60), 30000 / 1001)
    write_video(tmp_path / "pal.mp4", counting(60), 25)
    data, _ = opened(tmp_path, fps=30, short_clips="skip")
    assert names(data.splits["all"]) == ["ntsc.mp4"] and "too slow" in data.skipped[0][1]
    data, config = opened(tmp_path, fps=5, jitter="none", val_share=0)
    feed = ClipFeed(data.splits["train"], config, training=True)
    for index, stride in enumerate([6, 5]):
        numbers = (feed.load(Row("samples", index))["frames"].mean((1, 2, 3)) + 1) * 127.5 / 4
        assert numbers.diff().round().tolist() == [stride] * 2


def test_state_dropout_is_per_view_and_validation_has_no_state(tmp_path):
    data, config = opened(write_discs(tmp_path, 1, side=16), state_dropout=0.25)
    feed = ClipFeed(data.splits["train"], config, training=True)
    keeps = np.array([feed.load(Row("samples", 0, step=step))["keeps_state"] for step in range(200)])
    assert abs(keeps.mean() - 0.75) < 0.06 and len(np.unique(keeps, axis=0)) >= 7
    assert not feed.load(Row("samples", 0, training=False))["keeps_state"].any()


def test_a_messy_copy_is_the_same_data(tmp_path):
    clean = write_discs(tmp_path / "clean", 12, side=8)
    messy = shutil.copytree(clean, tmp_path / "unzipped" / "my scenes é")
    for litter in ["00003/._0.png", "00003/.DS_Store", "00004/Thumbs.db", "../__MACOSX/a/1.png", "00005/0.png~"]:
        (messy / litter).parent.mkdir(parents=True, exist_ok=True)
        (messy / litter).write_text("litter")
    (messy / "00006" / "loop").symlink_to(messy)
    expected = opened(clean)[0].splits
    assert len(expected["val"]) >= 1
    for path in (messy.parent, messy / "*", clean / "*"):
        for split in ("train", "val"):
            assert opened(path)[0].splits[split].identity() == expected[split].identity()


@pytest.mark.parametrize("val", ["val", "Valid", "validation"])
def test_named_splits(tmp_path, val):
    for seed, (split, count) in enumerate({"train": 6, val: 2, "test": 1}.items()):
        write_discs(tmp_path / split, count, side=8, seed=seed)
    for paths in ([tmp_path], [tmp_path / "*"]):
        assert [len(split) for split in opened(*paths)[0].splits.values()] == [6, 2, 1, 9]
    assert [len(s) for s in opened(tmp_path / "train", val_data=tmp_path / "test")[0].splits.values()][:2] == [6, 1]


def test_shards_are_read_in_blocks(tmp_path):
    write_video(tmp_path / "a.mp4", counting(6), 2)
    with ShardWriter(tmp_path / "shards", 3) as writer:
        for number in range(7):
            writer.write(f"clip{number}", {"MP4": (tmp_path / "a.mp4").read_bytes(), "txt": b"a caption"})
    data, config = opened(tmp_path / "shards/*.tar", val_share=0, batch_size=7)
    feed = ClipFeed(data.splits["train"], config, training=True)
    assert isinstance(feed.sampler, BlockShuffled) and sorted(feed.sampler(0)["samples"].indices) == list(range(7))
    assert names(data.splits["train"])[4] == "shard-000001.tar/clip4"
    assert feed.load(Row("samples", 6))["frames"].shape == (3, 16, 16, 3)


def test_the_names_of_shards_are_splits(tmp_path):
    write_video(tmp_path / "a.mp4", counting(6), 2)
    shards = tmp_path / "shards"
    for name, count in {"k400-train-0": 5, "interval-1": 1, "k400-Valid-0": 3, "testing_0": 2}.items():
        clip = {"mp4": (tmp_path / "a.mp4").read_bytes() + bytes(8 * count)}
        write_shard(shards / f"{name}.tar", [(f"clip{number}", clip) for number in range(count)])
    assert [len(split) for split in opened(shards)[0].splits.values()] == [6, 3, 2, 11]
    assert len(opened(shards / "testing_0.tar", val_share=0)[0].splits["train"]) == 2


def test_unusable_scenes_are_named_and_stop_the_run_only_if_nothing_is_left(tmp_path):
    data = tmp_path / "data"
    write_video(data / "short.mp4", counting(2), 30)
    (data / "broken.mov").write_text("not a video")
    (data / "empty.webm").touch()
    write_discs(data / "single", 1, frames=1)
    for photo in write_discs(data / "ruined", 1).glob("*/*.png"):
        photo.write_text("not a picture")
    reasons = ["it has 2 frames", "not a video", "the file is empty", "it has 1 photo,", "not an image"]
    refused = cli("views", "train", *QUICK, "--data", data, "--out", tmp_path / "run")
    assert (
        refused.status == 2 and all(reason in refused.err for reason in reasons) and not (tmp_path / "run").exists()
    )
    write_video(data / "good.mp4", counting(9), 30)
    cli("views", "train", *QUICK, "--data", data, "--out", tmp_path / "run", "--json").json()
    assert column(tmp_path / "run", "samples_seen")[2] == 12
    facts = cli("views", "inspect", "--preset", "tiny", "--data", data, "--json").json()
    assert facts["samples"] == 1 and len(facts["skipped"]) == 5


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--image-size", 100], "use 96 or 104"),
        (["--image-size", 8, 8, 8], "height and width"),
        (["--width", 100], "multiples of 64"),
        (["--num-frames", 1], "at least 2"),
        (["--fps", 0], "fps above 0"),
        (["--target-mode", "heldout", "--num-input-views", 3], "choose 1 to 2"),
    ],
)
def test_settings_that_cannot_work(tmp_path, flags, expected):
    outcome = cli("views", "train", "--preset", "tiny", "--data", tmp_path, "--out", tmp_path / "run", *flags)
    assert outcome.status == 2 and expected in outcome.err


def test_heldout_training_on_wide_frames_of_mixed_photos(tmp_path):
    data = write_discs(tmp_path / "data", 3)
    Image.new("L", (20, 90), 200).save(data / "00000" / "odd one.JPG")
    flags = (
        "--image-size",
        8,
        16,
        "--target-mode",
        "heldout",
        "--num-input-views",
        1,
        "--drop-state",
        "--steps",
        2,
    )
    cli("views", "train", "--preset", "tiny", *flags, "--data", data, "--out", tmp_path / "run", "--json").json()
    record = json.loads((tmp_path / "run/model/config.json").read_text())["model"]
    assert (record["image_size"], record["uses_state"]) == ([8, 16], False)
    assert column(tmp_path / "run", "psnr")[2] == pytest.approx(
        -10 * np.log10(column(tmp_path / "run", "loss")[2] / 4)
    )


def test_the_real_samples(shared, tmp_path):
    data = shared / "data/views/open"
    facts = cli("views", "inspect", "--preset", "XS", "--data", data, "--json").json()
    assert (facts["samples"], facts["photo_folders"], facts["with_cameras"]) == (10, 3, 1)
    reasons = {entry["path"].rpartition(":")[2]: entry["reason"] for entry in facts["skipped"]}
    assert "cut short" in reasons["truncated"] and "no video" in reasons["novideo"]
    cli("views", "train", *QUICK, "--data", data, "--out", tmp_path / "run", "--json").json()
    facts = cli(
        "views", "predict", tmp_path / "run", data / "lund", "--steps", 1, "--out", tmp_path / "out", "--json"
    )
    assert facts.json()["cameras"] == len(list(data.glob("lund/*.jpg")))


@pytest.mark.parametrize("folder", ["open/buddha", "restricted/temple", "restricted/fox"])
def test_real_cameras_around_an_object_look_at_it(shared, folder):
    poses = true_poses(find_scenes([shared / "data/views" / folder]).open(0))
    centres, forward = poses[:, :3, 3], poses[:, :3, 2]
    across = np.eye(3) - forward[:, :, None] * forward[:, None]
    target = np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, centres))
    towards = (target - centres) / np.linalg.norm(target - centres, axis=1, keepdims=True)
    assert np.median((towards * forward).sum(1)) > 0.95


def test_real_estate_files(shared):
    root = shared / "data/views/restricted"
    scene_index = find_scenes([root / "re10k"])
    for row in range(len(scene_index)):
        rows = np.loadtxt(scene_index.scenes.path(row).with_suffix(".txt"), skiprows=1)
        product = rows[:, 7:].reshape(-1, 3, 4) @ true_poses(scene_index.open(row))
        np.testing.assert_allclose(product, np.broadcast_to(np.eye(4)[:3], product.shape), atol=1e-5)
    path = root / "re10k_evaluation_index_excerpt.json"
    entries = {name: entry for name, entry in json.loads(path.read_text()).items() if entry}
    assert read_index(path) == {name: (entry["context"], entry["target"]) for name, entry in entries.items()}


LINE = "1000 0.5 0.8 0.5 0.5 0 0 0 -1 0 1 1 0 0 2 0 0 1 3"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", [f"address\n{LINE}", f"{LINE}\r\n\r\n", f"\n address \r{LINE.replace(' ', chr(9))}\t\r"]
)
def test_camera_files_as_editors_save_them(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    np.testing.assert_allclose(read_realestate(tmp_path / "a.txt").poses[0, :3, 3], [-2, 1, -3])


def test_cameras_that_do_not_fit_their_video_and_captions_that_are_none(tmp_path):
    write_video(tmp_path / "a.mp4", counting(3), 1)
    (tmp_path / "a.txt").write_text("3 dogs in a garden")
    assert np.isnan(true_poses(find_scenes([tmp_path]).open(0))).all()
    (tmp_path / "a.txt").write_text(f"address\n{LINE}\n{LINE}")
    with pytest.raises(Unreadable, match="2 cameras for a video of 3 frames"):
        true_poses(find_scenes([tmp_path]).open(0))


def test_a_transforms_file_above_several_folders_is_matched_by_folder(tmp_path):
    for folder in ("train", "test"):
        (tmp_path / folder).mkdir()
        for number in range(3):
            Image.new("RGB", (8, 8)).save(tmp_path / folder / f"r_{number}.png")
        poses = np.eye(4) + np.eye(4, k=3) * len(folder)
        frames = [{"file_path": f".\\{folder}\\r_{n}", "transform_matrix": poses.tolist()} for n in (2, 0, 7)]
        (tmp_path / f"transforms_{folder}.json").write_text(json.dumps({"frames": frames}))
    np.testing.assert_array_equal(true_poses(find_scenes([tmp_path / "test"]).open(0))[:, 0, 3], [4, np.nan, 4])


cells = st.sampled_from(["0", "1", "-1", "1e308", "1e-320", "nan", "x", "1,5"])
texts = st.lists(
    st.sampled_from([1, 4, 19, 22]).flatmap(lambda n: st.lists(cells, min_size=n, max_size=n)), max_size=4
)
keys = st.sampled_from(["frames", "file_path", "transform_matrix", "fl_x", "context", "target"])
leaves = st.none() | st.integers() | st.floats() | st.text(max_size=2) | st.just(np.eye(4).tolist())
documents = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner))


@given(texts, documents)
def test_camera_readers_give_rigid_poses_or_our_error(tmp_path_factory, lines, document):
    path = tmp_path_factory.getbasetemp() / "fuzzed_P.txt"
    for text in ("\n".join(map(" ".join, lines)), json.dumps(document), json.dumps({"frames": [document]})):
        path.write_text(text)
        for reader in (read_realestate, read_middlebury, read_projection, read_transforms, read_index):
            try:
                found = reader(path)
            except UserError as error:
                assert "fuzzed_P.txt" in str(error)
            else:
                assert reader is read_index or np.allclose(np.linalg.det(found.poses[:, :3, :3]), 1, atol=0.01)


def test_folders_of_one_name_are_told_apart_by_those_above(tmp_path):
    for scene in range(12):
        (folder := tmp_path / f"scene{scene}/images").mkdir(parents=True)
        for number, frame in enumerate(counting(3)):
            Image.fromarray(frame).save(folder / f"{number}.png")
    whole = opened(tmp_path)[0].splits
    for pattern in ("*/images", "*/images/*.png"):
        splits = opened(tmp_path / pattern)[0].splits
        assert names(splits["train"]) == names(whole["train"]) and names(splits["val"]) == names(whole["val"])


def test_cameras_do_not_come_from_a_folder_with_a_similar_name(tmp_path):
    frames = []
    for name, x in {"cam10": 10, "cam1": 1}.items():
        frames.append({"file_path": f"{name}/0.png", "transform_matrix": (np.eye(4) + x * np.eye(4, k=3)).tolist()})
    (tmp_path / "transforms.json").write_text(json.dumps({"frames": frames}))
    for name, x in {"cam10": 10, "cam1": 1, "cam1_4": 1}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(counting(1)[0]).save(tmp_path / name / "0.png")
        assert true_poses(find_scenes([tmp_path / name]).open(0))[0, 0, 3] == x
