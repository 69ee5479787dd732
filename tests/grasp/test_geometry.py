"""Rectangles, maps and moves against independent truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from shapely import Polygon
from skimage.draw import polygon
from skimage.feature import peak_local_max

from researchkit.grasp.data.feed import Augmentation, augmented, mirrored_sentence
from researchkit.grasp.metrics import PROTOCOLS, hits, score_question
from researchkit.grasp.model.geometry import (
    Scene,
    Target,
    angle_error,
    fitted,
    from_corners,
    iou,
    letterbox,
    shift,
    to_corners,
    warp,
)
from researchkit.grasp.model.maps import TargetCoder, draw_maps, find_peaks, rasterise
from researchkit.grasp.tabletop import tabletop


def by_shapely(first, second):
    a, b = Polygon(to_corners(first)), Polygon(to_corners(second))
    return a.intersection(b, grid_size=1e-9).area / a.union(b, grid_size=1e-9).area


def test_iou_agrees_with_shapely():
    first, second = np.random.default_rng(0).uniform([0, 0, 1, 1, -90], [60, 60, 120, 60, 90], (2, 2000, 5))
    expected = np.array(list(map(by_shapely, first, second)))
    assert (expected == 0).any() and (expected > 0.5).any()
    np.testing.assert_allclose(iou(first, second), expected, atol=1e-8)


on_a_grid = st.tuples(*[st.integers(0, 4)] * 2, *[st.integers(1, 6)] * 2, st.sampled_from([-90, -45, 0, 45, 90]))


@given(on_a_grid, on_a_grid)
def test_iou_of_touching_nested_and_equal_rectangles(first, second):
    assert iou(first, second) == pytest.approx(by_shapely(first, second), abs=1e-7)
    back = from_corners(to_corners(first))
    assert back[:4] == pytest.approx(first[:4], abs=1e-9) and angle_error(back[4], first[4]) < 1e-9


def test_mirrored_angles_fail_and_the_right_edge_passes():
    label, mirrored, far = np.array(
        [[[200, 200, 40, 20, 45.0]], [[200, 200, 40, 20, -45]], [[600, 500, 40, 20, 89]]]
    )
    assert (
        iou(label, mirrored) > 0.25 and not hits(mirrored, label)[0] and hits(mirrored, label, PROTOCOLS["crog"])[0]
    )
    assert hits(far, far)[0] and hits(far * [1, 1, 1, 1, -1], far)[0] and not hits(far, far, PROTOCOLS["crog"])[0]


def test_painting_and_peaks_agree_with_scikit_image():
    rng = np.random.default_rng(0)
    for corners in to_corners(rng.uniform([0, 0, 1, 1, -90], [50, 40, 40, 20, 90], (100, 5))):
        for points in (corners, np.trunc(corners)):
            theirs = polygon(points[:, 1], points[:, 0], (40, 50))
            assert set(zip(*rasterise(points, (50, 40)), strict=True)) == set(zip(*theirs, strict=True))
    for distance in (2, 20):
        quality = rng.random((90, 120), np.float32)
        expected = peak_local_max(quality, min_distance=distance, threshold_abs=0.4, num_peaks=5)
        np.testing.assert_array_equal(find_peaks(quality, 5, distance, 0.4, distance), expected)


def perfect(coder, target, frame):
    """The raw outputs that mean exactly the targets."""
    raw = coder.targets(target, frame)
    chance = raw[:2].clip(1e-6, 1 - 1e-6)
    return np.concatenate([np.log(chance / (1 - chance)) + 3, raw[2:]])


@given(st.sampled_from([(640, 480), (416, 416), (1280, 720), (300, 900)]), st.integers(1, 30), st.integers(0, 999))
def test_perfect_maps_decode_to_a_correct_grasp(photo, count, seed):
    unit = max(photo) / 640
    low, high = [8, 8, 25 * unit, 20 * unit, -90], [photo[0] - 8, photo[1] - 8, 200 * unit, 20 * unit, 90]
    grasps = np.random.default_rng(seed).uniform(low, high, (count, 5))
    coder = TargetCoder(416, square=bool(seed % 2), jaw=13)
    frame = coder.frame(photo)
    found = coder.grasps(perfect(coder, Target("it", grasps), frame), frame, 5)
    assert hits(found, grasps)[0] and iou(found[0, :5], grasps).max() > 0.6
    assert (np.diff(found[:, 5]) <= 0).all()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_perfect_maps_score_under_every_protocol(protocol):
    scene, coder = tabletop(np.random.default_rng(0), size=(448, 320)), TargetCoder(416, jaw=18)
    frame = coder.frame(scene.image.size)
    own, other = (perfect(coder, target, frame) for target in scene.targets[:2])
    right, wrong = (
        score_question(raw, scene.targets[0], frame, coder, "both", PROTOCOLS[protocol]) for raw in (own, other)
    )
    assert right["j1"] == 1 and right["mask_iou"] > 0.8 and wrong["j5"] == wrong["mask_iou"] == 0


def test_grasps_off_the_canvas_draw_nothing():
    assert not draw_maps(np.array([[-500, 20, 30, 10, 0.0], [-400, 900, 30, 10, 0]]), (64, 32)).any()


@given(st.integers(0, 999))
def test_augmentation_moves_rectangles_with_the_pixels(seed):
    grasp = np.array([[250, 60, 60, 30, 25.0]])
    ImageDraw.Draw(mask := Image.new("L", (320, 200))).polygon(to_corners(grasp).ravel().tolist(), 255)
    scene = Scene(mask.convert("RGB"), (Target("the bar", grasp, mask),), mask.convert("F"))
    moved = augmented(scene, (192, 128), Augmentation(True, 180, 0.3), np.random.default_rng(seed))
    expected = np.zeros((128, 192), bool)
    expected[rasterise(to_corners(moved.targets[0].grasps[0]), (192, 128))] = True
    for picture in (moved.image.getchannel(2), moved.targets[0].mask, moved.depth):
        found = np.asarray(picture) > 127
        assert (found & expected).sum() / (found | expected).sum() > 0.85


@given(st.lists(st.sampled_from(["left", "Right", "leftmost", "bright", "RIGHT-hand", "cup", ","])).map(" ".join))
def test_mirroring_twice_restores_a_sentence(sentence):
    assert mirrored_sentence(mirrored_sentence(sentence)) == sentence
    assert mirrored_sentence(sentence).count("bright") == sentence.count("bright")


def test_an_idiom_is_not_mirrored():
    assert Augmentation(True, 90).allowed_by("the cup right next to the box") == Augmentation()


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("photo", [(96, 72), (64, 40), (100, 333)])
def test_a_letterbox_is_the_resized_photo_without_interpolating_again(mode, photo, monkeypatch):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*photo[::-1], 3), dtype=np.uint8)).convert(
        mode
    )
    matrix, (width, height) = letterbox(photo, (64, 64)), fitted(photo, (64, 64))
    interpolated = np.array(warp(image, shift(1e-7, 0) @ matrix, (64, 64)), int)
    monkeypatch.delattr(Image.Image, "transform")
    pasted = warp(image, matrix, (64, 64))
    assert np.abs(np.array(pasted) - interpolated).max() <= 1
    left, top = (64 - width) // 2, (64 - height) // 2
    resized = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
    np.testing.assert_array_equal(pasted.crop((left, top, left + width, top + height)), resized)
