"""The package as a stranger gets it: built from the last commit, installed by pip, and run outside the checkout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RECIPES = ["encoder", "grasp", "groupdiff", "motion", "views"]


def plain(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_imported_library_is_a_requirement():
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    declared = {
        plain(name)
        for key in ("requirements", "faiss_requirements", "onnx_requirements")
        for name in settings["DEFAULT"][key].split()
    }
    imported = set()
    for file in (ROOT / "researchkit").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    owners = packages_distributions()
    libraries = imported - set(sys.stdlib_module_names) - {"researchkit"}
    assert "torch" in libraries
    assert {name for name in libraries if not declared & set(map(plain, owners.get(name, [])))} == set()


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder with a wheel and an sdist in `dist`, and an empty environment in `venv`."""
    folder = tmp_path_factory.mktemp("stranger")
    run("git", "clone", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", "dist", "clone", cwd=folder)
    shutil.rmtree(folder / "clone")
    run(sys.executable, "-m", "venv", "--upgrade-deps", "venv", cwd=folder)
    yield folder
    shutil.rmtree(folder / "venv")  # some gigabytes


@pytest.mark.slow
@pytest.mark.parametrize("source, recipe", [("*.whl", "all"), ("*.tar.gz", "groupdiff"), ("git", "groupdiff")])
def test_an_installed_copy_runs_the_demo(place, source, recipe, tmp_path):
    pip, researchkit = place / "venv/bin/pip", place / "venv/bin/researchkit"
    target = f"git+{ROOT.as_uri()}" if source == "git" else next((place / "dist").glob(source))
    run(pip, "uninstall", "-y", "researchkit", cwd=tmp_path)
    run(pip, "install", "--no-compile", target, cwd=tmp_path)

    installed = {plain(row["name"]) for row in json.loads(run(pip, "list", "--format=json", cwd=tmp_path).stdout)}
    assert "fastai" in installed and not installed & {"nbdev", "faiss-cpu"}
    fastai = json.loads(run(pip, "index", "versions", "--json", "fastai", cwd=tmp_path).stdout)
    assert fastai["installed_version"] == fastai["latest"]

    facts = json.loads(
        run(researchkit, "demo", recipe, "--steps", 2, "--out", "demo", "--json", cwd=tmp_path).stdout
    )
    assert "Steps" in facts or {"grasp: Steps", "views: Steps"} <= facts.keys()
    names = RECIPES if recipe == "all" else [recipe]
    assert (tmp_path / "demo/report.html").read_text(encoding="utf-8").count("<h2>") == len(names)
    for name in names:
        assert list((tmp_path / "demo" / name).glob("*/model/model.safetensors"))
