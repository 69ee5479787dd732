"""Every recipe on its example as people keep it: wrapped, littered, linked, read-only or still packed."""

import os
import shutil
from importlib.metadata import entry_points
from typing import NamedTuple

import pytest
import yaml
from messy import litter
from PIL import Image
from support import cli, contents, losses, succeed

from researchkit.engine.recipe import find_recipe


def inspected(recipe, data, *flags):
    """What `inspect` reports, with its picture's bytes, and without the folders that motion names."""
    facts = cli(recipe, "inspect", "--data", data, "--json", *flags).json()
    return facts | {"picture": contents(facts["picture"]), "data_sets": None}


class Case(NamedTuple):
    name: str
    clean: os.PathLike
    config: os.PathLike

    def train(self, out, *data):
        flags = ("--steps", 2, "--log-every", 1, "--device", "cpu", "--config", self.config)
        return cli(self.name, "train", "--data", *data, "--out", out, *flags)


RECIPES = sorted(entry_points(group="researchkit.recipes").names)


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * (name != "grasp")) for name in RECIPES]
)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    example = find_recipe(request.param).example(folder / "data")
    (folder / "settings.yaml").write_text(yaml.safe_dump(example.settings | {"preset": "tiny"}))
    return Case(request.param, example.data, folder / "settings.yaml")


def untidy_copy(clean, root):
    """The data two folders below `root`, partly as links to another disk."""
    inner = shutil.copytree(clean, root / "download (1)" / "données [final]")
    (elsewhere := root.parent / "elsewhere").mkdir()
    for number, path in enumerate(sorted(inner.iterdir())[::3]):
        path.symlink_to(shutil.move(path, elsewhere / str(number)))
    litter(root)
    (inner / "again").symlink_to(root)
    (inner / "self").symlink_to("self")
    for folder, _, names in os.walk(root):
        for name in (name for name in names if not os.path.islink(f"{folder}/{name}")):
            os.chmod(f"{folder}/{name}", 0o444)
    return root


def test_an_untidy_copy_has_the_same_samples(case, tmp_path):
    root = untidy_copy(case.clean, tmp_path / "data")
    clean, messy = (inspected(case.name, data, "--config", case.config) for data in (case.clean, root))
    skipped = {os.path.basename(entry["path"]) for entry in messy.pop("skipped")}
    assert skipped <= {"again", "self"} | {os.path.basename(entry["path"]) for entry in clean.pop("skipped")}
    assert messy == clean and clean["samples"]


@pytest.mark.slow
def test_an_untidy_copy_trains_the_same_and_is_left_alone(case, tmp_path):
    before = contents(root := untidy_copy(case.clean, tmp_path / "data"))
    succeed(case.train(tmp_path / "clean", case.clean))
    succeed(
        case.train(tmp_path / "messy", *(path for path in root.iterdir() if path.name[0] != "."))
    )  # a shell's *
    assert losses(tmp_path / "messy") == losses(tmp_path / "clean") != {}
    assert contents(root) == before


@pytest.mark.parametrize("kind", ["zip", "tar", pytest.param("gztar", marks=pytest.mark.slow)])
def test_an_archive_is_read_or_asked_to_be_unpacked(case, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "download" / "data", kind, case.clean)
    (tmp_path / "download" / "README").touch()
    for data in (archive, tmp_path / "download"):
        outcome = cli(case.name, "inspect", "--data", data, "--json")
        if (case.name, kind) == ("views", "tar") and any(case.clean.rglob("*.mp4")):
            assert outcome.json()["samples"] >= len(list(case.clean.rglob("*.mp4")))  # a shard of videos
        else:
            assert "unpack it" in (said := outcome.err + outcome.out) and os.path.basename(archive) in said


@pytest.mark.parametrize(
    "recipe", ["groupdiff", *(pytest.param(name, marks=pytest.mark.slow) for name in ("encoder", "views"))]
)
def test_split_folders_and_suffixes_in_any_spelling(tmp_path, recipe):
    for root, held, suffix in [("clean", "val", "png"), ("messy", "Validation", "PNG")]:
        for shade, folder in enumerate(["train/a", "train/b", "train/c", f"{held}/a", f"{held}/b"]):
            (tmp_path / root / folder).mkdir(parents=True)
            for number in range(4):
                Image.new("L", (16, 16), 9 * number + shade).save(
                    tmp_path / root / folder / f"frame{number}.{suffix}"
                )
    clean, messy = (inspected(recipe, tmp_path / root) for root in ("clean", "messy"))
    assert messy | {"picture": None} == clean | {"picture": None} and clean["samples"]  # it shows the names
