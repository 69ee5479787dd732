"""Small scenes with their camera files. Camera n stands at x = n / 10."""

import json
import struct

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation


def write_frames(folder, pattern="{:02}.png", count=4, seed=0, shrink=1, size=(64, 48), mode="RGB", orientation=1):
    folder.mkdir(parents=True, exist_ok=True)
    names = [pattern.format(number) for number in range(count)]
    exif = Image.Exif()
    exif[0x0112] = orientation
    for number, name in enumerate(names):
        colours = np.random.default_rng([seed, number]).integers(256, size=(3, 4, 3), dtype=np.uint8)
        image = Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR)
        image.reduce(shrink).convert(mode).save(folder / name, exif=exif)
    return names


def poses_of(count):
    """Camera to world, each turned its own way."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(np.arange(count)[:, None] * [0.1, -0.2, 0.3]).as_matrix()
    poses[:, 0, 3] = np.arange(count) / 10
    return poses


def write_transforms(folder, names, changes=None, **lens):
    """`changes` gives some frames other settings by their number, or None to leave them out."""
    changes = changes or {}
    frames = [
        {"file_path": name, "transform_matrix": (pose * [1, -1, -1, 1]).tolist()} | changes.get(number, {})
        for number, (name, pose) in enumerate(zip(names, poses_of(len(names)), strict=True))
        if changes.get(number, {}) is not None
    ]
    lens = {"w": 64, "h": 48, "fl_x": 60, "fl_y": 60, "cx": 32, "cy": 24} | lens
    (folder / "transforms.json").write_text(json.dumps(lens | {"frames": frames}))


def write_colmap(folder, names, binary=False, model=(1, "PINHOLE"), parameters=(60, 60, 32, 24)):
    """Listed backwards; every second photo has no points."""
    folder.mkdir(parents=True)
    text, packed = "# IMAGE_ID, QW, QX\n", struct.pack("<Q", len(names))
    for number, pose in reversed(list(enumerate(np.linalg.inv(poses_of(len(names)))))):
        x, y, z, w = Rotation.from_matrix(pose[:3, :3]).as_quat().tolist()
        fields = [number + 1, w, x, y, z, *pose[:3, 3].tolist(), 5]
        points = 4 * (number % 2)
        text += " ".join(map(str, [*fields, names[number]])) + "\n" + " ".join(["1.5 2.5 -1"] * points) + "\n"
        packed += struct.pack("<I7dI", *fields) + names[number].encode() + struct.pack("<xQ", points)
        packed += struct.pack("<2dq", 1.5, 2.5, -1) * points
    if binary:
        lens = struct.pack(f"<QIIQQ{len(parameters)}d", 1, 5, model[0], 64, 48, *parameters)
        files = {"cameras.bin": lens, "images.bin": packed}
        files |= dict.fromkeys(["points3D.bin", "rigs.bin", "frames.bin"], bytes(8))
    else:
        lens = " ".join(map(str, [5, model[1], 64, 48, *parameters]))
        files = {"cameras.txt": lens.encode(), "images.txt": text.encode()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder / ("images.bin" if binary else "images.txt")
