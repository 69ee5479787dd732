"""RayDer's step.

It decodes a video from its start with PyAV, converts only the clip's frames, and crops and resizes them as floats.
The network is views_speed.py's, which shares our weights, layers and kernels. "Dense" attends over the whole clip
behind masks, as the method is described. On a GPU the original skips the empty blocks of those masks, to which
"dense, by frame" is closer. Both run the whole backbone for all views in both passes.

The videos last ten seconds at 640 × 360, so that the original cuts one clip from each; from longer ones it cuts
several for one decoding. Published is XS on one clip, at 64 pixels instead of 128.
"""

import copy
from pathlib import Path

import av
import numpy as np
import torch
from footage import FPS, write_film
from torch.nn import functional as F
from views_speed import Dense

from baselines import Baseline
from researchkit.engine.feeds import Row
from researchkit.views.config import PRESETS
from researchkit.views.model.cameras import fit_frames
from researchkit.views.objective import reconstruct

SMALL = {
    name: PRESETS["tiny"][name] for name in ("width", "depth", "levels", "state_width", "image_size", "batch_size")
}


def write_data(data: Path) -> None:
    data.mkdir()
    film = write_film(data / "0.mp4", (640, 360), "H.264", 10 * FPS).read_bytes()
    for n in range(1, 64):  # more videos than the reader remembers
        (data / f"{n}.mp4").write_bytes(film)


def settings(size: str, folder: Path) -> dict:
    sizes = SMALL if size == "small" else {"image_size": 64, "batch_size": 1}
    return {"preset": "XS", "data": folder / "data", "val_share": 0, **sizes}


class RayDer(Baseline):
    def __init__(self, learn, by_frame: bool) -> None:
        self.dense = Dense(copy.deepcopy(learn.model.network), by_frame, learn.config.size[0])
        super().__init__(learn, self.dense.network.parameters())

    def clip(self, row: Row) -> torch.Tensor:
        scenes = self.feed.scenes
        with av.open(scenes.scene_index.location(scenes.rows[row.index])) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1
            wanted = self.feed.clips.draw(stream.frames, FPS, "random", row.rng("clip")).tolist()
            frames = zip(range(max(wanted) + 1), container.decode(stream), strict=False)
            found = {n: frame.to_ndarray(format="rgb24", threads=1) for n, frame in frames if n in wanted}
        return fit_frames(np.stack([found[n] for n in wanted]), self.config.size)

    def load(self, step: int) -> tuple:
        indices = self.feed.sampler(step)["samples"].indices
        rows = [Row("samples", index, self.config.seed, step, place) for place, index in enumerate(indices)]
        frames = torch.stack([self.clip(row) for row in rows])
        return frames, (torch.rand(frames.shape[:2]) >= 0.5).float()

    def loss(self, frames, keeps_state) -> torch.Tensor:
        return F.mse_loss(reconstruct(self.dense, frames, None, keeps_state)[0], frames[:, 1:])

    def check(self, micro_batch, ours) -> None:
        rows = micro_batch["samples"]
        assert (self.load(0)[0] - rows["frames"]).abs().mean() < 0.02, "the frames differ"
        torch.testing.assert_close(self.loss(rows["frames"], rows["keeps_state"]), ours, rtol=1e-4, atol=0)


def baselines(learn, folder: Path) -> dict[str, Baseline]:
    return {"dense": RayDer(learn, False), "dense, by frame": RayDer(learn, True)}
