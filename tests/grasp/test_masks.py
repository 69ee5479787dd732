"""Masks as tools save them, and what becomes of their pixels to ignore."""

import io
import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter
from scipy.ndimage import binary_dilation
from support import cli, succeed

import researchkit as rk
from researchkit.core.errors import Unreadable, UserError
from researchkit.grasp.config import ReadOptions
from researchkit.grasp.data.index import misread_masks, open_labels
from researchkit.grasp.labels import Member, open_scene, stored_regions
from researchkit.grasp.metrics import score_question
from researchkit.grasp.model.geometry import Target
from researchkit.grasp.model.maps import TargetCoder
from researchkit.grasp.objective import grasp_losses, reference_losses
from researchkit.grasp.recipe import Grasp

SIZE = (150, 110)
CREAM = (224, 224, 192)


def drawn(method, *arguments, **options):
    canvas = Image.new("1", SIZE)
    getattr(ImageDraw.Draw(canvas), method)(*arguments, fill=1, **options)
    return np.asarray(canvas)


BLOCK = drawn("rectangle", [37, 29, 96, 68])
BAND = binary_dilation(BLOCK, np.ones((5, 5))) & ~BLOCK
OTHER = drawn("ellipse", [110, 70, 140, 100])
SHAPES = {
    "block": BLOCK,
    "disc": drawn("ellipse", [20, 9, 111, 93]),
    "wire": drawn("line", [9, 15, 140, 90], width=2),
    "bead": drawn("ellipse", [60, 51, 67, 58]),
    "close-up": drawn("ellipse", [-12, -12, 161, 121]),
}


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def painted(where, colour):
    pixels = where[..., None] * np.uint8(colour)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def grey(values):
    return Image.fromarray(np.uint8(values))


def indexed(indices, colours, **info):
    image = grey(indices)
    image.putpalette([part for index in range(256) for part in colours.get(index, (0, 0, 0))])
    image.info |= info
    return image


def regions(data, value=None):
    return stored_regions(Member("mask", data), value)


VOC = indexed(BLOCK + 255 * BAND, {1: (128, 0, 0), 255: CREAM})
PLAIN = {
    "palette": indexed(BLOCK, {1: (128, 0, 0)}),
    "white at index 0": indexed(~BLOCK, {0: (255, 255, 255)}),
    "red at index 0": indexed(~BLOCK, {0: (128, 0, 0)}),
    "255 alone in a palette": indexed(255 * BLOCK, {255: CREAM}),
    "all entries black": indexed(BLOCK, {}),
    "red on white": indexed(~BLOCK, {0: (200, 0, 0), 1: (255, 255, 255)}),
    "black on white": indexed(BLOCK, {0: (255, 255, 255)}),
    "transparent index 1": indexed(~BLOCK, {0: (0, 0, 0), 1: (255, 255, 255)}, transparency=1),
    "transparent object": indexed(BLOCK, {1: (255, 0, 0)}, transparency=1),
    "half-transparent paint": painted(BLOCK, [255, 0, 0, 100]),
    "0 and 1": grey(BLOCK),
    "0 and 255": grey(255 * BLOCK),
    "16 bits": Image.fromarray(BLOCK * np.uint16(300)),
    "specks of 1": grey(np.maximum(255 * BLOCK, (np.indices(BLOCK.shape) % 9 == 0).all(0))),
    "soft rim": grey(np.maximum(255 * BLOCK, 20 * binary_dilation(BLOCK))),
}
IGNORING = {
    "VOC": VOC,
    "VOC, reordered": VOC.remap_palette([255, 1, 0]),
    "VOC as RGB": VOC.convert("RGB"),
    "VOC, transparent": indexed(BLOCK + 255 * BAND, {1: (128, 0, 0), 255: CREAM}, transparency=0),
    "white outline": indexed(15 * BLOCK + 255 * BAND, {15: (192, 128, 128), 255: (255, 255, 255)}),
    "grey": grey(BLOCK + 255 * BAND),
    "grey, class 150": grey(150 * BLOCK + 255 * BAND),
    "grey, reordered": indexed(2 * BLOCK + ~(BLOCK | BAND), {0: (255, 255, 255), 2: (1, 1, 1)}),
}


@pytest.mark.parametrize("name", PLAIN)
def test_lossless_masks_are_exact(name):
    inside, ignored = regions(saved(PLAIN[name]))
    assert np.array_equal(inside, BLOCK) and ignored is None


@pytest.mark.parametrize("name", IGNORING)
def test_an_outline_of_255_is_ignored(name):
    inside, ignored = regions(saved(IGNORING[name]))
    assert np.array_equal(inside, BLOCK) and np.array_equal(ignored, BAND)


@pytest.mark.parametrize("shape", SHAPES)
def test_ignored_pixels_around_any_shape_or_away_from_it(shape):
    where = SHAPES[shape]
    for void in (binary_dilation(where, np.ones((3, 3))) & ~where, drawn("rectangle", [0, 0, 4, 4]) & ~where):
        inside, ignored = regions(saved(grey(where + 255 * void)))
        assert np.array_equal(inside, where) and np.array_equal(ignored, void)


def test_several_labels_are_all_the_object_unless_one_is_named():
    data = saved(grey(3 * BLOCK + 200 * OTHER))
    assert np.array_equal(regions(data).inside, BLOCK | OTHER)
    assert np.array_equal(regions(data, 200).inside, OTHER)
    lossy = regions(saved(grey(70 * BLOCK + 255 * OTHER), "JPEG")).inside
    assert (lossy != BLOCK | OTHER).sum() < 10


@pytest.mark.parametrize("colour", [[255], [128], [40], [128, 0, 0], [0, 0, 255], [30, 200, 90]], ids=str)
@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
def test_lossy_masks_also_saved_again_as_png(format, colour):
    for name, where in SHAPES.items():
        data = saved(painted(where, colour), format, quality=85)
        for copy in (data, saved(Image.open(io.BytesIO(data)))):
            inside, ignored = regions(copy)
            allowed = 0.1 if name in ("wire", "bead") else 0.01
            assert ignored is None and (inside != where).sum() <= allowed * where.sum(), name


def test_a_blurred_mask_ends_half_way():
    blurred = grey(90 * SHAPES["disc"]).filter(ImageFilter.GaussianBlur(2))
    assert regions(saved(blurred)).inside.sum() == pytest.approx(SHAPES["disc"].sum(), rel=0.02)


def test_a_file_that_is_no_picture_is_named_without_an_address():
    with pytest.raises(Unreadable, match="^mask: .*its format is unknown"):
        regions(b"plain words")


def write_table(folder, masks):
    """A photo for each of the `masks`, which are bytes by file name. A sample's sentence is that name."""
    folder.mkdir()
    rows = ["image,text,x,y,width,height,angle,mask"]
    for number, (name, data) in enumerate(masks.items()):
        Image.new("RGB", SIZE, (number, 90, 90)).save(folder / f"{number}.png")
        (folder / name).write_bytes(data)
        rows.append(f"{number}.png,{name},66,48,50,16,90,{name}")
    (folder / "grasps.csv").write_text("\n".join(rows))
    return folder


MISREAD = {
    "outlined.png": saved(VOC),
    "white_first.png": saved(PLAIN["white at index 0"]),
    "grey.jpg": saved(painted(BLOCK, [128]), "JPEG"),
    "dark_red.jpg": saved(painted(BLOCK, [128, 0, 0]), "JPEG"),
}
CONTROLS = {"palette.png": saved(PLAIN["palette"]), "white.jpg": saved(painted(BLOCK, [255]), "JPEG")}


def test_shards_hold_exactly_the_object_and_keep_what_is_ignored(tmp_path):
    data = write_table(tmp_path / "data", MISREAD | CONTROLS)
    succeed(cli("grasp", "prepare", "--data", data, "--out", tmp_path / "shards"))
    catalogue = open_labels([tmp_path / "shards"], ReadOptions())
    assert len(catalogue) == 6 and not catalogue.skipped
    for label in map(catalogue.label, range(6)):
        area = np.count_nonzero(Image.open(io.BytesIO(label.mask.data)))
        assert area == pytest.approx(2400, rel=0.01 if label.sentence in ("grey.jpg", "dark_red.jpg") else 0)
        ignored = open_scene(label).targets[0].ignored
        assert np.array_equal(ignored, 255 * BAND) if label.sentence == "outlined.png" else ignored is None


@pytest.mark.parametrize("reference", [False, True])
def test_ignored_pixels_count_in_neither_the_loss_nor_the_iou(reference):
    coder = TargetCoder(160, reference=reference)
    frame = coder.frame(SIZE)
    void = drawn("rectangle", [105, 0, 149, 109])
    target = Target("it", np.array([[66, 48, 50, 16, 0.0]]), grey(255 * BLOCK), grey(255 * void))
    maps = torch.from_numpy(coder.targets(target, frame))[None]
    scored = torch.from_numpy(coder.scored(target, frame))[None]
    right = 20 * maps - 10
    spilled = right.clone()
    spilled[0, 0, 8:32, 31:] = 10
    losses = reference_losses if reference else grasp_losses

    def loss(raw, **weights):
        return losses(raw, maps, maps[:, 1], **weights)["mask"].item()

    def iou(raw):
        return score_question(raw[0].numpy(), target, frame, coder, "mask")["mask_iou"]

    assert loss(spilled, scored=scored) == loss(right, scored=scored) and loss(spilled) > 5 * loss(right)
    assert iou(spilled) == iou(right) > 0.8


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    settings = Grasp.example(tmp_path_factory.mktemp("example") / "data").settings
    settings |= {"steps": 1, "eval_every": 0, "device": "cpu", "batch_size": 2}
    return lambda data, **more: rk.learner("grasp", data=data, **settings | more)


def test_training_hands_the_weights_to_a_loss_that_takes_them(tmp_path, learner):
    seen = []

    def loss(raw, targets, focus, scored=None):
        seen.append(scored)
        return grasp_losses(raw, targets, focus, scored)

    data = write_table(tmp_path / "data", {f"m{number}.png": saved(VOC) for number in range(4)})
    learner(data, out=tmp_path / "run", loss=loss, rotation=30).run()
    assert seen and all(scored.min() < 0.9 < scored.mean() for scored in seen)


def test_only_masks_that_the_first_release_misread_are_reported(tmp_path):
    outline = {"shapes": [{"label": "it", "points": [[37, 29], [96, 29], [96, 68]]}]}
    changed = MISREAD | {"drawn.json": json.dumps(outline).encode()}
    data = write_table(tmp_path / "data", changed | CONTROLS | {"broken.png": b"?", "broken.json": b"{"})
    catalogue = open_labels([data], ReadOptions())
    assert set(dict(misread_masks(catalogue, np.arange(9)))) == {str(data / name) for name in changed}


def test_a_first_release_run_on_misread_masks_must_be_forked(tmp_path, learner):
    data = write_table(tmp_path / "data", MISREAD)
    learner(data, out=tmp_path / "run", reader_version=1).run()
    with pytest.raises(UserError, match=r"cannot resume .*\.(png|jpg).*--fork-from"):
        learner(data, out=tmp_path / "run", reader_version=1, steps=2).run()


def test_shards_of_the_first_release_are_not_reused(tmp_path, learner):
    data = write_table(tmp_path / "data", MISREAD)
    succeed(cli("grasp", "prepare", "--data", data, "--out", tmp_path / "shards"))
    (shard,) = (tmp_path / "shards").glob("*.tar")
    with tarfile.open(shard) as tar:
        members = [(member, tar.extractfile(member).read()) for member in tar]
    with tarfile.open(shard, "w") as tar:
        for member, content in members:
            content = content.replace(b', "reader_version": "2"', b"")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    with pytest.raises(UserError, match="0.1.0 packed these shards"):
        learner(shard.parent, out=tmp_path / "run").run()
    assert "0.1.0 packed" in cli("grasp", "prepare", "--data", shard.parent, "--out", tmp_path / "again").err
    assert learner(shard.parent, out=tmp_path / "old", reader_version=1).run().step == 1
