"""Photos and videos for the benchmarks. Decoding costs what a file's bits cost, so they have detail and grain."""

import io
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

FPS = 30
CODINGS = {
    "H.264": ("libx264", {}),  # x264's defaults: three B-frames, and a key frame every 250
    "HEVC": ("libx265", {"preset": "ultrafast", "crf": "23"}),  # as the encoder's original stores its videos
}
CODINGS["HEVC"][1]["x265-params"] = "keyint=16:min-keyint=16:bframes=0:ref=1:scenecut=0:log-level=none:pools=none"


def landscape(width: int, height: int, seed: int, grain: float = 3.0) -> np.ndarray:
    """uint8 [H, W, 3] with detail at every scale, and a sensor's grain."""
    rng, planes = np.random.default_rng(seed), np.zeros((3, 2, 2), np.float32)
    for halvings in range(max(width, height).bit_length() - 2, -1, -1):
        size = max(width >> halvings, 1), max(height >> halvings, 1)
        planes = np.stack([Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes])
        shape = (3 if halvings > 3 else 1, *planes.shape[1:])
        planes += grain * 1.35**halvings * rng.standard_normal(shape, np.float32)
    return (128 + planes).clip(0, 255).astype(np.uint8).transpose(1, 2, 0).copy()


def jpeg(width: int, height: int, seed: int) -> bytes:
    Image.fromarray(landscape(width, height, seed)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _take(size: tuple[int, int], frames: int, codec: str, options: Mapping[str, str]) -> io.BytesIO:
    """A camera that sways over a landscape, while a piece of another flies past."""
    (width, height), file = size, io.BytesIO()
    ground, piece = (
        Image.fromarray(landscape(2 * width, 2 * height, 0, 6)),
        landscape(width // 4, height // 4, 1, 9),
    )
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(codec, FPS, {"threads": "1", **options}, width=width, height=height)
        for number in range(frames):
            left, top, zoom = 0.3 + np.array([0.3, 0.3, 0.2]) * np.sin(number / np.array([40, 70, 55]))
            box = np.array([left, top, left + 0.8 + zoom, top + 0.8 + zoom]) * (size * 2)
            picture = ground.resize(size, Image.Resampling.BILINEAR, tuple(box))
            picture.paste(Image.fromarray(piece), (5 * number % width, height // 3))
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    file.seek(0)
    return file


def write_film(path: Path, size: tuple[int, int], coding: str, frames: int, repeats: int = 1) -> Path:
    """An MP4 of one take, repeated without encoding it again."""
    take = _take(size, frames, *CODINGS[coding]).getvalue()
    with av.open(path, "w") as film:
        with av.open(io.BytesIO(take)) as source:
            stream = film.add_stream_from_template(source.streams.video[0])
        for repeat in range(repeats):
            with av.open(io.BytesIO(take)) as source:
                for packet in (packet for packet in source.demux() if packet.size):
                    shift = int(Fraction(repeat * frames, FPS) / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    film.mux(packet)
    return path
