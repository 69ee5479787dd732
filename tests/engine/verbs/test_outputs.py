"""Side files, scripts, demos and a user's own recipe follow the output policy."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, contents, succeed

import researchkit as rk
from researchkit.cli import verbs
from researchkit.core.config import Settings
from researchkit.engine.file_recipe import FileRecipe
from researchkit.engine.recipe import find_recipe
from researchkit.media.images import write_image
from researchkit.media.outputs import OutputFolder, unchanged
from researchkit.media.video import write_video


def untrained(name, folder):
    example = find_recipe(name).example(folder / "data")
    rk.learner(name, data=example.data, out=folder / "run", steps=0, eval_every=0, **example.settings).run()
    return folder / "run", example.data


def test_the_table_of_rows_goes_with_its_array_and_a_users_table_stays(tmp_path):
    run, data = untrained("encoder", tmp_path)
    folder, table = data / "val" / "up", tmp_path / "e.files.csv"
    predict = ("encoder", "predict", run, "--out", tmp_path / "e.npy")
    table.write_text("mine")
    refused = cli(*predict, folder)
    assert refused.status == 2 and "e.files.csv" in refused.err and not (tmp_path / "e.npy").exists()
    succeed(cli(*predict, folder / "000.png"))
    assert table.read_text() == "mine"
    table.unlink()
    for _ in range(2):
        succeed(cli(*predict, folder))
    assert table.exists()
    succeed(cli(*predict, folder / "000.png"))
    assert not table.exists()


@pytest.mark.slow
def test_overlays_go_with_their_json_file(tmp_path):
    run, data = untrained("grasp", tmp_path)
    for photos, expected in [("0", ["g.png"]), ("01", ["g/0000.png", "g/0001.png"]), ("2", ["g.png"])]:
        files = [data / f"000{number}.png" for number in photos]
        succeed(cli("grasp", "predict", run, *files, "--text", "a block", "--out", tmp_path / "out/g.json"))
        assert contents(tmp_path / "out").keys() == {"g.json", *expected}


@pytest.mark.slow
def test_frames_go_with_their_cameras_unless_they_are_the_input(tmp_path):
    run, data = untrained("views", tmp_path)
    write_video(tmp_path / "walk.mp4", np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8), 20)
    out = tmp_path / "out"
    predict = ("views", "predict", run, "--steps", 1, "--out", out)
    succeed(cli(*predict, tmp_path / "walk.mp4"))
    succeed(cli(*predict, data / "00000"))
    assert not (out / "images").exists()
    succeed(cli(*predict, tmp_path / "walk.mp4"))
    frames = contents(out / "images")
    succeed(cli(*predict, out / "images"))
    assert frames and contents(out / "images") == frames


def test_an_explorer_spares_a_photo_that_a_list_names(tmp_path):
    photos = sorted(find_recipe("groupdiff").example(tmp_path / "photos").data.glob("*/*.png"))
    (tmp_path / "list.csv").write_text("path,label\n" + "".join(f"{one},{one.parent.name}\n" for one in photos))
    with pytest.raises(rk.UserError, match="also an input"):
        rk.explore(tmp_path / "list.csv", recipe="encoder").save(photos[0])


@dataclass(frozen=True, kw_only=True)
class Photos(Settings):
    photos: Path | None = None


class InPlace(FileRecipe):
    """Names each result after its photo."""

    name, predict_options = "in-place", Photos
    read = staticmethod(lambda path, folder, rng, description: (np.ones(1, "f"), np.ones(1, "f")))
    network = staticmethod(lambda description: torch.nn.Linear(1, 1))
    loss = staticmethod(lambda outputs, targets: (outputs - targets).square().mean(1))

    @classmethod
    def write_prediction(cls, model, options, out):
        for photo in options.photos.iterdir():
            write_image(out / photo.name, np.zeros((2, 2, 3), np.uint8))
        return {}


def test_a_users_recipe_cannot_write_over_its_inputs(tmp_path):
    photos = tmp_path / "data" / "cats"
    for number in range(8):
        write_image(photos / f"{number}.png", np.full((2, 2, 3), 9 + number, np.uint8))
    rk.learner(InPlace, data=photos.parent, out=tmp_path / "run", steps=0, batch_size=2).run()
    before = contents(photos)
    with pytest.raises(rk.UserError, match="also an input"):
        verbs.predict(InPlace, [str(tmp_path / "run"), "--photos", str(photos), "--out", str(photos)])
    assert contents(photos) == before


def test_an_edited_slurm_script_stays(tmp_path):
    (tmp_path / "sweep.yaml").write_text("recipe: groupdiff\ngrid: {lr: [0.001, 0.003]}")
    sweep = ("sweep", tmp_path / "sweep.yaml", "--out", tmp_path, "--slurm")
    for _ in range(2):
        succeed(cli(*sweep))
    script = tmp_path / "sweep.sbatch"
    script.write_text(edited := script.read_text().replace("--nodes=1", "--nodes=1 --partition=mine"))
    assert cli(*sweep).status == 2 and script.read_text() == edited


@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "encoder/inputs.gif",
        "groupdiff/loss.png",
        "grasp/grasps.png",
        "motion/motion.bvh",
        "views/path.gif",
    ],
)
def test_a_demo_refuses_before_any_work(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    outcome = cli("demo", Path(name).parent.name or "groupdiff", "--out", tmp_path, "--steps", 0)
    assert outcome.status == 2 and contents(tmp_path) == {name: b"mine"}


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    with OutputFolder(tmp_path / "out").writing() as staged:
        (staged / "sub").mkdir()
        (staged / "sub" / "a.txt").write_text("a")
    shutil.move(tmp_path / "out" / "sub", tmp_path / "mine")
    (tmp_path / "out" / "sub").symlink_to(tmp_path / "mine")
    with OutputFolder(tmp_path / "out").writing():
        pass
    assert (tmp_path / "mine" / "a.txt").exists()
    digest = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"
    assert unchanged(tmp_path / "mine", {"a.txt": digest}) == {"a.txt"}
    assert not unchanged(tmp_path / "out", dict.fromkeys(["../mine/a.txt", str(tmp_path / "mine/a.txt")], digest))


def test_the_working_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        with OutputFolder(Path()).writing() as staged:
            (staged / "a.txt").write_text("a")
    assert "a.txt" in os.listdir()
