"""One small data set, written in every format, must read back the same."""

import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from support import cli, contents

from researchkit.core.errors import Unreadable, UserError
from researchkit.grasp.config import GraspConfig, ReadOptions
from researchkit.grasp.data.index import identity_of, open_labels, training_data
from researchkit.grasp.data.readers import parse_cornell, parse_jacquard
from researchkit.grasp.labels import Member, open_scene, read_array, read_mask

# A grasp that closes along the line from the lower left to the upper right, spelled out by hand for each format.
GRASP, CORNERS = [30, 20, 20 * 2**0.5, 4 * 2**0.5, 45], [[18, 28], [38, 8], [42, 12], [22, 32]]
SCENES, PHOTO = [f"{number:064x}" for number in range(1, 7)], Image.new("RGB", (64, 48), "teal")
MASK = np.zeros((48, 64), np.uint8)
MASK[10:21, 20:41] = 1
DEPTH = Image.fromarray(np.full((48, 64), 800, np.uint16))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
        if content is PHOTO:  # the same picture, but no copy
            path.write_bytes(path.read_bytes() + os.fsencode(path))
    elif isinstance(content, torch.Tensor):
        torch.save(content, path)
    elif isinstance(content, np.ndarray):
        np.save(path, content)
    elif path.suffix in (".pkl", ".obj"):
        path.write_bytes(pickle.dumps(content))
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


ROWS = torch.tensor([[0.1, *GRASP[:4], 135]])


def plus(root, parts=("0_0",)):
    for scene in SCENES:
        put(root / "base/image" / f"{scene}.jpg", PHOTO)
        for id in (f"{scene}_{part}" for part in parts):
            put(root / "plus/grasp_instructions/grasp_instructions" / f"{id}.pkl", "Grasp the clé.")
            put(root / "plus/grasp_label_positive" / f"{id}.pt", ROWS)
            put(root / "plus/grasp_label_negative" / f"{id}.pt", ROWS * 2)
            put(root / "plus/part_mask" / f"{id}.npy", MASK)


def anything(root):
    for scene in SCENES:
        put(root / "image" / f"{scene}.jpg", PHOTO)
        put(root / "scene_description" / f"{scene}.pkl", ("A cup and a clé", ["cup", "clé"]))
        put(root / "positive_grasp" / f"{scene}_1.pt", ROWS)
        put(root / "mask" / f"{scene}_1.npy", MASK)


def ocid(root):
    items = []
    for number in range(6):
        folder, name = root / "ARID10/floor/seq01", f"result_{number}.png"
        instances = Image.fromarray(np.where(MASK, 300, 2).astype(np.uint16))
        for kind, picture in {"rgb": PHOTO, "depth": DEPTH, "seg_mask_instances_combi": instances}.items():
            put(folder / kind / name, picture)
        grasps = [[CORNERS[place] for place in (0, 3, 2, 1)]]
        items.append(
            {
                "image_filename": f"ARID10/floor/seq01,{name}",
                "question": "Grasp the clé.",
                "answer": 300,
                "grasps": grasps,
            }
        )
    for split, some in {"train": items[:4], "val": items[4:5], "test": items[5:]}.items():
        put(root / "refer/multiple" / f"{split}_expressions.json", {"data": some})
        put(root / "refer/unique" / f"{split}_expressions.json", {"data": some[:1]})


def cornell(root):
    for number in range(6):
        put(root / "01" / f"pcd010{number}r.png", PHOTO)
        put(root / "01" / f"pcd010{number}cpos.txt", "".join(f"{x} {y} \n" for x, y in CORNERS))
        put(root / "01" / f"pcd010{number}cneg.txt", "1 1\n5 1\n5 3\n1 3\n")


def jacquard(root):
    for view, thing in ((view, thing) for view in range(2) for thing in "abc"):
        put(root / thing / f"{view}_{thing}_RGB.png", PHOTO)
        put(root / thing / f"{view}_{thing}_mask.png", Image.fromarray(MASK * 255))
        put(root / thing / f"{view}_{thing}_perfect_depth.tiff", Image.new("F", (64, 48), 0.8))
        put(root / thing / f"{view}_{thing}_grasps.txt", f"30;20;-45;{GRASP[2]};{GRASP[3]}\n")


def tools(root):
    for number in range(6):
        thing = {"category": "clé", "language": "Grasp the clé.", "grasps": [CORNERS]}
        put(root / f"{number}.JPG", PHOTO)
        put(root / f"{number}.json", {"objects": [thing | {"mask": [[20, 10], [40, 10], [40, 20], [20, 20]]}]})


def table(root):
    for number in range(6):
        put(root / "my photos" / f"é{number}.png", PHOTO)
    put(root / "m.png", Image.fromarray(MASK))
    put(root / "d.png", DEPTH)
    rows = [
        f"my photos\\é{n}.png;Grasp the clé.;{';'.join(map(str, GRASP)).replace('.', ',')};m.png;d.png"
        for n in range(6)
    ]
    (root / "labels.csv").write_text(
        "\r\n".join(["Grasps", "Image;Text;X;Y;Width;Height;Angle;Mask;Depth", *rows]), "utf-8-sig"
    )


def foreign_shards(root):
    root.mkdir(parents=True)
    with webdataset.TarWriter(str(root / "a.tar")) as writer:
        for number, scene in enumerate(SCENES):
            photo = Image.new("RGB", PHOTO.size, (0, 128, 20 * number))
            writer.write(
                {"__key__": f"{scene}_0_1", "jpg": photo, "txt": "Grasp the clé.", "pth": ROWS, "mask.npy": MASK}
            )


FORMATS = {"grasp-anything++": plus, "grasp-anything": anything, "ocid-vlg": ocid, "cornell": cornell}
FORMATS |= {"jacquard": jacquard, "grasp-tools": tools, "csv": table, "shards": foreign_shards}


def opened(*paths, **options):
    return open_labels(paths, ReadOptions(**options))


def assert_reads_back(catalogue, format):
    assert len(catalogue) == 6 and not catalogue.skipped
    depth = format in ("ocid-vlg", "jacquard", "csv")
    for row in range(6):
        scene = open_scene(catalogue.label(row), depth)
        (target,) = scene.targets
        np.testing.assert_allclose(target.grasps, [GRASP], atol=1e-4)
        assert target.sentence == ("grasp the object" if format in ("cornell", "jacquard") else "Grasp the clé.")
        assert format == "cornell" or np.array_equal(target.mask, MASK * 255)
        assert not depth or np.allclose(scene.depth, 0.8)


def split_data(catalogue, **settings):
    return training_data(catalogue, None, GraspConfig(**settings))


def held_scenes(catalogue):
    splits = split_data(catalogue, val_share=0.4).splits
    train, val = ({catalogue.entry(row).scene for row in splits[name]} for name in ("train", "val"))
    assert train and val and not train & val
    return val


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_reads_back_also_littered_moved_and_packed(tmp_path, format):
    FORMATS[format](tmp_path / "data")
    catalogue = opened(tmp_path / "data")
    assert [source.format for source in catalogue.sources] == [format]
    assert_reads_back(pickle.loads(pickle.dumps(catalogue)), format)
    identity, held = identity_of(catalogue, np.arange(6)), held_scenes(catalogue)

    inner = shutil.move(tmp_path / "data", tmp_path / "down [1]/wrapped é")
    for file in [file for file in inner.rglob("*") if file.is_file()]:
        file.with_name(f"._{file.name}").write_bytes(b"\0\5")
    (inner / "loop").symlink_to("loop")
    moved, before = opened(inner.parent), contents(inner)
    assert identity_of(moved, np.arange(6)) == identity and held_scenes(moved) == held

    (inner / "loop").unlink()
    cli("grasp", "prepare", "--data", inner, "--out", tmp_path / "shards", "--shard-size", 4, "--json").json()
    assert_reads_back(opened(tmp_path / "shards"), format)
    assert held_scenes(opened(tmp_path / "shards")) == held and contents(inner) == before


def test_official_splits_lose_their_leaks(tmp_path):
    plus(tmp_path, parts=("0_0", "0_1", "10_0"))
    lists = tmp_path / "split/grasp-anything++"
    put(lists / "train/seen.obj", [f"{scene}_0" for scene in SCENES[:4]])
    put(lists / "test/seen.obj", [f"{SCENES[4]}_0"])
    put(lists / "test/unseen.obj", [f"{SCENES[0]}_10"])
    catalogue = opened(tmp_path / "base", tmp_path / "plus", tmp_path / "split")
    ours, theirs = (split_data(catalogue, val_share=0, split_by=by) for by in ("scene", "reference"))
    assert {name: len(rows) for name, rows in ours.splits.items()} == dict(train=6, val=0, test=3, seen=2, unseen=1)
    assert (len(ours.sample_splits.leaks), len(theirs.splits["train"]), catalogue.skipped[0][0]) == (
        2,
        8,
        "7 samples",
    )
    assert opened(tmp_path, clockwise=False).label(0).grasps[0, 4] == -45


def test_splits_by_folder_and_by_flag(tmp_path):
    for name in ("Train", "valid", "test"):
        tools(tmp_path / name)
    splits = split_data(opened(tmp_path)).splits
    assert {name: len(rows) for name, rows in splits.items()} == dict(train=6, val=6, test=6)
    given = training_data(opened(tmp_path / "test"), opened(tmp_path / "Train"), GraspConfig()).splits
    assert (given["train"].tolist(), given["val"].tolist()) == (list(range(6)), list(range(6, 12)))


def test_members_of_any_name_and_a_photo_with_two_sentences(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for number in range(12):
            photo = Image.new("RGB", (64, 48), (number // 2, 0, 0))
            writer.write(
                {"__key__": str(number), "pic.png": photo, "json": {"sentence": "it"}, "boxes.npy": ROWS.numpy()}
            )
    with pytest.raises(UserError, match="--members image=EXTENSION"):
        opened(tmp_path)
    catalogue = opened(tmp_path / "a.tar", members=("image=pic.png", "grasps=boxes.npy"))
    assert catalogue.label(3).sentence == "it" and len(split_data(catalogue).splits["val"]) % 2 == 0


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def skipped_by_inspect(data):
    facts = cli("grasp", "inspect", "--data", data, "--json").json()
    return facts["samples"], " | ".join(f"{one['path']}: {one['reason']}" for one in facts["skipped"])


def test_labels_never_run_code(tmp_path):
    plus(root := tmp_path / "data")
    trap, ids = Trap(tmp_path / "ran"), [f"{scene}_0_0" for scene in SCENES]
    put(root / f"plus/grasp_instructions/grasp_instructions/{ids[0]}.pkl", trap)
    torch.save(trap, root / f"plus/grasp_label_positive/{ids[1]}.pt")
    put(root / f"plus/part_mask/{ids[2]}.npy", np.array([trap]))
    put(root / f"plus/grasp_label_positive/{ids[3]}.pt", ROWS / 200)
    (root / f"base/image/{SCENES[4]}.jpg").unlink()
    samples, skipped = skipped_by_inspect(root)
    assert samples == 1 and all(id in skipped for id in ids[:5]) and "not pixels" in skipped
    put(root / "test/seen.obj", trap)
    assert cli("grasp", "inspect", "--data", root).status == 2 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("row", "cause"), [("0.5,0.4,0.2,0.1,{}0", "not shares"), ("30,20,9,4,1.{}", "radians")])
def test_a_table_in_other_units_is_refused(tmp_path, row, cause):
    put(tmp_path / "a.png", PHOTO)
    rows = [f"a.png,it,{row.format(number)}" for number in range(1, 7)]
    put(tmp_path / "labels.csv", "\n".join(["image,text,x,y,width,height,angle", *rows]))
    with pytest.raises(UserError, match=cause):
        opened(tmp_path)


def test_bad_samples_are_skipped_and_listed(tmp_path):
    tools(tmp_path), cornell(tmp_path), table(tmp_path / "own")
    good = json.loads((tmp_path / "0.json").read_text())["objects"][0]
    put(tmp_path / "0.json", {"objects": [good, good | {"grasps": []}, good | {"language": " "}, 7]})
    put(tmp_path / "1.json", '{"objects": [')
    put(tmp_path / "2.json", {"objects": [good | {"grasps": [np.add(CORNERS, 900).tolist()]}]})
    (tmp_path / "3.JPG").unlink()
    put(tmp_path / "01/pcd0100cpos.txt", "NaN NaN\n1 1\n2 2\n3 3\n" + "".join(f"{x} {y}\n" for x, y in CORNERS))
    put(tmp_path / "01/pcd0101cpos.txt", "1 1\n")
    put(tmp_path / "own/more.csv", "image,text,x,y,width,height,angle\nm.png,it,nan,1,1,1,0\nno.png,it,1,1,1,1,0\n")
    samples, skipped = skipped_by_inspect(tmp_path)
    expected = [
        "object 1: the object has no",
        "object 2: the sentence",
        "object 3",
        "1.json: the file is not valid JSON",
        "outside",
    ]
    expected += [
        "3.json: its photo",
        "pcd0100: 1 rectangles with NaN",
        "four lines",
        "line 2: x is",
        "line 3: the image",
    ]
    assert samples == 3 + 5 + 6 and [text for text in expected if text not in skipped] == []


def test_packing_resumes_and_damaged_shards_are_listed(tmp_path):
    tools(tmp_path / "data")
    command = ("grasp", "prepare", "--data", tmp_path / "data", "--out", tmp_path / "shards", "--shard-size", 2)
    assert cli(*command, "--json").json()["shards"] == 3
    whole, (first, second, _) = contents(tmp_path / "shards"), sorted((tmp_path / "shards").iterdir())
    first.unlink()
    assert "only 2 of this set's 3 shards" in skipped_by_inspect(tmp_path / "shards")[1]
    assert cli(*command).status == 0 and contents(tmp_path / "shards") == whole
    second.write_bytes(second.read_bytes()[:3000])
    samples, skipped = skipped_by_inspect(tmp_path / "shards")
    assert samples == 4 and f"{second}: the shard is cut short" in skipped
    assert "not a shard of this data" in cli(*command, "--limit", 3).err


@pytest.mark.parametrize(
    "text",
    [
        "1.5;2;30;4;5",
        "1,5;2;30;4;5;\n\n",
        "1.5,2,30,4,5",
        '"1.5";"2";"30";"4";"5"',
        "1.5\t2\t30\t4\t5",
        "1.5, 2, 30, 4, 5",
    ],
)
def test_label_lines_as_other_programs_save_them(text):
    assert parse_jacquard(text).tolist() == [[1.5, 2, 4, 5, -30]]


@pytest.mark.parametrize("mode, format", [("1", "PNG"), ("P", "PNG"), ("RGB", "JPEG"), ("alpha", "PNG")])
def test_masks_as_editors_save_them(mode, format):
    mask = Image.fromarray(MASK * 255)
    mask = Image.merge("RGBA", [*PHOTO.split(), mask]) if mode == "alpha" else mask.convert(mode)
    mask.save(buffer := io.BytesIO(), format)
    assert np.array_equal(read_mask(Member("mask", buffer.getvalue()), (64, 48)), MASK * 255)
    with pytest.raises(Unreadable, match="mask"):
        read_array(Member("mask", buffer.getvalue()[:60]))


def test_real_samples(shared):
    root = shared / "data/grasp"
    catalogue = opened(root / "restricted/jacquard", root / "grasp_tools")
    on_object = []
    for row in range(0, len(catalogue), 3):
        (target,) = open_scene(catalogue.label(row)).targets
        # The fingers start off the object. With the angle's sign mixed up, they would often be on it.
        x, y, width, _, angle = target.grasps[:, :, None].transpose(1, 0, 2)
        for sign in (1, -1):
            reach = width / 2 * np.array([-1, 1])
            columns, rows = x + reach * np.cos(np.radians(angle)), y - sign * reach * np.sin(np.radians(angle))
            on_object.append(
                np.asarray(target.mask)[rows.astype(int).clip(0, 719), columns.astype(int)].mean() / 255
            )
    ours, mirrored = np.reshape(on_object, (-1, 2)).mean(0)
    assert ours < 0.1 and mirrored > 2 * ours
    assert all(len(parse_cornell(file.read_text())) > 5 for file in (root / "restricted/cornell_style").iterdir())
