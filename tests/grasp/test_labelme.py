"""LabelMe files, as the masks of a table and as whole labels."""

import base64
import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import cli, succeed

from researchkit.core.errors import UserError
from researchkit.grasp.config import ReadOptions
from researchkit.grasp.data.index import open_labels
from researchkit.grasp.labels import NO_LANGUAGE, open_scene

CORNERS = [[20, 30], [79, 30], [79, 69], [20, 69]]  # 2,400 pixels
BOX = (20, 30, 80, 70)


def shape(label, kind, points, group=None, **more):
    return {"label": label, "points": points, "group_id": group, "shape_type": kind, "flags": {}, **more}


def grasp(x=50, y=50, group=None):
    """One that opens by 50 pixels, upright."""
    return shape("grasp", "polygon", [[x - 8, y + 25], [x - 8, y - 25], [x + 8, y - 25], [x + 8, y + 25]], group)


def encoded(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


BLOCK = shape("the red block", "polygon", CORNERS)
BALL = shape("ball", "circle", [[140, 50], [140, 70]])


def write(folder, name, shapes, photo=(180, 100), **facts):
    if photo:
        Image.new("RGB", photo, (sum(name.encode()) % 256, 0, 0)).save(folder / f"{name}.png")
    content = {"version": "5.5.0", "shapes": shapes, "imagePath": f"{name}.png", "imageData": None}
    (folder / f"{name}.json").write_text(json.dumps(content | {"imageWidth": 180, "imageHeight": 100} | facts))


def write_table(folder, *rows):
    lines = [f"{name}.png,{text},50,50,50,16,90,{name}.json,{category}" for name, text, category in rows]
    (folder / "grasps.csv").write_text("\n".join(["image,text,x,y,width,height,angle,mask,category", *lines]))


def targets(folder):
    catalogue = pickle.loads(pickle.dumps(open_labels([folder], ReadOptions())))
    assert not catalogue.skipped
    return [open_scene(catalogue.label(row)).targets[0] for row in range(len(catalogue))]


def inspected(folder):
    return cli("grasp", "inspect", "--data", folder, "--json").json()


OUTLINES = [
    BLOCK,
    shape("the red block", "rectangle", [CORNERS[2], CORNERS[0]]),
    shape("the red block", "rectangle", [CORNERS[1], CORNERS[3]]),
    shape("the red block", "rectangle", CORNERS),
    shape("the red block", "oriented_rectangle", CORNERS),
    shape("the red block", "mask", [CORNERS[0], CORNERS[2]], mask=encoded(Image.new("L", (60, 40), 1))),
]


@pytest.mark.parametrize("as_masks", [False, True])
def test_every_kind_of_outline(tmp_path, as_masks):
    for number, outline in enumerate(OUTLINES):
        write(tmp_path, f"p{number}", [outline, grasp()] if number % 2 or not as_masks else [outline])
    if as_masks:
        write_table(tmp_path, *[(f"p{number}", "hand it over", "") for number in range(6)])
    facts = inspected(tmp_path)
    assert (facts["samples"], facts["skipped"], facts["format"]) == (6, [], "csv" if as_masks else "labelme")
    for target in targets(tmp_path):
        assert target.sentence == ("hand it over" if as_masks else "the red block")
        assert target.mask.getbbox() == BOX and np.count_nonzero(target.mask) == 2400
        np.testing.assert_allclose(target.grasps, [[50, 50, 50, 16, -90]])


def test_grasps_find_their_objects_by_group_or_by_place(tmp_path):
    tray = shape("tray", "rectangle", [[0, 0], [110, 99]])
    ignore = shape("__ignore__", "rectangle", [[15, 25], [84, 74]])
    shapes = [grasp(), grasp(140), grasp(60, group=0), tray, ignore, BLOCK, BALL | {"group_id": 0}]
    write(tmp_path, "a", [*shapes, shape("tip", "point", [[3, 3]])])
    ball, block = targets(tmp_path)
    assert (ball.grasps[:, 0].tolist(), block.grasps[:, 0].tolist()) == ([140, 60], [50])
    assert np.count_nonzero(ball.mask) == pytest.approx(np.pi * 20.5**2, rel=0.02)
    assert np.count_nonzero(block.ignored) == 70 * 50 - 2400


def test_grasps_alone_have_no_language(tmp_path):
    write(tmp_path, "a", [grasp()])
    assert [(target.sentence, target.mask) for target in targets(tmp_path)] == [(NO_LANGUAGE, None)]


def test_a_row_gets_the_object_that_it_names(tmp_path):
    write(tmp_path, "a", [BLOCK, BALL])
    write_table(tmp_path, ("a", "Lift the Red block", ""), ("a", "the round one", "Ball"))
    assert [target.mask.getbbox() for target in targets(tmp_path)] == [BOX, (120, 30, 161, 71)]


def test_photos_elsewhere_renamed_or_embedded_also_when_packed(tmp_path):
    data = tmp_path / "data"
    for name in ("labels", "Photos"):
        (data / name).mkdir(parents=True)
    Image.new("RGB", (180, 100)).save(data / "Photos/x.png")
    shapes = [BLOCK, grasp()]
    write(data / "labels", "a", shapes, photo=None, imagePath=r"..\photos\x.png")
    write(data / "labels", "b", shapes, imagePath=r"C:\Users\me\before.png")
    write(data / "labels", "c", shapes, photo=None, imageData=encoded(Image.new("RGB", (180, 100), "blue")))
    succeed(cli("grasp", "prepare", "--data", data, "--out", tmp_path / "shards"))
    for folder in (data, tmp_path / "shards"):
        assert [target.mask.getbbox() for target in targets(folder)] == [BOX] * 3


def test_shapes_are_scaled_with_a_resized_photo(tmp_path):
    write(tmp_path, "a", [BLOCK, grasp()], photo=(360, 200))
    (target,) = targets(tmp_path)
    assert target.mask.getbbox() == (40, 60, 160, 140)
    np.testing.assert_allclose(target.grasps, [[100.5, 100.5, 100, 32, -90]])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_turned_photos_labelled_upright_or_as_stored(tmp_path, orientation):
    stored = Image.new("L", (180, 100))
    stored.paste(255, BOX)
    exif = Image.Exif()
    exif[274] = orientation
    for name in "ab":
        stored.save(tmp_path / f"{name}.jpg", exif=exif)
    left, top, right, bottom = box = (
        ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).point(lambda value: value > 127).getbbox()
    )
    upright = [shape("it", "rectangle", [[left, top], [right - 1, bottom - 1]]), grasp(left + 20, top + 30)]
    write(tmp_path, "a", upright, photo=None, imageWidth=100, imageHeight=180)
    write(tmp_path, "b", [BLOCK, grasp()], photo=None)
    for target, angle in zip(targets(tmp_path), (-90, 0), strict=True):
        assert target.mask.getbbox() == box
        np.testing.assert_allclose(target.grasps, [[left + 20, top + 30, 50, 16, angle]], atol=1)


def test_each_bad_file_is_listed_once_with_its_cause(tmp_path):
    causes = {
        "has no grasp": [BLOCK],
        "a grasp is a rectangle of 2 points": [BLOCK, shape("grasp", "rectangle", CORNERS[::2])],
        "lies on no outline": [BLOCK, BALL, grasp(100)],
        "outlines 'ball', 'the red block'": [BLOCK, BALL],
        "outlines no object": [],
        "its format is unknown": [shape("it", "mask", CORNERS[::2], mask="AAAA")],
    }
    for number, shapes in enumerate(causes.values()):
        write(tmp_path, f"p{number}", shapes)
    write(tmp_path, "p6", [BLOCK, grasp()], photo=(100, 100))
    write(tmp_path, "p7", [BLOCK, grasp()], photo=None)
    for name in ("p8", "p9", "sound"):
        write(tmp_path, name, [BLOCK, grasp()])
    for name in ("p8", "p9"):
        (tmp_path / f"{name}.json").write_text('{"shapes": [')
    write_table(tmp_path, *[(f"p{number}", text, "") for number in (3, 4, 5, 8) for text in ("this", "that")])
    skipped = sorted((one["path"], one["reason"]) for one in inspected(tmp_path)["skipped"])
    assert [path for path, _ in skipped] == [str(tmp_path / f"p{number}.json") for number in range(10)]
    expected = [*causes, "drawn on 180 × 100", "p7.png, is missing", "not valid JSON", "not valid JSON"]
    for cause, (_, reason) in zip(expected, skipped, strict=True):
        assert cause in reason and " at 0x" not in reason


def test_outlines_alone_are_told_what_to_add(tmp_path):
    write(tmp_path, "a", [BLOCK])
    with pytest.raises(UserError, match="LabelMe file has no grasp; draw a polygon of four corners"):
        targets(tmp_path)


def test_json_keys_in_another_case(tmp_path):
    write(tmp_path, "a", [BLOCK, grasp()])
    write(tmp_path, "b", [])
    (tmp_path / "a.json").write_text((tmp_path / "a.json").read_text().upper().replace("NULL", "null"))
    tool = {"Language": "it", "Grasps": [grasp()["points"]], "Mask": CORNERS}
    (tmp_path / "b.json").write_text(json.dumps({"Objects": [tool]}))
    assert [target.mask.getbbox() for target in targets(tmp_path)] == [BOX, BOX]
