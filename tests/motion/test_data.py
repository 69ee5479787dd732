"""Folders as people have them."""

import shutil
import tracemalloc

import numpy as np
import pytest
from support import cli, losses, succeed

import researchkit as rk
from researchkit.engine.runtime.distributed import World
from researchkit.motion.config import MotionConfig
from researchkit.motion.data.feed import draw_crop
from researchkit.motion.data.readers import write_smpl
from researchkit.motion.data.store import open_data
from researchkit.motion.gaits import gait, write_gaits
from researchkit.motion.model.features import encode

WALK = encode(gait("walk", 41).joints())


def feature_folder(folder, clips, **lists):
    """`clips` gives each name its features and its caption file; either may be None."""
    for child in ("new_joint_vecs", "texts"):
        (folder / child).mkdir(parents=True)
    for name, (features, text) in clips.items():
        if features is not None:
            np.save(folder / "new_joint_vecs" / f"{name}.npy", features)
        if text is not None:
            (folder / "texts" / f"{name}.txt").write_text(text)
    for split, names in lists.items():
        (folder / f"{split}.txt").write_text("\n".join(names))
    return folder


def inspect(*data):
    facts = cli("motion", "inspect", "--data", *data, "--json").json()
    return facts, {item["path"].rpartition("/")[2]: item["reason"] for item in facts["skipped"]}


def opened(*data, **settings):
    return open_data(MotionConfig(data=data, min_length=5, val_share=0).updated(settings), World())


def test_each_bad_clip_is_skipped_with_its_file_and_line(tmp_path):
    spoilt, line = WALK.copy(), "walks#walk/VERB#0.0#0.0"
    spoilt[7, 3] = np.nan
    clips = {"good": (WALK, f"{line}\nbad##soon#later"), "nan": (spoilt, line), "narrow": (WALK[:, :251], line)}
    clips |= {"mute": (WALK, None), "blank": (WALK, "\n"), "absent": (None, line), "brief": (WALK[:3], line)}
    facts, skipped = inspect(feature_folder(tmp_path, clips | {"extra": (WALK, line)}, train=list(clips)))
    expected = {
        "good.txt, line 2": "caption#tags#start#end",
        "nan.npy": "NaN or infinity, first in frame 7",
        "narrow.npy": "251 channels",
        "train.txt, line 4": "no texts/mute.txt",
        "blank.txt": "no usable caption",
        "train.txt, line 6": "no new_joint_vecs/absent.npy",
        "brief.npy": "3 frames",
        "extra.npy": "no split list",
    }
    assert facts["samples"] == 1 and skipped.keys() == expected.keys()
    assert all(words in skipped[where] for where, words in expected.items())


def test_spans_and_segments_in_two_data_sets_at_once(tmp_path):
    numbered = (
        WALK + np.arange(40, dtype=np.float32)[:, None] * (np.arange(263) == 262) - WALK * (np.arange(263) == 262)
    )
    feature_folder(tmp_path / "HumanML3D", {"a": (numbered, "all##0#0\nall too##nan#nan\nlate##1.0#1.8")})
    feature_folder(tmp_path / "BABEL", {"a": (numbered, "first##0#0.5\nsecond##1.0#1.5")})
    split, rng, seen = opened(tmp_path).splits["train"], np.random.default_rng(0), {}
    for number in [0, 1] * 300:
        crop = draw_crop(split, number, 12, rng)
        assert len(crop.features) == len(crop.prompts) == 12
        for frame, prompt in zip(crop.features[:, 262].round(), crop.prompts, strict=True):
            seen.setdefault(prompt, set()).add(int(frame))
    spans = {"first": (0, 10), "second": (20, 30), "all": (0, 40), "all too": (0, 40), "late": (20, 36)}
    assert seen.pop("") == {*range(10, 20), *range(30, 40)}
    assert all(frames <= set(range(*spans[prompt])) for prompt, frames in seen.items())
    assert all(seen[prompt] == set(range(*spans[prompt])) for prompt in ("first", "second", "late"))


def captioned_take(folder, *rows, encoding="utf-8"):
    write_gaits(folder, 1, frames=100)
    lines = ["file,caption,start,end", *(f"walk_000.bvh,{row}" for row in rows)]
    (folder / "captions.csv").write_text("\n".join(lines), encoding)
    return folder


@pytest.mark.parametrize(
    "rows, expected",
    [
        (["waves,0,1"], [(("waves", 20), ("", 79))]),
        (["walks,1,4", "strolls,1,4"], [(("", 20), (text, 60), ("", 19)) for text in ("walks", "strolls")]),
        (["walks,0,5", "waves,1,2"], [(("walks", 99),), (("walks", 20), ("waves", 20), ("walks", 59))]),
        (["walks,0,2", "sits,2,5", "rests,,"], [(("walks", 40), ("sits", 59)), (("rests", 99),)]),
    ],
)
def test_each_caption_is_used_and_only_within_its_span(tmp_path, rows, expected):
    data = opened(captioned_take(tmp_path, *rows))
    assert [span.runs for span in data.splits["train"].entries[0].spans] == expected and not data.skipped


def test_a_span_past_the_end_is_reported(tmp_path, train, caplog):
    takes = captioned_take(tmp_path / "takes", "walks,0,2", "sits,12.5,15")
    assert opened(takes).splits["train"].entries[0].spans[0].runs == (("walks", 40), ("", 59))
    said = succeed(train(takes, tmp_path / "run")).err + caplog.text
    assert "'sits': its span from 12.5 to 15 seconds lies past" in said


@pytest.mark.parametrize(
    "caption, encoding",
    [("человек идёт вперёд", "cp1251"), ("人が前に歩く", "shift_jis"), ("一个人向前走", "gbk"), ("café", "cp1252")],
)
def test_a_table_in_a_code_page_is_refused(tmp_path, train, caption, encoding):
    refused = train(captioned_take(tmp_path / "takes", f"{caption},,", encoding=encoding), tmp_path / "run")
    assert refused.status == 2 and not (tmp_path / "run").exists()
    assert all(words in refused.err for words in ("captions.csv", "line 2", "UTF-8"))


def test_a_capture_in_a_code_page_still_opens(tmp_path):
    take = write_gaits(tmp_path, 1, frames=8) / "walk_000.bvh"
    text = take.read_text().replace("ROOT ", "ROOT Bjørn:")
    take.write_text(text, "utf-8")
    expected = opened(tmp_path).splits["train"].features(0)
    take.write_text(text, "cp1252")
    np.testing.assert_array_equal(opened(tmp_path).splits["train"].features(0), expected)


@pytest.mark.parametrize("kind", ["capture", "features"])
def test_a_crop_reads_only_its_own_frames(tmp_path, kind):
    if kind == "capture":
        write_gaits(tmp_path, 1, frames=1000)
    else:
        feature_folder(tmp_path, {"a": (np.tile(WALK, (500, 1)), "walks")})
    split = opened(tmp_path).splits["train"]
    whole, rng = split.features(0), np.random.default_rng(0)
    tracemalloc.start()
    crop = draw_crop(split, 0, 12, rng)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * crop.features.nbytes < whole.nbytes / 5
    assert any(np.array_equal(crop.features, whole[start : start + 12]) for start in range(len(whole)))


def test_the_real_humanml3d_sample_keeps_its_statistics(shared, train, tmp_path):
    folder = shared / "data" / "motion" / "restricted" / "humanml3d"
    succeed(train(folder, tmp_path, "--kinematic-loss", "hml263_pos64norm_rest1"))
    np.testing.assert_array_equal(rk.load(tmp_path).std, np.load(folder / "Std.npy").astype(np.float32))


def held_clips(folder, share):
    split = opened(folder, val_share=share, min_length=1).splits["val"]
    return {entry.clip.name for entry in split.entries}


def test_a_mirrored_clip_goes_with_its_source(tmp_path):
    names = [f"{mirror}{n:06d}" for n in range(30) for mirror in ("", "M")]
    held = held_clips(
        feature_folder(tmp_path, {name: (WALK[:2] + n, "walks") for n, name in enumerate(names)}), 0.3
    )
    assert held and held == {f"{mirror}{name.lstrip('M')}" for name in held for mirror in ("", "M")}


@pytest.mark.parametrize(
    "text, encoding",
    [
        (
            "File;Caption;Split\r\nwalk_000.bvh;café, au lait;Training\r\n.\\run_000.bvh;runs;valid\r\n\r\n",
            "utf-8",
        ),
        ('split\tcaption\tfile\ntrain\t"café,  au lait"\tWALK_000.BVH\nvalidation\truns\trun_000\n', "utf-16"),
        ('My takes\nfile,caption,split\nrun_000.bvh,runs,val\nwalk_000.bvh,"café, au lait",\n', "utf-8-sig"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, encoding):
    write_gaits(tmp_path, 2, frames=8)
    (tmp_path / "captions.csv").write_bytes(text.encode(encoding))
    (tmp_path / "._walk_000.bvh").write_bytes(b"\0")
    data = opened(tmp_path)
    found = {name: [entry.spans[0].runs for entry in split.entries] for name, split in data.splits.items()}
    assert found == {"train": [(("café, au lait", 7),)], "val": [(("runs", 7),)]} and not data.skipped


def test_a_table_of_mixed_files_with_mistakes(tmp_path):
    write_gaits(tmp_path, 4, frames=20)
    write_smpl(tmp_path / "amass.npz", gait("run", 20), 20)
    np.save(tmp_path / "joints.npy", gait("run", 20).joints())
    (tmp_path / "circle_000.bvh").write_text("HIERARCHY\nROOT a\n{\nOFFSET x")
    rows = [
        "walk_000.bvh,walks",
        "run_000.bvh,",
        "gone.bvh,gone",
        "circle_000.bvh,turns",
        "amass.npz,a",
        "joints.npy,b",
    ]
    (tmp_path / "captions.csv").write_text("\n".join(["file,caption", *rows]))
    facts, skipped = inspect(tmp_path)
    assert facts["samples"] == 3 and facts["up_axes"] == {"y": 2, "z": 1}
    assert skipped.keys() == {"captions.csv, line 3", "captions.csv, line 4", "circle_000.bvh", "wave_000.bvh"}
    assert skipped["circle_000.bvh"].startswith("line 4")


@pytest.mark.parametrize(
    "table, expected",
    [
        (None, "add a captions.csv"),
        ("file,text\nwalk_000.bvh,a", "no column caption"),
        ("file,caption,split\nwalk_000.bvh,a,trian", "line 2: the split is 'trian'"),
        ("file,caption,split\nwalk_000.bvh,a,train\nwalk_000.bvh,b,test", "line 3: walk_000.bvh is in the train"),
        ("file,caption\ngone.bvh,a", "no usable train clips"),
    ],
)
def test_a_table_that_cannot_be_used(train, tmp_path, table, expected):
    path = write_gaits(tmp_path / "data", 1, frames=8) / "captions.csv"
    path.write_text(table) if table else path.unlink()
    outcome = train(path.parent, tmp_path / "run")
    assert outcome.status == 2 and expected in outcome.err and not (tmp_path / "run").exists()


def test_all_missing_assets_are_listed_together(train, tmp_path):
    (tmp_path / "t2m").mkdir()
    flags = ("--evaluator", tmp_path / "t2m", "--loss-matrix", "W.npy", "--text-encoder", tmp_path / "t5")
    outcome = train(tmp_path / "clips", tmp_path / "run", *flags)
    assert outcome.status == 2
    assert all(
        word in outcome.err for word in ("clips does not", "W.npy", "mean.npy", "finest.tar", "text encoder")
    )


def test_a_joint_map_has_the_last_word(tmp_path):
    path = write_gaits(tmp_path / "data", 1, frames=20) / "walk_000.bvh"
    expected = opened(path.parent).splits["train"].features(0)
    path.write_text(path.read_text().replace("JOINT head", "JOINT Kopf"))
    head = slice(46, 49)
    np.testing.assert_allclose(
        opened(path.parent).splits["train"].features(0)[:, head], expected[:, head], atol=0.02
    )
    (tmp_path / "map.yaml").write_text("head: left_wrist")
    mapped = opened(path.parent, joint_map=tmp_path / "map.yaml").splits["train"].features(0)
    assert np.abs(mapped[:, head] - expected[:, head]).max() > 0.1


def test_changed_captions_stop_a_resume(train, gaits, tmp_path):
    data = shutil.copytree(gaits, tmp_path / "data")
    succeed(train(data, tmp_path / "run"))
    (data / "captions.csv").write_text((data / "captions.csv").read_text().replace("walks", "limps"))
    outcome = train(data, tmp_path / "run", "--steps", 5)
    assert outcome.status == 2 and "captions" in outcome.err


def test_a_prepared_folder_trains_as_its_source(train, gaits, tmp_path):
    flags = ("--data", gaits, "--min-length", 4, "--out", tmp_path / "packed", "--json")
    assert cli("motion", "prepare", *flags).json()["written"] == 40
    assert "already exists" in cli("motion", "prepare", *flags).err
    for name, data in {"a": gaits, "b": tmp_path / "packed"}.items():
        succeed(train(data, tmp_path / name))
    assert losses(tmp_path / "a") == losses(tmp_path / "b")


@pytest.mark.parametrize("channels, fps", [(138, 30), (271, 30), (272, 30)])
def test_other_representations_train_and_predict(train, tmp_path, channels, fps):
    features = np.random.default_rng(0).normal(size=(20, channels)) * (np.arange(channels) != 50)
    succeed(train(feature_folder(tmp_path / "data", {"a": (features, "walks")}), tmp_path / "run"))
    motion = rk.load(tmp_path / "run").predict("walks", 0.2)
    motion.save(tmp_path / "a.bvh")
    assert motion.joints.shape == (fps // 5, 22, 3) and np.isfinite(motion.joints).all()


def test_clips_with_unique_captions_are_held_out_too(tmp_path):
    clips = {str(n): (WALK[:2] + n, f"wording {n}") for n in range(100)}
    assert 10 < len(held_clips(feature_folder(tmp_path, clips), 0.2)) < 30
