"""The bytes of a video batch that reach the device, at the published size.

Ours is the buffer that the loader really copies. The original moves all 64 frames of each clip as normalised
float32, with 16-bit indices and the labels; that batch is built here from the same clips.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import researchkit as rk
from researchkit.encoder.demo import write_flights
from researchkit.encoder.model.codec import read_frames
from researchkit.encoder.model.patches import clip_frames
from researchkit.engine.loader import PackedBatch

CLIPS = 8


def main():
    with tempfile.TemporaryDirectory() as folder:
        data = write_flights(Path(folder, "clips"), {"train": CLIPS // 4}, frames=64)
        small = {"hidden_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}  # the network plays no part
        settings = {"batch_size": CLIPS, "val_share": 0, "cache_dir": Path(folder, "cache"), **small}
        learn = rk.learner("encoder", preset="base", data=data, **settings)
        ours, config = PackedBatch(learn.dls.train.steps[0]).buffer.nbytes, learn.config
        samples = learn.recipe.sets[0].splits["train"]
        videos = [samples.video(index) for index in range(CLIPS)]
        frames = np.stack([read_frames(video, clip_frames(len(video), 64), config) for video in videos])
    indices = torch.zeros(CLIPS, config.budget(), dtype=torch.int16)
    theirs = torch.from_numpy(frames).float().nbytes + indices.nbytes + samples.labels.nbytes
    print(f"{CLIPS} clips: {ours / 1e6:.1f} MB against {theirs / 1e6:.1f} MB")
    print(f"1/{theirs / ours:.1f} of the original's bytes; the target is 1/16")


if __name__ == "__main__":
    main()
