"""Sparse clips from long videos: our reader beside plain PyAV decoding, TorchCodec and decord.

Each contender opens a file that it has not indexed, as a loader of a large set does, and returns the same frames at
half the size, on one thread. "PyAV" decodes from the start, converts only the wanted frames and stops at the last.
"PyAV, seeking" jumps to key frames, and is exact only at a constant frame rate. TorchCodec runs in its default,
exact mode; it needs FFmpeg's shared libraries. A peer that does not load is named and left out.

The videos last a minute at 640 × 360. "Spread" is the encoder's clip: a frame from each eighth of the video.
"Window" is that of views: six frames from six seconds. The gain over plain decoding grows with a video's length.
"""

import argparse
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import av
import numpy as np
import torch
from footage import FPS, write_film
from resident import growth, report_growth
from turns import report, seconds, take_turns

from researchkit.encoder.model.patches import binned_frames
from researchkit.media.video import Video
from researchkit.views.data.readers import ClipSampler

WIDTH, HEIGHT = 320, 180
TAKES = {"H.264": 250, "HEVC": 48}  # whole groups of pictures
CLIPS = {
    "spread": lambda frames, rng: binned_frames(frames, 8, rng),
    "window": lambda frames, rng: np.sort(ClipSampler(6, 1).draw(frames, FPS, "random", rng)),
}


def ours(path: Path, wanted: list[int]) -> np.ndarray:
    return Video(path).frames(wanted, (HEIGHT, WIDTH))


def scaled(frame: av.VideoFrame) -> np.ndarray:
    return frame.to_ndarray(width=WIDTH, height=HEIGHT, format="rgb24", interpolation="BICUBIC", threads=1)


def plain(path: Path, wanted: list[int]) -> np.ndarray:
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1
        frames = zip(range(wanted[-1] + 1), container.decode(video=0), strict=False)
        return np.stack([scaled(frame) for number, frame in frames if number in wanted])


def seeking(path: Path, wanted: list[int]) -> np.ndarray:
    with av.open(path) as container:
        stream, found, key = container.streams.video[0], [], None
        stream.thread_count = 1
        for stamp in (int(number / stream.guessed_rate / stream.time_base) for number in wanted):
            if key != (key := stream.index_entries.search_timestamp(stamp + stream.index_entries[0].timestamp)):
                container.seek(stamp, stream=stream)
                frames = container.decode(stream)
            found.append(scaled(next(frame for frame in frames if frame.pts >= stamp)))
        return np.stack(found)


def with_torchcodec(path: Path, wanted: list[int]) -> np.ndarray:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    decoder = VideoDecoder(path, dimension_order="NHWC", num_ffmpeg_threads=1, transforms=[Resize((HEIGHT, WIDTH))])
    return decoder.get_frames_at(wanted).data.numpy()


def with_decord(path: Path, wanted: list[int]) -> np.ndarray:
    from decord import VideoReader

    return VideoReader(str(path), width=WIDTH, height=HEIGHT, num_threads=1).get_batch(wanted).asnumpy()


def working_readers(path: Path) -> dict:
    readers = {"ours": ours, "PyAV": plain, "PyAV, seeking": seeking}
    for name, read in {"TorchCodec": with_torchcodec, "decord": with_decord}.items():
        try:
            read(path, [0])
            readers[name] = read
        except (ImportError, OSError, RuntimeError) as error:
            print(f"{name} is left out: {str(error).strip().splitlines()[0][:80]}")
    return readers


def check(path: Path, readers: dict, wanted: list[int]) -> None:
    """Scalers differ a little, so each frame must be close to ours, and closer than to its neighbours."""
    around = [ours(path, np.clip(np.add(wanted, step), 0, len(Video(path)) - 1)).astype(int) for step in (0, -1, 1)]
    for name, read in readers.items():
        gaps = np.abs(np.stack(around) - read(path, wanted)).mean((2, 3, 4))
        assert gaps[0].max() < 4 and not gaps.argmin(0).any(), f"{name} gives other frames: {gaps[0].round(1)}"


def compare(path: Path, readers: dict, clip: str, rounds: int) -> None:
    frames, names = len(Video(path)), count()

    def turn(read, rng):
        (unseen := path.with_stem(f"{path.stem}-{clip}-{next(names)}")).hardlink_to(path)
        read(unseen, CLIPS[clip](frames, rng).tolist())

    check(path, readers, CLIPS[clip](frames, np.random.default_rng(1)).tolist())
    turns = {name: partial(turn, read, np.random.default_rng(0)) for name, read in readers.items()}
    times = take_turns({name: partial(seconds, work) for name, work in turns.items()}, rounds)
    report(f"a {clip} clip (targets: 3 × for PyAV, 1 × for TorchCodec and decord)", times)
    report_growth({name: growth(partial(read, path, [frames // 10])) for name, read in readers.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--codings", nargs="+", choices=TAKES, default=list(TAKES))
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for coding in options.codings:
            repeats = max(round(options.seconds * FPS / TAKES[coding]), 1)
            path = write_film(
                Path(folder, f"{coding}.mp4"), (2 * WIDTH, 2 * HEIGHT), coding, TAKES[coding], repeats
            )
            frames = len(Video(path))
            print(f"\n{coding}: {frames:,} frames, {8e-6 * path.stat().st_size * FPS / frames:.2f} Mbit/s")
            readers = working_readers(path)
            for clip in CLIPS:
                compare(path, readers, clip, options.rounds)


if __name__ == "__main__":
    main()
