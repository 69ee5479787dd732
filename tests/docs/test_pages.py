"""The notebooks as pages."""

import re
from pathlib import Path

import nbformat

import researchkit as rk
from researchkit.show.site import header_of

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


def test_the_reference_page_shows_the_present_signatures():
    outputs = [
        one for cell in nbformat.read(ROOT / "nbs/00_init.ipynb", 4).cells for one in cell.get("outputs", ())
    ]
    shown = "".join(one["data"].get("text/markdown", "") for one in outputs)
    assert [name for name in rk.__all__ if name != "UserError" and header_of(getattr(rk, name)) not in shown] == []
