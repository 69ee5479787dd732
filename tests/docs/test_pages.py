"""The notebooks as pages, and the site that is built from them."""

import re
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def test_no_notebook_is_large_or_holds_widget_state():
    assert [path.name for path in NOTEBOOKS if path.stat().st_size > 400_000] == []
    assert [path.name for path in NOTEBOOKS if "application/vnd.jupyter.widget" in path.read_text()] == []


def test_a_title_cell_holds_only_the_title_and_the_summary():
    # The site drops anything more.
    titles = {path: nbformat.read(path, 4).cells[0].source for path in NOTEBOOKS}
    assert [path.name for path, title in titles.items() if not re.fullmatch(r"# .+\n\n> .+\n?", title)] == []


def test_each_notebook_lies_where_its_module_does():
    for path in NOTEBOOKS:
        folders = path.parent.relative_to(ROOT / "nbs").parts
        assert path.name == "index.ipynb" or re.fullmatch(r"\d\d_[a-z]\w*", path.stem), path
        exported = re.search(r"default_exp ([\w.]+)", path.read_text())
        if exported and "__" not in exported[1]:
            assert exported[1] == ".".join([*folders, path.stem[3:]])


def test_links_between_notebooks_lead_somewhere():
    broken = []
    for path in NOTEBOOKS:
        prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
        for target in re.findall(r"\]\(([\w./-]+\.(?:ipynb|png))[#)]", prose):
            if not ((ROOT if target.startswith("nbs/") else path.parent) / target).exists():
                broken.append(f"{path.name}: {target}")
    assert broken == []


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links = set(), set()
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.ids |= {value for name, value in attributes if name == "id"}
        self.links |= {value for name, value in attributes if name in ("href", "src") and value}


def broken_links(site):
    pages, broken = {path: Page(path) for path in site.resolve().rglob("*.html")}, []
    for path, page in pages.items():
        for link in page.links:
            own = link.replace("https://researchkit.github.io/researchkit/", "/")
            if (url := urlsplit(own)).scheme or url.netloc:
                continue
            target = (
                (site / unquote(url.path[1:]) if own[0] == "/" else path.parent / unquote(url.path))
                if url.path
                else path
            )
            if not target.exists() or (url.fragment and unquote(url.fragment) not in pages[target.resolve()].ids):
                broken.append(f"{path.relative_to(site.resolve())}: {link}")
    return broken


@pytest.mark.slow
def test_the_site_has_every_page_and_no_broken_link(unavailable):
    if not (site := ROOT / "_docs").is_dir():
        unavailable("there is no site; run make docs")
    assert len(list(site.rglob("*.html"))) >= len(NOTEBOOKS) and (site / "search.json").exists()
    assert broken_links(site) == []
    # show_doc prints its failures into the page, as for an array that is a default argument.
    assert [path.name for path in site.rglob("*.html") if "most recent call last" in path.read_text()] == []
    # nbdev links a known name in backticks even inside a link or a signature, where the Markdown then shows.
    assert [path.name for path in site.rglob("*.html") if "](https://researchkit" in path.read_text()] == []
