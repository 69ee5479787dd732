"""A real JupyterLab to operate explorers in. Set RESEARCHKIT_SCREENSHOTS to a folder to keep pictures."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from functools import partial
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PICTURES = """(stage) => [...stage.querySelectorAll("img, canvas")].map((one) => one.src ?? one.toDataURL())"""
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


def run_cell(page, code):
    """Clear the notebook's one cell, and start `code` in it."""
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    expect(page.locator(".rk-explorer")).to_have_count(0)
    page.evaluate(
        "(code) => jupyterapp.shell.currentWidget.content.model.cells.get(0).sharedModel.setSource(code)", code
    )
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")


class Driver:
    """One explorer, as a user handles it."""

    def __init__(self, page, name, source, arguments="", before=""):
        self.page, self.name, self.root = page, name, page.locator(".rk-explorer")
        run_cell(page, f"import researchkit as rk\n{before}\n(shown := rk.explore({source!r}, {arguments}))")
        self.message = self.root.locator(".rk-message")
        self.answer = self.root.locator("pre", has_text=re.compile(r"\S")).last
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
        expect(self.answer).to_contain_text(expected)
        return self.answer.inner_text()

    def upload(self, path):
        with self.page.expect_file_chooser() as chooser:
            self.root.get_by_role("button", name="Upload").click()
        chooser.value.set_files(path)

    def save(self, path):
        self.enter("path", path)
        self.press("Save", f"Saved {path}")
        return path

    def shoot(self, view):
        if folder := os.environ.get("RESEARCHKIT_SCREENSHOTS"):
            self.root.screenshot(path=Path(folder, f"{self.name}-{view}.png"))


@pytest.fixture
def explore(page, request):
    yield partial(Driver, page, request.node.name.removeprefix("test_")[:40])
    errors, page.errors[:] = list(page.errors), []
    assert not errors
