"""Every table, list and document that a recipe reads, saved in other ways, holds the same values."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from messy import STYLES, Style
from PIL import Image

from researchkit.core.config import resolve_config
from researchkit.core.errors import UserError
from researchkit.encoder.config import EncoderConfig
from researchkit.encoder.data.index import find_sets
from researchkit.encoder.data.listings import ReadOptions, list_data
from researchkit.engine.runtime.distributed import World
from researchkit.engine.verbs.sweep import plan_sweep
from researchkit.grasp.config import GraspConfig
from researchkit.grasp.config import ReadOptions as GraspReading
from researchkit.grasp.data.index import open_labels, training_data
from researchkit.groupdiff.data.caches import OriginalCache, is_original_cache
from researchkit.groupdiff.original.weights import _class_names
from researchkit.media.shards import ShardWriter
from researchkit.motion.config import DataSettings
from researchkit.motion.data.index import find_clips
from researchkit.motion.data.readers import read_rest
from researchkit.motion.data.rigs import read_joint_map
from researchkit.views.data.camera_files import read_index, true_poses
from researchkit.views.data.index import find_scenes

styles = pytest.mark.parametrize("style", [Style(), *STYLES.values()], ids=["clean", *STYLES])
encodings = pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
NAMES, TEXTS = ["été 1/a b.png", "été 1/c.png", "d.png"], ['the "clé", red', "it; left", "007"]


def photos(root, names=NAMES):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 48)).save(root / name, "PNG")
    return [root / name for name in names]


def save_json(path, content, encoding):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps(content, ensure_ascii=False, indent="\t").replace("\n", "\r\n").encode(encoding))
    return path


def listed(*paths):
    (listing,) = list_data(paths, ReadOptions())
    files = [listing.store.read(row) for row in range(len(listing.labels))]
    return files, listing.labels.tolist(), listing.class_names, listing.splits.tolist()


@styles
@pytest.mark.parametrize("name", ["list.csv", "LIST.TXT"])
def test_encoder_tables(tmp_path, style, name):
    files, path = photos(tmp_path), tmp_path / name
    rows = zip(NAMES, ["dog, small", "café", "café"], ["train", "Validation", "TEST"], strict=True)
    style.save(path, rows, ["image path", "label", "split"])
    assert listed(path) == (files, [[1], [0], [0]], ["café", "dog, small"], [0, 1, 2])
    style.save(path, zip(NAMES, [3.0, 1.0, 2.0], [5, 6, 7], strict=True))
    assert listed(path) == (files, [[3, 5], [1, 6], [2, 7]], None, [0, 0, 0])


@styles
def test_encoder_lists_with_spaces(tmp_path, style):
    files = photos(tmp_path)
    lines = [["path label"], *([f"{style.cell(name)} {n} 9"] for n, name in enumerate(NAMES))]
    assert listed(style.save(tmp_path / "valid.txt", lines)) == (files, [[0, 9], [1, 9], [2, 9]], None, [1, 1, 1])


def test_encoder_lists_that_are_joined_or_lie_in_split_folders(tmp_path):
    files = photos(tmp_path)
    (tmp_path / "all.csv").write_text("".join(f"\ufeffphoto,class\n{name},{n}\n" for n, name in enumerate(NAMES)))
    assert listed(tmp_path / "all.csv")[:2] == (files, [[0], [1], [2]])
    lists = [Style().save(tmp_path / split / "list.txt", [["../d.png 1"]]) for split in ("train", "validation")]
    assert listed(*lists)[3] == [0, 1]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"file,label,split\nd.png,a,dev", "line 2: the split is 'dev'"),
        (b"file,label\nd.png,dog, small", "line 2: 3 cells under 2 columns"),
        (b"0\t5\td.png", "line 1: the file is not in the first column"),
        (b"e.cr2,1\nd.png,2", "line 1: 'e.cr2' is not the name of an image"),
        (b'd.png,"1,000"\nd.png,2', "line 1: the label 1,000"),
        (b"d.png,caf\xc3\xa9\nd.png,th\xe9", "line 2 is cut short or in another encoding"),
        (b"PK\3\4\0\0", "not plain text"),
    ],
)
def test_a_doubtful_encoder_table_is_refused(tmp_path, content, cause):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(UserError, match=f"list.csv.*{cause}"):
        listed(tmp_path / "list.csv")


def test_a_name_that_two_files_fit_is_not_guessed(tmp_path):
    if len(set(map(os.stat, photos(tmp_path, ["a.png", "A.png"])))) == 1:
        pytest.skip("this disk ignores case")
    (tmp_path / "list.txt").write_text("A.png 1\nA.PNG 2")
    assert listed(tmp_path / "list.txt")[0] == [tmp_path / "A.png", tmp_path / "A.PNG"]


@encodings
def test_labels_in_shards(tmp_path, encoding):
    image = photos(tmp_path)[0].read_bytes()
    with ShardWriter(tmp_path / "shards") as writer:
        writer.write("a", {"PNG": image, "cls": "3\r\n".encode(encoding)})
        writer.write("b", {"png": image, "json": '{"label":\t4, "note": "é"}'.encode(encoding)})
    (tmp_path / "shards/shard-000001.tar").symlink_to("gone")
    assert listed(tmp_path / "shards")[1] == [[3], [4]]


def grasps(root):
    catalogue = open_labels([root], GraspReading())
    assert catalogue.skipped == []
    labels = map(catalogue.label, range(len(catalogue)))
    return {label.image: (label.sentence, label.grasps.round(6).tolist()) for label in labels}


@styles
def test_grasp_tables(tmp_path, style):
    files, grasp = photos(tmp_path), [30.5, 20.25, 16.0, 6.0, -12.5]
    rows = [(name, text, *grasp) for name, text in zip(NAMES, TEXTS, strict=True)]
    style.save(tmp_path / "GRASPS.CSV", rows, ["image", "text", "x", "y", "width", "height", "angle"])
    assert grasps(tmp_path) == {file: (text, [grasp]) for file, text in zip(files, TEXTS, strict=True)}


@styles
def test_cornell_and_jacquard_labels(tmp_path, style):
    files = photos(tmp_path, ["pcd0100r.PNG", "0_cup_RGB.png"])
    style.save(tmp_path / "pcd0100cpos.TXT", [(10.5, 20.0), (40.5, 20.0), (40.5, 28.0), (10.5, 28.0)])
    style.save(tmp_path / "0_cup_grasps.txt", [(25.5, 24.0, 0.0, 30.0, 8.0)], None)
    assert grasps(tmp_path) == dict.fromkeys(files, ("grasp the object", [[25.5, 24, 30, 8, 0]]))


@encodings
def test_grasp_json_labels(tmp_path, encoding):
    files, corners = photos(tmp_path, ["1.png", "seq/01/rgb/a.PNG"]), [[10, 20], [40, 20], [40, 28], [10, 28]]
    save_json(tmp_path / "1.JSON", {"objects": [{"language": "the clé", "grasps": [corners]}]}, encoding)
    turned = [corners[place] for place in (0, 3, 2, 1)]
    item = {"image_filename": "seq\\01,a.png", "question": "the clé", "grasps": [turned], "pad": "x" * 2_000_000}
    save_json(tmp_path / "refer/multiple/validation_expressions.json", {"data": [item]}, encoding)
    assert grasps(tmp_path) == dict.fromkeys(files, ("the clé", [[25, 24, 30, 8, 0]]))


def clips(*paths):
    found = find_clips(paths, DataSettings(val_share=0))
    return {clip.name: (clip.split, *(one[:3] for one in clip.captions)) for clip in found.clips}, found.skipped


@styles
def test_motion_tables(tmp_path, style):
    names = [path.relative_to(tmp_path).as_posix() for path in photos(tmp_path, ["été 1/a b.bvh", "c.bvh"])]
    rows = [(names[0], TEXTS[0], "valid", 0.5, 1.25), (names[1], TEXTS[2], "Train", "", "")]
    name = "Captions.tsv" if style.separator == "\t" else "captions.CSV"
    style.save(tmp_path / name, rows, ["file", "caption", "split", "start", "end"])
    expected = {names[0]: ("val", (TEXTS[0], 0.5, 1.25)), names[1]: ("train", ("007", 0, 0))}
    assert clips(tmp_path) == (expected, [])


@styles
def test_humanml3d_lists_and_captions(tmp_path, style):
    photos(tmp_path, ["new_joint_vecs/007.npy", "new_joint_vecs/é 1.NPY"])
    style = replace(style, title="")
    for split, name in {"train": "007", "Validation": "é 1"}.items():
        style.save(tmp_path / f"{split}.TXT", [[name]])
        line = f"{TEXTS[0]}#clé/NOUN#{style.cell(0.5)}#{style.cell(1.5)}"
        style.save(tmp_path / "texts/texts" / f"{name}.txt", [[line]])
    caption = (TEXTS[0], 0.5, 1.5)
    assert clips(tmp_path) == ({"007.npy": ("train", caption), "é 1.npy": ("val", caption)}, [])


@pytest.mark.parametrize("one_table", [True, False])
def test_motion_follows_split_folders(tmp_path, one_table):
    names = [f"{split}/{split}{n}.bvh" for split in ("train", "valid", "test") for n in range(9)]
    photos(root := tmp_path / "test" / "takes", names)
    for home in [""] if one_table else ["train/", "valid/", "test/"]:
        rows = [(name.removeprefix(home), "walks") for name in names if name.startswith(home)]
        Style().save(root / home / "captions.csv", rows, ["file", "caption"])
    found = find_clips([tmp_path], DataSettings())
    assert {clip.data_set for clip in found.clips} == {-1}
    assert {(clip.path.parent.name, clip.split) for clip in found.clips} == {
        ("train", "train"),
        ("valid", "val"),
        ("test", "test"),
    }
    if not one_table:
        assert {split for split, _ in clips(root / "test")[0].values()} == {"train"}


@styles
def test_class_names(tmp_path, style):
    names = ["tench, Tinca tinca", "café", "007"]
    assert _class_names(replace(style, title="").save(tmp_path / "a.txt", [[name] for name in names]), 3) == names


# A camera at (-2, 1.5, -3), turned a quarter about z.
R, T, K = [0.0, -1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0], [1.5, 2.0, 3.0], [2.5, 0, 0, 0, 2.5, 0, 0, 0, 1]
MATRIX = np.column_stack([np.reshape(R, (3, 3)), T])
CAMERA_FILES = {
    "scene.TXT": [[1000, 0.5, 0.8, 0.5, 0.5, 0, 0, *MATRIX.ravel().tolist()]],
    "scene/temple_PAR.txt": [["vue é.png", *K, *R, *T]],
    "scene/vue é_P.TXT": (np.reshape(K, (3, 3)) @ MATRIX).tolist(),
}


@styles
@pytest.mark.parametrize("name", CAMERA_FILES)
def test_camera_files(tmp_path, style, name):
    photos(tmp_path, ["scene/vue é.png"])
    style.save(tmp_path / name, CAMERA_FILES[name])
    np.testing.assert_allclose(true_poses(find_scenes([tmp_path]).open(0))[0, :3, 3], [-2, 1.5, -3])


@encodings
def test_other_json_files(tmp_path, encoding):
    photos(tmp_path, ["é/1.png"])
    frames = [{"file_path": ".\\É\\1.PNG", "transform_matrix": (np.eye(4) + 1e-4 * np.eye(4, k=3)).tolist()}]
    save_json(tmp_path / "Transforms.JSON", {"frames": frames, "pad": "x" * 2_000_000}, encoding)
    assert true_poses(find_scenes([tmp_path]).open(0))[0, 0, 3] == 1e-4
    index = save_json(tmp_path / "index.json", {"é": {"context": [0], "target": [1]}}, encoding)
    assert read_index(index) == {"é": ([0], [1])}
    assert read_rest(save_json(tmp_path / "rest.json", [[0, 1e-4, 2]] * 22, encoding))[21, 1] == 1e-4

    np.save(tmp_path / "é/0.npy", np.full((4, 2, 2), 7.0))
    sample = {"id": 0, "class": "é", "features": {"vae-256": "é\\0.npy"}}
    save_json(tmp_path / "metadata.json", {"class_to_idx": {"é": 0}, "samples": [sample]}, encoding)
    assert is_original_cache(tmp_path) and OriginalCache(tmp_path).draw(0).mean() == 7


@pytest.mark.parametrize("reader", [read_index, read_rest, OriginalCache, read_joint_map])
def test_a_key_that_is_given_twice(tmp_path, reader):
    (tmp_path / "a.json").write_text('{"head": null, "head": null}')
    with pytest.raises(UserError, match="a.json.*head'? is given twice"):
        reader(tmp_path / "a.json")


SETTINGS = r"""
lr:	1e-4	# a tab on either side
wandb: yes
wandb_name: 1.10
wandb_group: no
seed: 010
steps: 1e3
out: ~/runs/café
data: [2024_05, 'my photos\cats', 2024]
"""


def assert_as_meant(config, folder):
    assert (config.lr, config.wandb, config.seed, config.steps) == (0.0001, True, 10, 1000)
    assert (config.wandb_name, config.wandb_group) == ("1.10", "no")
    assert config.data == (folder / "2024_05", folder / "my photos/cats", folder / "2024")


@encodings
def test_configs_sweeps_and_joint_maps(tmp_path, encoding):
    def saved(name, text):
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        return tmp_path / name

    config = resolve_config(EncoderConfig, {"tiny": {}}, saved("run.yaml", SETTINGS), {"preset": "tiny"})
    assert_as_meant(config, tmp_path)
    assert config.out == Path.home() / "runs/café"

    photos(tmp_path, ["2024_05/a.png", "my photos/cats/a.png", "2024/a.png"])
    base = SETTINGS.replace("out: ~/runs/café\n", "").replace("\n", "\n  ")
    sweep = saved("sweep.yaml", f"recipe: groupdiff\nbase:{base}\ngrid:\n  weight_decay: [1e-2, 0.50]\n")
    points = plan_sweep(sweep, tmp_path / "sweep")
    assert [point.config.weight_decay for point in points] == [0.01, 0.5]
    assert_as_meant(points[0].config, tmp_path)

    joint_map = saved("joints.yaml", "head:\tTête\nneck: [no, 01]\n")
    assert read_joint_map(joint_map) == {"head": ["Tête"], "neck": ["no", "01"]}


def test_paths_inside_a_list_of_data_sets_are_relative_to_the_file(tmp_path):
    (file := tmp_path / "run.yaml").write_text("datasets:\n  - {name: a, data: 'sets\\a'}\n")
    file = shutil.move(file, photos(tmp_path)[0].parent)
    (one,) = resolve_config(EncoderConfig, {"tiny": {}}, file, {"preset": "tiny"}).datasets
    assert one.data == tmp_path / "été 1/sets/a"


def test_the_same_photos_are_held_out_however_they_are_named(tmp_path):
    def held(root, wrapper, start, suffix):
        (folder := root / "photos" / wrapper).mkdir(parents=True)
        names = [f"{number}.{suffix}" for number in range(40)]
        for number, name in enumerate(names):
            Image.new("L", (32, 32), 5 * number).save(folder / name)
        (loose,) = find_sets(EncoderConfig(data=(root / "photos",), labels="clusters", val_share=0.3), World())
        (folder / "list.txt").write_text("".join(f"{start}{name} 0\n" for name in names))
        (in_list,) = find_sets(EncoderConfig(data=(folder / "list.txt",), val_share=0.3), World())
        rows = "".join(f"{start}{name},a block,16,16,8,4,0\n" for name in names)
        (folder / "grasps.csv").write_text(f"image,text,x,y,width,height,angle\n{rows}")
        grasps = training_data(open_labels([root], GraspReading()), None, GraspConfig(val_share=0.3))
        rows = [found.splits["val"].rows for found in (loose, in_list)]
        return [part.tolist() for part in (*rows, grasps.splits["val"])]

    clean = held(tmp_path / "clean", "", "", "jpg")
    assert held(tmp_path / "messy", "DCIM/100CANON", "./", "JPG") == clean and all(clean)
