"""CROG's step.

It paints and blurs its targets at the photo's size (grasp_geometry.py), letterboxes them, and keeps every fourth
pixel. Its projector makes five groups of features and convolves each with the sentence's kernel. It shares our
encoders, neck and decoder, which are the original's layers, and our index of the labels. It letterboxes with
Pillow's resize, where the original has OpenCV. Ours draws other targets and has another loss, so the check is of
the network's outputs, and of the loss against our `reference` setting.

The photos have OCID-VLG's size. Published is the whole ResNet-50 model, on the least batch that BatchNorm takes, at
224 pixels instead of 416. Small has `tiny`'s head on a random ResNet-18 and two layers of text.
"""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from grasp_geometry import SHAPE, raster_targets
from PIL import Image
from torch.nn import functional as F

from baselines import Baseline
from researchkit.grasp.config import PRESETS
from researchkit.grasp.labels import open_scene
from researchkit.grasp.model.geometry import PADDING
from researchkit.grasp.objective import reference_losses
from researchkit.grasp.tabletop import write_tabletops

HEAD = (
    "image_encoder",
    "sentence_width",
    "width",
    "fine_width",
    "coarse_width",
    "decoder_layers",
    "heads",
    "mlp_width",
)
SMALL = {name: PRESETS["tiny"][name] for name in (*HEAD, "batch_size")}
SMALL |= {"pretrained": False, "vocabulary": 500, "text_width": 48, "text_heads": 2, "text_layers": 2}


def write_data(data: Path) -> None:
    write_tabletops(data, 12, size=SHAPE[::-1])


def settings(size: str, folder: Path) -> dict:
    sizes = SMALL if size == "small" else {"batch_size": 2}
    return {
        "preset": "crog",
        "data": folder / "data",
        "image_size": 224,
        "val_share": 0,
        "pretrained": False,
        **sizes,
    }


class Crog(Baseline):
    def __init__(self, learn) -> None:
        self.ours, self.network = learn.model, copy.deepcopy(learn.model)
        super().__init__(learn, self.network.parameters())

    def letterboxed(self, image: Image.Image, method: Image.Resampling, fill=0) -> torch.Tensor:
        side = self.config.image_size
        canvas, height = Image.new(image.mode, (side, side), fill), side * image.height // image.width
        canvas.paste(image.resize((side, height), method), (0, (side - height) // 2))
        return torch.from_numpy(np.array(canvas))

    def sample(self, index: int) -> tuple:
        label = self.feed.labels.label(int(self.feed.rows[index]))
        image = (
            self.letterboxed(Image.open(label.image), Image.Resampling.BICUBIC, PADDING).permute(2, 0, 1).float()
        )
        drawn = [Image.open(label.mask).convert("L"), *map(Image.fromarray, raster_targets(label.grasps))]
        mask, quality, angle, width = (self.letterboxed(one, Image.Resampling.BILINEAR).float() for one in drawn)
        doubled = 2 * angle.deg2rad()
        return (
            image,
            label.sentence,
            torch.stack([mask / 255, quality / 255, doubled.sin(), doubled.cos(), width / 255]),
        )

    def read(self, indices) -> tuple:
        images, sentences, maps = zip(*map(self.sample, indices), strict=True)
        return torch.stack(images), sentences, torch.stack(maps)

    def load(self, step: int) -> tuple:
        return self.read(self.feed.sampler(step)["samples"].indices)

    def outputs(self, images: torch.Tensor, sentences) -> torch.Tensor:
        net, count = self.network, len(images)
        text, (mean, std) = net.backbone.read(sentences), net.pixel_range
        x = net.neck(net.backbone.visual((images - mean) / std), text.sentence, torch.arange(count))
        groups, made = net.proj.vis(net.decoder(x, text)).chunk(5, 1), net.proj.txt(text.sentence)
        kernels, biases = made[:, :-1].reshape(count, -1, 3, 3), made[:, -1]
        return torch.stack(
            [F.conv2d(one.flatten(0, 1), kernels, biases, padding=1, groups=count) for one in groups], 1
        )

    def loss(self, images, sentences, maps) -> torch.Tensor:
        raw, maps = self.outputs(images, sentences), maps[..., ::4, ::4]
        mask = F.binary_cross_entropy_with_logits(raw[:, 0], maps[:, 0], 1 + 0.5 * maps[:, 0])
        return mask + 4 * F.smooth_l1_loss(raw[:, 1:], maps[:, 1:])

    def check(self, micro_batch, ours) -> None:
        self.network.eval()
        rows, coder = micro_batch["samples"], replace(self.feed.coder, reference=True)
        raw = self.ours(rows["image"], rows["sentences"], rows["owners"])
        torch.testing.assert_close(
            self.outputs(rows["image"], rows["sentences"]), raw, rtol=0, atol=1e-3 * raw.std()
        )
        scenes = [open_scene(self.feed.labels.label(int(self.feed.rows[index]))) for index in rows["index"]]
        maps = torch.from_numpy(
            np.stack([coder.targets(one.targets[0], coder.frame(one.image.size)) for one in scenes])
        )
        expected = sum(term.mean() for term in reference_losses(raw, maps, maps[:, 1]).values())
        torch.testing.assert_close(self.loss(*self.read(rows["index"])), expected, rtol=0.01, atol=0)
        self.network.train()


def baselines(learn, folder: Path) -> dict[str, Baseline]:
    return {"original": Crog(learn)}
