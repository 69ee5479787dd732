"""Do what the guides and tutorials say, with the code taken from their own pages."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import yaml
from nbclient import NotebookClient
from sklearn.datasets import load_sample_image
from support import cli, losses, spawn, succeed

from researchkit.cli.flags import as_flags
from researchkit.engine.recipe import find_recipe
from researchkit.media.images import write_image
from researchkit.motion.data.bvh import write_bvh
from researchkit.motion.gaits import gait

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def blocks(guide, language):
    (path,) = (ROOT / "nbs" / "guides").glob(f"*_{guide}.ipynb")
    return re.findall(
        rf"(?s)```{language}\n(.*?)```", "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
    )


def run(*command, **how):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=1800, **how)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def test_a_sixth_recipe_in_its_own_package_passes_the_conformance_suite(tmp_path):
    (package := tmp_path / "package").mkdir()
    (code,), (project,) = blocks("own_recipe", "python"), blocks("own_recipe", "toml")
    assert code.count("\n") < 100
    (package / "denoise.py").write_text(code)
    (package / "pyproject.toml").write_text(project)
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", package)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    suite, chosen = sorted((ROOT / "tests").glob("test_conformance*.py")), ("-k", "denoise", "-m", "not gpu")
    said = run(
        sys.executable, "-m", "pytest", "-q", *suite, *chosen, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}
    )
    print(said.splitlines()[-1])
    assert int(re.search(r"(\d+) passed", said)[1]) > 50


def test_a_changed_loss_goes_from_its_notebook_to_torchrun(tmp_path, monkeypatch):
    old, new = (block.strip() for block in blocks("notebook_to_torchrun", "python")[:2])
    shutil.copytree(ROOT / "nbs", tmp_path / "clone" / "nbs", symlinks=True)
    shutil.copy(ROOT / "settings.ini", tmp_path / "clone")
    notebook = tmp_path / "clone" / "nbs" / "motion" / "17_losses.ipynb"
    assert notebook.read_text().count(old) == 1
    notebook.write_text(notebook.read_text().replace(old, new))
    run(Path(sys.executable).with_name("nbdev_export"), cwd=tmp_path / "clone")

    example = find_recipe("motion").example(tmp_path / "takes")
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(example.settings | {"steps": 2, "log_every": 1}))
    train = ("motion", "train", "--config", tmp_path / "small.yaml", "--data", example.data, "--out")
    succeed(cli(*train, tmp_path / "plain"))
    monkeypatch.chdir(tmp_path / "clone")
    succeed(spawn(*train, tmp_path / "robust", processes=2))
    assert losses(tmp_path / "robust")[1] < 0.8 * losses(tmp_path / "plain")[1]
    assert new in next((tmp_path / "robust" / "code").rglob("motion/losses.py")).read_text()


@pytest.mark.parametrize("path", sorted((ROOT / "nbs" / "tutorials").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_tutorial_runs_at_a_few_steps(path, tmp_path, monkeypatch):
    notebook, changed = nbformat.read(path, 4), 0
    for cell in notebook.cells:
        cell.source, count = re.subn(r"(?m)^steps = .*", "steps = 4", cell.source)
        changed += count
    assert changed == 1
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(tmp_path)}}).execute()
    pictures = [
        out for cell in notebook.cells for out in cell.get("outputs", []) if "image/png" in out.get("data", {})
    ]
    assert len(pictures) >= 2 and next(tmp_path.glob("researchkit-tutorials/*/run/model"))


LAST_STEPS = {  # the run that each guide names, and what the other program's environment holds
    "encoder": ("runs/e", ("numpy", "pillow", "onnxruntime")),
    "grasp": ("runs/a", ("numpy", "pillow", "onnxruntime", "tokenizers")),
    "groupdiff": ("runs/a", ()),
    "views": ("runs/a", ("pycolmap",)),
    "motion": ("runs/m", ("bpy",)),
}


@pytest.mark.parametrize("recipe", LAST_STEPS)
def test_a_guide_ends_with_a_step_that_runs_without_researchkit(recipe, elsewhere, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    out, packages = LAST_STEPS[recipe]
    example = find_recipe(recipe).example(tmp_path / "data")
    if recipe == "groupdiff":
        for folder in list(example.data.rglob("1")):
            folder.rename(folder.with_name("cats"))
    succeed(cli(recipe, "train", "--data", example.data, "--out", out, *as_flags(example.settings), "--steps", 2))
    photo = load_sample_image("china.jpg")
    for number, name in enumerate(["cat.jpg", "photo.jpg", "photos/garden/a.jpg", "photos/garden/b.jpg"]):
        write_image(name, photo[:, 20 * number :][:, :500])
    write_bvh("hero.bvh", gait("wave", 5), 30)
    (guide,) = (ROOT / "nbs" / "guides").glob(f"*_{recipe}.ipynb")
    python, outputs = elsewhere(*packages), []
    for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", nbformat.read(guide, 4).cells[-1].source):
        for program, *arguments in (
            map(shlex.split, code.splitlines()) if language == "sh" else [["python", "-c", code]]
        ):
            if program == "researchkit":
                succeed(cli(*arguments))
            else:
                outputs.append(python(*arguments, cwd=tmp_path))
    (said,) = outputs
    if made := {"encoder": "features.npy", "groupdiff": "cat.png"}.get(recipe):
        assert (tmp_path / made).stat().st_size
    else:
        assert {"grasp": '"angle"', "views": "b.jpg [", "motion": "glTF import finished"}[recipe] in said
