"""Every explorer, operated in a real JupyterLab. Set RESEARCHKIT_SCREENSHOTS to a folder to keep pictures."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright
from support import running_until

from researchkit.motion.data.bvh import read_bvh
from researchkit.motion.gaits import write_gaits

pytestmark = pytest.mark.slow

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PICTURES = """(stage) => [...stage.querySelectorAll("img, canvas")].map((one) => one.src ?? one.toDataURL())"""
PATIENCE = 120  # seconds
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def page(tmp_path_factory, unavailable):
    """A notebook, open in Chromium, on a server of our own. The browser can reach nothing else."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("there is no chromium on the PATH")
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex(8)
    kernel = {"kernelspec": {"name": "python3", "display_name": "python3", "language": "python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=kernel), folder / "a.ipynb"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--no-browser", "--ip=127.0.0.1", f"--port={port}", "--ServerApp.port_retries=0", "--allow-root"]
    flags += [f"--IdentityProvider.token={token}", "--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None"]
    flags += [
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    private = {f"JUPYTER_{kind}_DIR": str(folder / f".{kind}") for kind in ("CONFIG", "DATA", "RUNTIME")}
    with (folder / ".log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *flags], cwd=folder, env=os.environ | private, stderr=log
        )
    try:
        eventually(lambda: answers(f"http://127.0.0.1:{port}/api"))
        with sync_playwright() as playwright:
            rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, rules])
            page = browser.new_page(viewport={"width": 1350, "height": 1100})
            page.set_default_timeout(1000 * PATIENCE)
            page.errors = []
            page.on("pageerror", lambda error: page.errors.append(str(error)))
            page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
            page.goto(f"http://127.0.0.1:{port}/lab/tree/a.ipynb?token={token}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
            )
            yield page
            browser.close()
    finally:
        server.terminate()
        server.wait(60)


def answers(url):
    with suppress(OSError):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).status == 200


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


class Driver:
    """One explorer, as a user handles it."""

    def __init__(self, page, name, source, arguments=""):
        self.page, self.name, self.root = page, name, page.locator(".rk-explorer")
        code = f"import researchkit as rk\nrk.explore({source!r}, {arguments})"
        page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
        expect(self.root).to_have_count(0)
        page.evaluate(
            "(code) => jupyterapp.shell.currentWidget.content.model.cells.get(0).sharedModel.setSource(code)", code
        )
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        self.message = self.root.locator(".rk-message")
        expect(self.root.locator("figure").first).to_be_visible()

    def pictures(self):
        return self.root.locator(".rk-stage").evaluate(PICTURES)

    def settled(self):
        """The pictures, once they have stood still for a moment."""
        previous = None
        while previous != (previous := self.pictures()) or self.root.locator(".rk-busy").count():
            self.page.wait_for_timeout(300)
        assert not self.root.locator(".rk-error").count(), self.message.inner_text()
        return previous

    def changes(self, action):
        """Do something, and return which of the pictures it changed."""
        before = self.settled()
        action()
        eventually(lambda: self.pictures() != before)
        after = self.settled()
        return [place for place, picture in enumerate(after) if before[place : place + 1] != [picture]]

    def tab(self, view, moving=False):
        before = self.root.inner_text()
        self.root.locator(".widget-toggle-button", has_text=view).click()
        eventually(lambda: self.root.inner_text() != before)
        expect(self.root.locator(".rk-busy")).to_have_count(0)
        moving or self.settled()

    def slide(self, name, key="End"):
        return self.changes(lambda: self.root.locator(f".rk-control-{name} .noUi-handle").press(key))

    def enter(self, name, value):
        self.root.locator(f".rk-control-{name} input").fill(str(value))
        self.root.locator(f".rk-control-{name} input").press("Enter")

    def choose(self, name, option):
        return self.changes(lambda: self.root.locator(f".rk-control-{name} select").select_option(label=option))

    def drag(self):
        box = self.root.locator("canvas").first.bounding_box()
        self.page.mouse.move(box["x"] + 100, box["y"] + 100)
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + 160, box["y"] + 110, steps=4)
        self.page.mouse.up()

    def press(self, label, expected):
        self.root.get_by_role("button", name=label).click()
        expect(self.message).to_contain_text(expected)

    def save(self, path):
        self.enter("path", path)
        self.press("Save", f"Saved {path}")
        return path

    def shoot(self, view):
        if folder := os.environ.get("RESEARCHKIT_SCREENSHOTS"):
            self.root.screenshot(path=Path(folder, f"{self.name}-{view}.png"))


@pytest.fixture
def explore(page, request):
    yield lambda source, arguments="": Driver(page, request.node.name.removeprefix("test_"), source, arguments)
    errors, page.errors[:] = list(page.errors), []
    assert not errors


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
    with grasps.page.expect_file_chooser() as chooser:
        grasps.root.get_by_role("button", name="Upload").click()
    assert 0 in grasps.changes(lambda: chooser.value.set_files(max(data.rglob("*.png"))))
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
    assert len(views.pictures()) == 3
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
