"""OneVision-Encoder's step.

It decodes each photo whole and crops it with torchvision; decodes and normalises all the frames of every clip, then
picks patches or frames; runs a ViT for each kind of input; and has a sampled softmax for each of 8 labels, with
dense AdamW on the centres. It shares our video reader, our rotary angles, and the per-slot head of `--head
reference`.

Published is the first stage: 3 of the base ViT's 12 layers on photos of ImageNet's size. Small adds the second
stage's videos, of Kinetics' size, stored as the original stores them. A set has 2,000 classes for each of its rows
in the batch, as each of eight processes has 250,000 centres for its 128 images. Ours keeps no photo decoded, as for
a large set, and has its cache of frames unless that is turned off.
"""

import copy
from pathlib import Path

import numpy as np
import torch
from footage import jpeg, write_film
from torch.nn import functional as F
from torchvision.io import decode_image
from torchvision.transforms import v2

from baselines import Baseline, Weights, attend, rotated
from researchkit.encoder.config import PRESETS
from researchkit.encoder.model.heads import PerSlotPartialFC
from researchkit.encoder.model.network import MEAN, STD
from researchkit.encoder.model.patches import binned_frames, clip_frames
from researchkit.encoder.model.rope import positions_of, rope_angles
from researchkit.encoder.objective import sample_loss
from researchkit.media.video import Video

ROWS = {"published": {"photos": 2}, "small": {"photos": 5, "clips": 5}}
NETWORK = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
INPUTS = ("image_size", "video_size", "clip_frames", "num_frames")


def write_data(data: Path) -> None:
    data.mkdir()
    film, rng = write_film(data / "take.mp4", (340, 256), "HEVC", 48, 6).read_bytes(), np.random.default_rng(0)
    for n in range(64):  # more videos than the reader remembers
        (data / f"{n}.jpg").write_bytes(jpeg(500, 375, n))
        (data / f"{n}.mp4").write_bytes(film)
        np.save(data / f"{n}.npy", np.sort(rng.choice(32 * 36, 4 * 36, replace=False)).astype(np.int32))
    labels = [" ".join(map(str, rng.choice(4000, 10, replace=False))) for _ in range(64)]
    (data / "photos.txt").write_text("".join(f"{n}.jpg {own}\n" for n, own in enumerate(labels)))
    (data / "clips.txt").write_text("".join(f"{n}.mp4 {own} {n}.npy\n" for n, own in enumerate(labels)))


def settings(size: str, folder: Path) -> dict:
    sets = [
        {"name": name, "data": folder / "data" / f"{name}.txt", "batch_size": rows, "classes": 2000 * rows}
        for name, rows in ROWS[size].items()
    ]
    smaller = {name: PRESETS["tiny"][name] for name in (*NETWORK, *INPUTS) if size == "small"} or {
        "num_hidden_layers": 3
    }
    return {"preset": "base", "datasets": sets, "batch_size": sum(ROWS[size].values()), "val_share": 0, **smaller}


def normalised(pixels: torch.Tensor) -> torch.Tensor:
    """Bytes [..., 3, H, W] as floats."""
    return v2.functional.normalize(pixels.float(), [255 * m for m in MEAN], [255 * s for s in STD], inplace=True)


def strip(patches: torch.Tensor) -> torch.Tensor:
    """Patches [..., N, 3, p, p] as a picture one patch wide."""
    return patches.transpose(-4, -3).flatten(-3, -2)


class OneVision(Baseline):
    def __init__(self, learn) -> None:
        self.w, self.heads, self.rng = Weights(learn.model.network), {}, np.random.default_rng(0)
        for name, task in learn.wrapper.tasks.items():
            self.heads[name] = PerSlotPartialFC(
                copy.deepcopy(task.head.weight.data), task.head.owned, task.head.margin
            )
            self.heads[name].rate = task.sample_rate
        super().__init__(learn, self.w.values(), *([head.weight] for head in self.heads.values()))
        crop = v2.RandomResizedCrop(self.config.image_shape, (0.7, 1), (0.8, 1.25))
        self.augment = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def photo(self, path: Path, mode: str) -> tuple:
        grid = [side // 14 for side in self.config.image_shape]
        return normalised(self.augment(decode_image(path))), positions_of(torch.arange(grid[0] * grid[1]), grid)

    def clip(self, path: Path, mode: str) -> tuple:
        video, (length, rows, _), side = Video(path), self.config.clip_grid, self.config.video_size
        frames = normalised(
            torch.from_numpy(video.frames(clip_frames(len(video), length), (side, side))).movedim(3, 1)
        )
        if mode == "codec":
            indices = torch.from_numpy(np.load(path.with_suffix(".npy"))).long()
            t, h, w = (positions := positions_of(indices, (rows, rows))).T
            return strip(frames.view(length, 3, rows, 14, rows, 14)[t, :, h, :, w]), positions
        times = torch.from_numpy(binned_frames(length, self.config.num_frames, self.rng))
        if mode == "collage":
            return strip(frames[times]), positions_of(torch.arange(len(times) * rows**2), (len(times) * rows, rows))
        return strip(frames[times]), positions_of(
            (times[:, None] * rows**2 + torch.arange(rows**2)).flatten(), (rows, rows)
        )

    def load(self, step: int) -> tuple:
        parts = []
        for part, rows in self.feed.sampler(step).items():
            name, _, mode = part.partition("/")
            samples, read = self.feed.sets[name].splits["train"], self.clip if mode else self.photo
            inputs = zip(*(read(Path(samples.where(index)), mode) for index in rows.indices), strict=True)
            labels = torch.from_numpy(self.rng.permuted(samples.labels[rows.indices], axis=1))
            parts.append((name, *map(torch.stack, inputs), labels))
        return tuple(parts)

    def mlp(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return self.w.linear(f"{name}.fc2", F.gelu(self.w.linear(f"{name}.fc1", x)))

    def embed(self, pixels: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        w, width, heads = self.w, self.config.hidden_size, self.config.num_attention_heads
        angles = rope_angles(positions, width // heads)[:, :, None]
        turn = angles.cos(), angles.sin()
        x = w.norm(
            "layernorm_pre", F.conv2d(pixels, w["embeddings.patch_embedding.weight"], stride=14).flatten(2).mT
        )
        for layer in (f"encoder.layers.{n}" for n in range(self.config.num_hidden_layers)):
            y = w.norm(f"{layer}.layer_norm1", x)
            q, k, v = (w.linear(f"{layer}.self_attn.{role}_proj", y).unflatten(2, (heads, -1)) for role in "qkv")
            x = x + w.linear(f"{layer}.self_attn.out_proj", attend(rotated(q, *turn), rotated(k, *turn), v))
            x = x + self.mlp(f"{layer}.mlp", w.norm(f"{layer}.layer_norm2", x))
        x, maps = (
            w.norm("layernorm_post", x),
            (w[f"head.attention.in_proj_{kind}"].chunk(3) for kind in ("weight", "bias")),
        )
        qkv = (
            y.unflatten(2, (heads, -1)) for y in map(F.linear, (w["head.probe"].expand(len(x), 1, -1), x, x), *maps)
        )
        pooled = w.linear("head.attention.out_proj", attend(*qkv))[:, 0]
        return pooled + self.mlp("head.mlp", w.rms_norm("head.norm", pooled))

    def loss(self, *parts: tuple) -> torch.Tensor:
        total = 0
        for name, head in self.heads.items():
            own = [(self.embed(pixels, places), labels) for of, pixels, places, labels in parts if of == name]
            total = total + sample_loss(head(*map(torch.cat, zip(*own, strict=True)), 8)).mean()
        return total

    def check(self, micro_batch, ours) -> None:
        parts = [
            (name.partition("/")[0], normalised(strip(part["patches"])), part["positions"], part["labels"])
            for name, part in micro_batch.items()
        ]
        for head in self.heads.values():
            head.eval()  # all classes take part, on both sides
        # A sample's other 9 labels are negatives here and masked in ours, which is all that may differ.
        torch.testing.assert_close(self.loss(*parts), ours, rtol=2e-3, atol=0)
        for head in self.heads.values():
            head.train()


def baselines(learn, folder: Path) -> dict[str, Baseline]:
    feed = learn.dls.train.dataset
    feed.images["photos"].room, feed.images["photos"].kept = 0, {}
    return {"original": OneVision(learn)}
