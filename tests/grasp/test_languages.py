"""Augmentation never makes a sentence untrue, in any language."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import researchkit as rk
from researchkit.engine.feeds import Row
from researchkit.grasp.config import GraspConfig


def shown(folder, sentence, **settings):
    """For 24 draws of a red block on the left: the sentence, and whether the block is still on the left."""
    rows = ["image,text,x,y,width,height,angle,mask,category"]
    for number in range(6):
        photo, mask = Image.new("RGB", (64, 64), (200, 200, 200 + number)), Image.new("L", (64, 64))
        ImageDraw.Draw(photo).rectangle((6, 26, 18, 38), "red")
        ImageDraw.Draw(mask).rectangle((6, 26, 18, 38), 255)
        photo.save(folder / f"{number}.png")
        mask.save(folder / f"{number}_mask.png")
        rows.append(f"{number}.png,{sentence},12,32,16,8,0,{number}_mask.png,kind {number % 2}")
    (folder / "grasps.csv").write_text("\n".join(rows), "utf-8")
    learn = rk.learner("grasp", data=folder, val_share=0, **GraspConfig.small_network, **settings)
    found = set()
    for step in range(24):
        sample = learn.dls.train_ds.load(Row("samples", 0, step=step))
        quality = sample["targets"][0, 1]
        column = np.unravel_index(quality.argmax(), quality.shape)[1]
        found.add((sample["sentences"][0], bool(column < quality.shape[1] / 2)))
    return found


@pytest.mark.parametrize("paste", [0, 3])
@pytest.mark.parametrize("sentence", ["der linke Klotz", "左边的积木", "kitalu cha kushoto"])
def test_a_sentence_that_cannot_be_mirrored_is_not(tmp_path, sentence, paste):
    assert shown(tmp_path, sentence, paste=paste) == {(sentence, True)}


def test_english_is_still_mirrored_and_turned(tmp_path):
    assert shown(tmp_path, "the left block") == {("the left block", True), ("the right block", False)}
    assert shown(tmp_path, "red block", paste=0) == {("red block", True), ("red block", False)}


def test_an_earlier_run_keeps_its_rules(tmp_path):
    assert ("der linke Klotz", False) in shown(tmp_path, "der linke Klotz", reader_version=1)
