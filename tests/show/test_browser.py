"""Every explorer, operated in a real JupyterLab."""

import shutil

import pytest
from lab import eventually
from playwright.sync_api import expect
from support import running_until

from researchkit.motion.data.bvh import read_bvh
from researchkit.motion.gaits import write_gaits

pytestmark = pytest.mark.slow


def test_clips(explore, example_run, tmp_path):
    clips = explore(str(example_run("encoder")[0]))
    assert clips.slide("frame", "ArrowRight") == [0, 1, 2, 3]
    assert clips.slide("overlay", "Home") == [1, 2, 3]
    still, play = clips.pictures(), clips.root.locator(".widget-play button").first
    play.click()
    eventually(lambda: clips.pictures() != still)
    play.click()
    clips.settled()
    clips.shoot("codec")
    clips.tab("patches")
    assert 1 in clips.slide("tokens") and "100.0% of the patches" in clips.root.inner_text()
    clips.tab("inputs")
    assert all(word in clips.root.inner_text() for word in ("codec:", "frames:", "collage:"))
    clips.tab("features")
    assert 0 not in clips.slide("layer", "Home")
    assert clips.save(tmp_path / "clip.mp4").stat().st_size > 1000
    clips.tab("nearest")
    assert 0 in clips.changes(lambda: clips.root.locator("img").nth(1).click())
    clips.shoot("nearest")


def test_groups(explore, example_run, tmp_path):
    groups = explore(str(example_run("groupdiff")[0]))
    assert (
        groups.changes(lambda: groups.enter("seed", 4)) and groups.choose("label", "2") and groups.slide("guidance")
    )
    groups.slide("group_size", "Home")
    assert len(groups.pictures()) == 4
    groups.slide("group_size")
    groups.press("Show Python", "label='2', guidance=8.0, group_size=4, seed=4")
    groups.tab("denoising")
    assert groups.slide("step") == [0]
    groups.tab("attention")
    assert {0, 2} <= set(groups.changes(lambda: groups.root.locator("img").nth(2).click(position={"x": 5, "y": 5})))
    expect(groups.root.locator(".rk-control-image input")).to_have_value("2")
    groups.shoot("attention")
    groups.tab("neighbours")
    assert 0 not in groups.choose("related_by", "pixels")
    assert 0 in groups.changes(lambda: groups.root.locator("img").nth(1).click())
    assert groups.save(tmp_path / "groups.pdf").read_bytes().startswith(b"%PDF")


def test_grasps(explore, example_run):
    run, data = example_run("grasp")
    grasps = explore(str(run))
    assert grasps.slide("threshold", "Home") and grasps.changes(lambda: grasps.enter("sentence", "the green thing"))
    assert 0 in grasps.changes(lambda: grasps.upload(max(data.rglob("*.png"))))
    grasps.press("Show Python", "uploads")
    grasps.shoot("ask")
    grasps.tab("failures")
    assert 0 in grasps.slide("rank")
    grasps.tab("labels")
    assert grasps.choose("split", "train") == [0, 1, 2, 3]


def test_views(explore, example_run):
    views = explore(str(example_run("views")[0]))
    assert views.slide("pan") == [0, 1] and 1 in views.slide("right")
    assert views.changes(views.drag) == [1]
    views.press("Show Python", "angles=(-0.4, 0.4)")
    views.shoot("move")
    views.tab("cameras")
    assert len(views.pictures()) == 3 and "The model's own check" in views.root.inner_text()
    views.shoot("cameras")
    views.tab("errors")
    assert views.slide("target", "Home")[:1] == [0]
    views.tab("attention mask")
    assert views.choose("target_mode", "heldout") == [0]


def test_motions(explore, example_run, tmp_path):
    motions = explore(str(example_run("motion")[0]))
    first = motions.pictures()
    eventually(lambda: motions.pictures() != first)  # it plays by itself
    motions.root.get_by_title("Pause").click()
    assert motions.changes(motions.drag) and motions.changes(motions.root.locator(".rk-strip").click)
    assert motions.changes(lambda: motions.enter("prompt", "someone is running"))
    assert len(read_bvh(motions.save(tmp_path / "a.bvh")).values) == 80
    motions.tab("stream")
    motions.root.locator(".rk-control-streaming input").check()
    motions.enter("prompt", "a person does squats")
    expect(motions.root.locator(".rk-runs span").last).to_have_text("a person does squats")
    motions.enter("prompt", "someone is walking")
    expect(motions.root.locator(".rk-runs span").last).to_have_text("someone is walking")
    motions.shoot("stream")
    motions.root.locator(".rk-control-streaming input").uncheck()
    motions.tab("compare", moving=True)
    expect(motions.root.locator("canvas")).to_have_count(2)
    motions.tab("noise band")
    assert motions.slide("step") == [0, 1]


def test_text_stays_text_and_errors_stay_in_the_widget(explore, tmp_path):
    caption = "<img src=x onerror=document.title='run'> $x^2$"
    write_gaits(tmp_path, 2, frames=8).joinpath("walk_000.bvh").rename(tmp_path / "<b>.bvh")
    (tmp_path / "run_000.bvh").write_text("HIERARCHY <i>")
    (tmp_path / "captions.csv").write_text(f"file,caption\n<b>.bvh,{caption}\nrun_000.bvh,runs")
    clips = explore(str(tmp_path), "recipe='motion'")
    expect(clips.root.locator("td")).to_contain_text(caption)
    expect(clips.root.locator("figcaption").first).to_contain_text("<b>.bvh")
    clips.enter("clip", 1)
    expect(clips.root.locator(".rk-error")).to_contain_text("run_000.bvh: line 1: expected ROOT, but found '<i>'")
    assert not clips.root.locator("img, b").count() and clips.page.title() != "run"


def test_runs(explore, example_run, tmp_path):
    run, data = example_run("motion")
    flags = ("--config", run / "config.yaml", "--out", tmp_path / "live", "--lr", 0.001, "--steps", 100_000)
    with running_until(tmp_path / "live", 5, "motion", "train", *flags, "--eval-every", 50, processes=2):
        runs = explore([str(shutil.copytree(run, tmp_path / "done")), str(tmp_path / "live")])
        first = runs.pictures()
        eventually(lambda: runs.pictures() != first)  # with nobody touching it
    assert runs.slide("smoothing") and runs.choose("metric", "lr")
    runs.shoot("curves")
    runs.tab("previews")
    assert runs.slide("validation", "Home")
    runs.tab("settings")
    expect(runs.root.locator("tr", has_text="0.001").first).to_contain_text("lr")
