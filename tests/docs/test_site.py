"""The site that `make docs` builds, as files and in a browser."""

import re
import shutil
import threading
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from lab import QUIET
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / "_docs"
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.alts, self.text = set(), set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.ids |= {value for name, value in attributes if name == "id"}
        self.links |= {value for name, value in attributes if name in ("href", "src") and value}
        self.alts += [dict(attributes).get("alt")] if tag == "img" else []

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def pages(unavailable):
    if not SITE.is_dir():
        unavailable("there is no site; run make docs")
    return {path: Page(path) for path in SITE.rglob("*.html")}


def test_every_word_of_a_notebook_is_on_its_page(pages):
    lost = []
    for path in NOTEBOOKS:
        page = pages[SITE / path.relative_to(ROOT / "nbs").with_name(re.sub(r"^\d+_", "", path.stem) + ".html")]
        letters, place = re.sub(r"[\W_]", "", page.text).lower(), 0
        for cell in nbformat.read(path, 4).cells:
            if cell.cell_type != "markdown" and not cell.source.startswith("#| export"):
                continue
            markup = r"(?s)::: \{.content-hidden.*?:::|::: \{.*?\}|\]\([^)]*\)|\$\$.*?\$\$|\$[^$\n]*\$|```\w+"
            text = (
                re.sub(markup, " ", cell.source)
                if cell.cell_type == "markdown"
                else re.sub(r"(?m)^#\|.*", "", cell.source)
            )
            for word in re.findall("[a-z]{4,}", text.lower()):
                if (found := letters.find(word, place)) < 0:
                    lost.append(f"{path.name}: {word}")
                place = max(found, place)
    assert lost == []


def test_every_link_is_relative_and_leads_somewhere(pages):
    broken = []
    for path, page in pages.items():
        for link in page.links:
            url = urlsplit(link)
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if url.scheme or url.netloc:
                is_sound = url.scheme == "data" or "researchkit" not in link
            else:
                is_sound = target.exists() and (not url.fragment or unquote(url.fragment) in pages[target].ids)
            broken += [] if is_sound else [f"{path.relative_to(SITE)}: {link}"]
    assert broken == []


def test_words_are_not_linked_to_their_namesakes(pages):
    assert not [link for link in pages[SITE / "guides/groupdiff.html"].links if link.endswith("#fid")]
    assert not [link for link in pages[SITE / "guides/options.html"].links if link.endswith("#linear")]
    assert "../../init.html#rk.explore" in pages[SITE / "engine/verbs/explore.html"].links


def test_pictures_are_described_and_nothing_prints_as_markup(pages):
    assert [path.name for path, page in pages.items() if not all(page.alts)] == []
    assert [path.name for path, page in pages.items() if re.search("VAR_POSITIONAL|Annotated=", page.text)] == []
    assert [path.name for path, page in pages.items() if path.parent.name == "guides" and "\\|" in page.text] == []
    assert "install" in pages[SITE / "index.html"].ids


@pytest.fixture(scope="module")
def visit(pages, unavailable):
    """`visit("index.html", 390)` is that page in Chromium, at that width."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("there is no chromium on the PATH")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=SITE))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, rules])

        def open_page(name, width=1400):
            page = browser.new_page(viewport={"width": width, "height": 900})
            page.goto(f"http://127.0.0.1:{server.server_port}/{name}")
            return page

        yield open_page
    server.shutdown()


@pytest.mark.parametrize(
    "words, place",
    [
        ("gradient accumulation", "training.html.*#gradient-accumulation"),
        ("micro_batch_size", "training.html.*#gradient-accumulation"),
        ("mixed precision", "training.html.*#mixed-precision"),
        ("rk.load", "init.html.*#rk.load"),
    ],
)
def test_a_search_finds_the_description_among_the_first_three(visit, words, place):
    page = visit("index.html")
    page.locator("#quarto-search button").first.click()
    page.locator("input.aa-Input").fill(words)
    results = page.locator(".aa-Panel a.search-result-link")
    expect(results.first).to_be_visible()
    first = results.evaluate_all("(links) => links.slice(0, 3).map((link) => link.href)")
    assert any(re.search(place, link) for link in first), first


@pytest.mark.parametrize("guide", ["options", "reliability", "training", "groupdiff"])
def test_a_phone_needs_no_scrolling_sideways_and_flags_stay_whole(visit, guide):
    page = visit(f"guides/{guide}.html", 390)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    overflows = page.locator("main table").evaluate_all("(all) => all.map((t) => t.scrollWidth - t.clientWidth)")
    assert max(overflows) <= 1
    flags = page.locator("code .word", has_text=re.compile("^--"))
    assert flags.count() and flags.evaluate_all("(all) => all.every((flag) => flag.offsetHeight < 30)")
