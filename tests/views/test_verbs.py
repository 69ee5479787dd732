import argparse
import csv
import json
import shutil
import types

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from scipy.spatial.transform import Rotation
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support import cli, spawn, succeed
from torch import nn

import researchkit as rk
from researchkit.engine.runtime.distributed import World
from researchkit.media.video import Video, write_video
from researchkit.views.config import EvalOptions
from researchkit.views.data.camera_files import true_poses
from researchkit.views.data.index import find_scenes
from researchkit.views.discs import disc_clip, write_discs
from researchkit.views.inference import Reconstruction, Synthesizer
from researchkit.views.metrics import psnr, ssim
from researchkit.views.model.cameras import Cameras, pluecker_rays
from researchkit.views.solids import write_solids
from researchkit.views.verbs.evaluate import evaluate


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs"), 12, side=16, twins=True)


def predict(model, *arguments, out):
    facts = cli("views", "predict", model, *arguments, "--out", out, "--json").json()
    return facts, json.loads((out / "transforms.json").read_text())["frames"]


def test_both_camera_files_give_the_models_rays_in_each_photos_own_pixels(model_folder, shaken, tmp_path):
    (photos := tmp_path / "holiday é").mkdir()
    sizes = {"shot1.png": (96, 48), "shot2.JPG": (40, 100), "shot10.png": (16, 16)}
    for seed, (name, size) in enumerate(sizes.items()):
        Image.fromarray(disc_clip(np.random.default_rng(seed), np.zeros((1, 2)))[0]).resize(size).save(
            photos / name
        )
    facts, frames = predict(model_folder, photos, "--steps", 4, out=(out := tmp_path / "out"))
    assert facts["cameras"] == 3 and len(Video(out / "path.mp4")) == 9
    assert [(out / frame["file_path"]).resolve() for frame in frames] == [photos / name for name in sizes]
    cameras = shaken.predict(photos).cameras
    rays = pluecker_rays(cameras.relative_to(cameras[:1]), 16, 16, torch.float64).numpy()
    texts = ((out / f"colmap/{name}.txt").read_text() for name in ("cameras", "images"))
    lenses, images = ([line for line in text.split("\n") if not line.startswith("#")] for text in texts)
    for number, (frame, (width, height)) in enumerate(zip(frames, sizes.values(), strict=True)):
        side = min(width, height)  # the centre of the model's pixel (3, 12), in the photo
        u, v = (width - side) / 2 + 12.5 * side / 16, (height - side) / 2 + 3.5 * side / 16
        pose = np.array(frame["transform_matrix"])
        ray = pose[:3, :3] @ [(u - frame["cx"]) / frame["fl_x"], -(v - frame["cy"]) / frame["fl_y"], -1]
        ray /= np.linalg.norm(ray)
        np.testing.assert_allclose([*ray, *np.cross(pose[:3, 3], ray)], rays[number, 3, 12], atol=1e-6)
        w, x, y, z, *shift = map(float, images[2 * number].split()[1:8])
        *size, fx, fy, cx, cy = map(float, lenses[number].split()[2:])
        seen = Rotation.from_quat([x, y, z, w]).apply(pose[:3, 3] + 2 * ray) + shift
        np.testing.assert_allclose(
            [*(seen[:2] / seen[2] * [fx, fy] + [cx, cy]), *size], [u, v, width, height], atol=1e-6
        )


def test_a_model_that_learned_nothing_says_so_on_the_screen_and_in_the_files(model_folder, discs, tmp_path):
    done = cli("views", "predict", model_folder, discs / "00000", "--steps", 1, "--out", tmp_path, "--json")
    facts, stored = done.json(), json.loads((tmp_path / "transforms.json").read_text())["self_check"]
    assert (
        facts["psnr"] < facts["psnr_baseline"] and stored.items() <= facts.items() and not facts["beats_baseline"]
    )
    said = [
        facts["warning"],
        stored["warning"],
        *((tmp_path / f"colmap/{n}.txt").read_text() for n in ("cameras", "images")),
    ]
    assert all("not to be trusted" in text for text in said)


def test_the_check_hides_the_photo_that_it_scores():
    greys = torch.tensor([-0.6, -0.2, 0.2, 0.6])
    frames = greys.view(4, 1, 1, 1).expand(4, 8, 8, 3)
    cameras = Cameras(torch.eye(3).expand(4, 3, 3), greys[:, None].expand(4, 3), torch.ones(4))

    def check(network):
        return Reconstruction(network, None, np.arange(4), frames, cameras, inputs=1).check()

    copying = check(lambda inputs, cameras, state: inputs)
    assert (
        copying.psnr == pytest.approx(20 * np.log10(5)) and copying.warning
    )  # each neighbour is a fifth of the range away
    reading = check(lambda inputs, cameras, state: torch.full_like(inputs, cameras.t[0, -1, 0].item() + 0.02))
    assert reading.psnr == pytest.approx(40, abs=1e-3) and reading.warning is None


def test_a_video_leaves_the_frames_that_its_cameras_belong_to(model_folder, tmp_path):
    write_video(
        tmp_path / "walk.mp4", disc_clip(np.random.default_rng(0), np.linspace(-5, 5, 30)[:, None] * [1, 0]), 20
    )
    flags = ("--nearest", 2, "--image-size", 16, 24, "--steps", 2)
    facts, frames = predict(model_folder, tmp_path / "walk.mp4", *flags, out=(out := tmp_path / "out"))
    film = Video(out / "path.mp4")
    assert (facts["cameras"], len(film), film.height, film.width, film.fps) == (6, 11, 16, 24, 15)
    last = np.asarray(Image.open(out / frames[-1]["file_path"]))
    np.testing.assert_array_equal(last, Video(tmp_path / "walk.mp4").frames([29])[0])
    assert np.isnan(true_poses(find_scenes([out / "images"]).open(0))).all()
    assert predict(model_folder, tmp_path / "walk.mp4", "--max-frames", 2, out=out)[0]["cameras"] == 2


def test_what_predict_refuses(model_folder, discs, tmp_path):
    scene, theirs = discs / "00000", shutil.copytree(discs / "00001", tmp_path / "theirs")
    for arguments, expected in [
        ([scene / "0.png"], "one picture alone"),
        ([discs], "that is 12 scenes"),
        ([], "nothing to look at"),
        ([scene, "--image-size", 30], "use 24 or 32"),
        ([scene, "--fps", 0], "fps"),
        ([tmp_path / "absent"], "does not exist"),
        ([scene, "--out", scene / "inside"], "inside the data"),
        ([scene, "--out", theirs], "would be lost"),
    ]:
        out = [] if "--out" in arguments else ["--out", tmp_path / "out"]
        outcome = cli("views", "predict", model_folder, *arguments, *out)
        assert outcome.status == 2 and expected in outcome.err and not (tmp_path / "out").exists(), outcome.err
    assert predict(model_folder, scene / "0.png", scene / "2.png", out=tmp_path / "out")[0]["cameras"] == 2


def test_picture_scores_equal_scikit_images():
    rng = np.random.default_rng(0)
    first = disc_clip(rng, np.zeros((2, 2)))[:, :, :24] / 255
    second = np.clip(first + rng.normal(size=first.shape) * [[[[0.02]]], [[[0.2]]]], 0, 1)
    options = {"data_range": 1, "channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
    pair = [torch.tensor(2 * x - 1).float() for x in (first, second)]
    np.testing.assert_allclose(
        ssim(*pair), [structural_similarity(*p, **options) for p in zip(first, second, strict=True)], atol=1e-4
    )
    np.testing.assert_allclose(psnr(*pair), list(map(peak_signal_noise_ratio, first, second)), atol=1e-4)


def test_eval_scores_the_frames_that_an_index_names(model_folder, shaken, discs, tmp_path):
    index = {
        "00003": {"context": [0, 3], "target": [1, 2]},
        "00004": None,
        "00005": {"context": [0], "target": [9]},
    }
    (tmp_path / "index.json").write_text(json.dumps(index))
    flags = (
        "--index",
        tmp_path / "index.json",
        "--per-sample",
        tmp_path / "views.csv",
        "--lpips",
        "never",
        "--json",
    )
    facts = cli("views", "eval", model_folder, "--data", discs, *flags).json()
    photos = np.stack([Image.open(discs / "00003" / f"{n}.png") for n in (0, 3, 1, 2)]) / 255
    with torch.no_grad():
        frames = torch.tensor(photos * 2 - 1).float()[None]
        cameras, state = shaken.network.estimate(frames)
        cache = shaken.network.prefill(frames[:, :2], cameras[:, :2])
        for name, given in {"psnr": None, "psnr_with_state": state[:, 2:]}.items():
            rendered = (
                shaken.network.render(cache, cameras[:, 2:], given)[0].clamp(-1, 1).double().numpy() / 2 + 0.5
            )
            expected = list(map(peak_signal_noise_ratio, photos[2:], rendered))
            assert facts[name] == pytest.approx(np.mean(expected), abs=1e-3)
            rows = csv.DictReader((tmp_path / "views.csv").read_text().splitlines())
            assert [float(row[name]) for row in rows] == pytest.approx(expected, abs=1e-3)
    copied = np.mean(list(map(peak_signal_noise_ratio, photos[2:], photos[:2])))
    assert facts["psnr_nearest_input"] == pytest.approx(copied, abs=1e-3) and facts["psnr_baseline"] >= copied
    assert "frame 9 is asked for" in facts["skipped"][0]["reason"] and facts["psnr_transfer"] is None


def test_eval_holds_out_what_training_held_out(discs, tmp_path):
    learn = rk.learner("views", data=discs, out=tmp_path / "run", image_size=8, steps=0, val_share=0.3).run()
    succeed(cli("views", "eval", tmp_path / "run", "--data", discs, "--per-sample", tmp_path / "views.csv"))
    scored = [row["scene"] for row in csv.DictReader((tmp_path / "views.csv").read_text().splitlines())]
    held = learn.recipe.data.splits["val"]
    assert 0 < len(scored) < 12 and scored == [held.name(n) for n in range(len(held))]
    assert "one of: val, all" in cli("views", "eval", tmp_path / "run", "--data", discs, "--split", "test").err


def test_eval_says_when_training_held_nothing_out(discs, tmp_path):
    rk.learner("views", data=discs, val_share=0, out=tmp_path / "run", image_size=8, steps=0).run()
    scores = cli("views", "eval", tmp_path / "run", "--data", discs, "--lpips", "never", "--json").json()
    assert scores["scenes"] == 12 and "training scores" in scores["protocol"]


class Geometer(nn.Module):
    """Puts the camera where the bright square is, and paints by moving the first input."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def estimate(self, frames):
        corner = frames[0].sum(-1).flatten(1).argmax(1)
        t = -torch.stack([corner % 16, corner // 16, 0 * corner], -1)[None].double()
        return Cameras(torch.eye(3).double().expand(*t.shape, 3), t, torch.ones_like(t[..., 0])), None

    def forward(self, inputs, cameras, state):
        x, y, _ = (cameras.t[0, 0] - cameras.t[0, -1]).round().int().tolist()
        return inputs[:, :1].roll((y, x), (2, 3))


class Smuggler(Geometer):
    """Uses the camera's numbers to name a picture that it has learnt by heart."""

    seen, codes = [], torch.rand(500, generator=torch.Generator().manual_seed(0)).double()

    def estimate(self, frames):
        cameras, _ = super().estimate(frames)
        self.seen += list(frames[0])
        numbers = self.codes[len(self.seen) - frames.shape[1] : len(self.seen)]
        return Cameras(cameras.R, numbers[None, :, None] * torch.tensor([0, 0, 1.0]).double(), cameras.f), None

    def forward(self, inputs, cameras, state):
        return self.seen[(self.codes[: len(self.seen)] - cameras.t[0, -1, 2]).abs().argmin()][None, None]


def write_squares(folder, scenes, seed, cameras=True):
    for number in range(scenes):
        (scene := folder / f"s{number:02}").mkdir(parents=True)
        places, frames = np.random.default_rng(number // 2).integers(9, size=(3, 2)), []
        rng = np.random.default_rng([seed, number])
        offset, colour = rng.integers(4, size=2), rng.integers(100, 256, 3)
        for frame, (x, y) in enumerate(places + offset):
            pixels, pose = np.zeros((16, 16, 3), np.uint8), np.diag([1.0, -1, -1, 1])
            pixels[y : y + 4, x : x + 4], pose[:2, 3] = colour, (-x / 16, -y / 16)
            Image.fromarray(pixels).save(scene / f"{frame}.png")
            frames.append({"file_path": f"{frame}.png", "transform_matrix": pose.tolist()})
        if cameras:
            (scene / "transforms.json").write_text(json.dumps({"frames": frames}))
    return folder


def test_eval_tells_geometry_from_smuggling(shaken, tmp_path):
    options = EvalOptions(data=(write_squares(tmp_path / "a", 20, 0),), split="all", lpips="never")
    description = shaken.description | {"uses_state": False}
    honest, cheat = (evaluate(Synthesizer(description, kind()), options, World()) for kind in (Geometer, Smuggler))
    assert (
        honest["psnr"] == cheat["psnr"] == pytest.approx(120)
        and max(honest["psnr_swapped"], cheat["psnr_swapped"]) < 40
    )
    assert (honest["psnr_transfer"], honest["shift_r2"], honest["pose_accuracy_5"]) == pytest.approx((120, 1, 1))
    assert cheat["psnr_transfer"] < 60 and cheat["shift_r2"] < 0.2 and cheat["pose_accuracy_30"] < 0.1

    plain = options.updated({"data": write_squares(tmp_path / "b", 4, 0, cameras=False)})
    untested = evaluate(Synthesizer(description, Geometer()), plain, World())
    assert untested["psnr_transfer"] is untested["shift_r2"] is None and "untested" in untested["geometry"]
    twinned = plain.updated({"twins": write_squares(tmp_path / "c", 4, 1, cameras=False)})
    assert evaluate(Synthesizer(description, Geometer()), twinned, World())["psnr_transfer"] == pytest.approx(120)


def test_lpips_is_used_where_its_weights_are(shaken, discs, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    monkeypatch.setattr(torchvision.models, "vgg16", lambda weights: types.SimpleNamespace(features=features))
    options = EvalOptions(data=(discs,), split="all", limit=1)
    assert evaluate(shaken, options, World())["lpips"] is None
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "vgg16-397923af.pth").touch()
    facts = evaluate(shaken, options, World())
    assert 0 < facts["lpips"] != facts["lpips_baseline"]


@pytest.mark.slow
def test_two_processes_score_as_one(model_folder, discs):
    arguments = ("views", "eval", model_folder, "--data", discs, "--split", "all", "--lpips", "never", "--json")
    assert spawn(*arguments, processes=2).json() == cli(*arguments).json()


def test_a_training_checkpoint_imports_and_fine_tunes(shaken, discs, tmp_path):
    weights = {f"model.{key}": value for key, value in shaken.network.state_dict().items()}
    arguments = argparse.Namespace(size=16, num_frames=4, fps=2.0, drop_state=True)
    torch.save(
        {"model": weights, "optimizer": {}, "scheduler": {}, "step": 9, "args": arguments}, tmp_path / "a.pt"
    )
    assert cli("views", "import", tmp_path / "a.pt", "--out", tmp_path / "model", "--json").json()["notes"] == []
    model = rk.load(tmp_path / "model")
    assert [model.description[name] for name in ("image_size", "num_frames", "uses_state")] == [[16], 4, False]
    tuned = rk.learner("views", data=discs, init_from=tmp_path / "model", image_size=24).model
    torch.testing.assert_close(tuned.state_dict(), shaken.state_dict(), rtol=0, atol=0)
    torch.save({"fc.weight": torch.zeros(2, 2)}, tmp_path / "other.pt")
    refused = cli("views", "import", tmp_path / "other.pt", "--out", tmp_path / "other")
    assert refused.status == 2 and "does not hold RayDer's weights" in refused.err


@pytest.mark.parametrize(
    ("name", "size"), [("rayder_l.pt", 256), ("rayder_l_576.pt", 576), ("rayder_l_576/a.pt", 576), ("576.pt", 256)]
)
def test_the_name_of_a_released_file_gives_its_size(shaken, tmp_path, name, size):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    torch.save(shaken.network.state_dict(), file)
    notes = cli("views", "import", file, "--out", tmp_path / "model", "--json").json()["notes"]
    assert rk.load(tmp_path / "model").description["image_size"] == [size] and f"image_size {size}" in notes[0]


@pytest.mark.slow
def test_the_demo_writes_its_report(tmp_path):
    facts = cli("demo", "views", "--steps", 2, "--out", tmp_path, "--json").json()
    assert (
        "dB" in facts["The same, with a twin's poses"] and (tmp_path / "report.html").read_text().count("<img") == 3
    )


@pytest.mark.slow
def test_tiny_learns_geometry(tmp_path):
    train, fresh = (
        write_discs(tmp_path / "train", 1000, seed=5),
        write_discs(tmp_path / "fresh", 256, seed=6, twins=True),
    )
    succeed(cli("views", "train", "--preset", "tiny", "--data", train, "--out", tmp_path / "run"))
    facts = cli("views", "eval", tmp_path / "run", "--data", fresh, "--split", "all", "--json").json()
    print(facts)
    assert facts["psnr"] >= facts["psnr_baseline"] + 5 and facts["psnr_transfer"] >= facts["psnr_baseline"] + 4
    check = rk.load(tmp_path / "run").predict(fresh / "00000").check()
    assert (
        check.psnr > check.psnr_baseline
        and facts["shift_r2"] >= 0.95
        and facts["psnr_swapped"] <= facts["psnr"] - 6
    )


@pytest.mark.slow
def test_small_learns_scenes_with_depth(tmp_path):
    train, fresh = write_solids(tmp_path / "train", 3000), write_solids(tmp_path / "fresh", 256, seed=1, twins=True)
    succeed(cli("views", "train", "--preset", "small", "--data", train, "--out", tmp_path / "run", "--seed", 3))
    facts = cli("views", "eval", tmp_path / "run", "--data", fresh, "--split", "all", "--json").json()
    print(facts)
    assert facts["psnr"] >= facts["psnr_baseline"] + 3 and facts["psnr_transfer"] >= facts["psnr_baseline"] + 2
    assert facts["shift_r2"] >= 0.8 and facts["turn_r2"] >= 0.5
    if facts["turn_r2"] < 0.8:
        pytest.xfail(f"the poses explain {facts['turn_r2']:.2f} of the turns, and the aim is 0.8")
