"""Cameras that pycolmap and Nerfstudio's conventions read as we meant them, and cameras that a user gives."""

import json

import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from support import cli, succeed

from researchkit.views.config import PredictOptions
from researchkit.views.inference import write_prediction
from researchkit.views.model.cameras import Cameras, pluecker_rays
from researchkit.views.solids import camera_poses, solid_clip

POINT = np.array([0.3, -0.4, 0.2])
UNDO = {1: None, 3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}


def bright_spot(pixels):
    """Its place, with the picture's corner at 0, 0."""
    weights = np.asarray(pixels, float).reshape(*np.shape(pixels)[:2], -1).mean(-1).clip(20) - 20
    return ((np.indices(weights.shape) + 0.5) * weights).sum((1, 2))[::-1] / weights.sum()


@pytest.mark.parametrize(
    "orientation, name", [(1, "a{}.jpg"), (1, "my photo {}.png"), (3, "a{}.jpg"), (6, "IMG {}.JPG"), (8, "é{}.jpg")]
)
def test_true_cameras_project_a_known_point(shaken, tmp_path, monkeypatch, orientation, name):
    poses, (width, height), focal = camera_poses(np.random.default_rng(0), 3), (240, 320), 200
    (tmp_path / "my photos").mkdir()
    (exif := Image.Exif())[0x0112] = orientation
    for number, pose in enumerate(poses):
        seen = np.linalg.solve(pose, [*POINT, 1])
        x, y = focal * seen[:2] / seen[2] + [width / 2, height / 2]
        rows, columns = np.indices((height, width)) + 0.5
        photo = Image.fromarray((255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 18)).astype(np.uint8))
        stored = photo.transpose(UNDO[orientation]) if UNDO[orientation] else photo
        stored.save(tmp_path / "my photos" / name.format(number), exif=exif, quality=95)
    # The focal value whose rays, on the network's 16 pixels, are those of the photo's central square.
    matrices = torch.tensor(poses)
    true = Cameras(matrices[:, :3, :3], matrices[:, :3, 3], torch.full((3,), focal / 15 / 7.5).double())
    corner = pluecker_rays(true.relative_to(true)[0], 16, 16)[0, 0, :3]
    assert corner[0] / corner[2] == pytest.approx((7.5 - width / 2) / focal)
    monkeypatch.setattr(shaken.network, "estimate", lambda frames: (true[None], None))
    facts = write_prediction(
        shaken, PredictOptions(source=(tmp_path / "my photos",), steps=1), out := tmp_path / "my out"
    )

    point = np.linalg.solve(poses[0], [*POINT, 1])  # the first camera is the world
    model = pycolmap.Reconstruction(out / "colmap")
    assert model.num_reg_images() == 3
    for image in model.images.values():
        pixels = pycolmap.Bitmap.read(f"{facts['images']}/{image.name}", True).to_array()
        assert pixels.shape[:2] == (image.camera.height, image.camera.width)
        print("pycolmap", error := np.linalg.norm(image.project_point(point[:3]) - bright_spot(pixels)))
        assert error < 0.5
    for frame in json.loads((out / "transforms.json").read_text())["frames"]:
        right, up, back, _ = np.linalg.solve(frame["transform_matrix"], point)  # Nerfstudio's camera axes
        place = frame["cx"] + frame["fl_x"] * right / -back, frame["cy"] - frame["fl_y"] * up / -back
        assert back < 0 and np.linalg.norm(place - bright_spot(Image.open(out / frame["file_path"]))) < 0.5


def test_given_cameras_are_rendered_in_any_world(shaken, model_folder, tmp_path):
    rng = np.random.default_rng(0)
    (photos := tmp_path / "photos").mkdir()
    for number, picture in enumerate(solid_clip(rng, camera_poses(rng, 3))):
        Image.fromarray(picture[4:28]).save(photos / f"{number}.png")

    def predict(out, *flags):
        return cli("views", "predict", model_folder, photos, "--out", tmp_path / out, "--json", *flags)

    def renders(cameras):
        facts = predict("given", "--cameras", cameras).json()
        assert facts.get("alignment_degrees", 0) < 0.01
        pictures = [np.asarray(Image.open(path), int) for path in sorted((tmp_path / "given/renders").iterdir())]
        return np.stack(pictures), facts["aligned_by_photos"]

    succeed(predict("first"))
    found = shaken.predict(photos)
    expected = np.stack(list(found.render(found.cameras)))
    model = pycolmap.Reconstruction(tmp_path / "first/colmap")
    model.transform(pycolmap.Sim3d(5.0, pycolmap.Rotation3d(Rotation.from_rotvec([1, 2, 0]).as_quat()), [3, 0, 1]))
    (tmp_path / "theirs").mkdir()
    model.write(tmp_path / "theirs")
    for cameras, aligned_by in {"first/transforms.json": 0, "theirs": 3}.items():
        pictures, shared = renders(tmp_path / cameras)
        assert np.abs(pictures - expected).max() <= 1 and shared == aligned_by

    last = json.loads((tmp_path / "first/transforms.json").read_text())["frames"][2]
    del last["file_path"]
    (file := tmp_path / "mine.json").write_text(json.dumps({"frames": [last, last | {"fl_x": 3 * last["fl_x"]}]}))
    same, zoomed = np.abs(renders(file)[0] - expected[2]).max((1, 2, 3))
    assert same <= 1 < zoomed
    for change, message in [
        ({"fl_x": 0}, "camera 1: the focal length is 0"),
        ({"cx": 2}, "far from the picture's"),
    ]:
        file.write_text(json.dumps({"frames": [last | change]}))
        done = predict("given", "--cameras", file)
        assert done.status == 2 and "mine.json" in done.err and message in done.err
