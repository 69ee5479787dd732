"""A sentence is read to its end, or it is skipped or refused. Only a published protocol cuts it."""

import csv

import pytest

import researchkit as rk
from researchkit.engine.feeds import Row
from researchkit.engine.recipe import find_recipe
from researchkit.engine.runtime.distributed import World
from researchkit.grasp.config import EvalOptions, GraspConfig
from researchkit.grasp.tabletop import write_tabletops
from researchkit.grasp.verbs.evaluate import evaluate

LONG = "please " * 40 + "take the red hammer"


def set_text(table, column, text, rows):
    with table.open(newline="") as file:
        found = list(csv.DictReader(file))
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, found[0])
        writer.writeheader()
        writer.writerows(row | {column: text} if rows(row) else row for row in found)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_tabletops(tmp_path_factory.mktemp("long") / "data", scenes=4, objects=1, size=(64, 32))
    set_text(folder / "grasps.csv", "text", LONG, lambda row: row["image"] == "0000.png")
    return folder


def grasp(data, **settings):
    settings = GraspConfig.small_network | {"val_share": 0, "batch_size": 4, "device": "cpu"} | settings
    return rk.learner("grasp", data=data, **settings)


def scored(learn, data):
    return evaluate(learn.model, EvalOptions(data=(data,), split="all", pasted=4), World(learn.world.device))


def test_tiny_reads_a_long_sentence_to_its_end(data):
    learn = grasp(data)
    red, blue = (learn.model.backbone.read([text]).sentence for text in (LONG, LONG.replace("red", "blue")))
    assert not red.equal(blue) and learn.predict(data / "0000.png", LONG).grasps
    assert not learn.dls.train.one_batch().skipped


def test_a_sentence_over_the_limit_is_skipped_or_refused(data):
    learn = grasp(data, max_tokens=12)
    with pytest.raises(rk.UserError, match="46 tokens.*--max-tokens"):
        learn.predict(data / "0000.png", LONG)
    (reason,) = learn.dls.train.one_batch().skipped.values()
    scores = scored(learn, data)
    assert "--max-tokens" in reason and reason in [one["reason"] for one in scores["skipped"]]
    assert scores["samples"] == 3 and "cut" not in scores["protocol"]
    for step in range(6):
        assert LONG not in learn.dls.train_ds.load(Row("samples", 1, step=step))["sentences"]


def test_a_protocol_that_cuts_says_how_often(data):
    learn = grasp(data, max_tokens=12, cut_sentences=True)
    scores = scored(learn, data)
    assert scores["samples"] == 4 and "1 of the sentences cut at 12 tokens" in scores["protocol"]
    assert not learn.dls.train.one_batch().skipped


def test_motion_refuses_what_its_encoder_cannot_read(tmp_path):
    example, endless = find_recipe("motion").example(tmp_path / "data"), "walk " * 600
    settings = {"data": example.data, "device": "cpu"} | example.settings
    with pytest.raises(rk.UserError, match="601 tokens"):
        rk.learner("motion", **settings).predict(endless, 0.3)
    set_text(example.data / "captions.csv", "caption", endless, lambda row: True)
    with pytest.raises(rk.UserError, match="601 tokens"):
        rk.learner("motion", **settings)
    assert len(rk.learner("motion", reader_version=1, **settings).model.encode([endless])[0]) == 512
