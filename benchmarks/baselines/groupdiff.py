"""GroupDiff's step, for SiT.

It reads one frozen latent from a .npy file for each image, draws noise and times with torch, and runs a plain DiT.
The original keeps grouped and single images in separate batches; here they share one, so that both sides attend to
the same tokens. Only the plan of the batches is shared. Ours also draws a fresh sample of each latent.

Published is 2 of sit-small's 8 layers on latents of 4 × 32 × 32, in the smallest batch that has a group and as many
single images.
"""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from footage import jpeg
from groupdiff_cache import make_files
from torch.nn import functional as F

from baselines import Baseline, Weights, attend, sinusoids


def write_data(data: Path) -> None:
    for n in range(64):
        (data / "photos" / str(n % 4)).mkdir(parents=True, exist_ok=True)
        (data / "photos" / str(n % 4) / f"{n}.jpg").write_bytes(jpeg(64, 64, n))
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    AutoencoderKL(**blocks, block_out_channels=(4, 4), norm_num_groups=4).save_pretrained(data / "vae")


def settings(size: str, folder: Path) -> dict:
    sizes = (
        {"batch_size": 8, "depth": 2}
        if size == "published"
        else {"width": 96, "depth": 4, "heads": 3, "patch_size": 4, "batch_size": 32}
    )
    latents = {"data": folder / "data/photos", "tokenizer": str(folder / "data/vae"), "image_size": 64}
    return {"preset": "sit-small", "groups_by": "class", "val_share": 0, **latents, **sizes}


class GroupDiff(Baseline):
    def __init__(self, learn, folder: Path) -> None:
        self.w = Weights(learn.model.denoiser)
        super().__init__(learn, self.w.values())
        self.paths = make_files(folder / f"latents-{self.config.width}", self.feed.source.cache)

    def load(self, step: int) -> tuple:
        plan, size = self.feed.sampler(step), self.config.group_size
        grouped, single = plan["groups"].indices, plan["singles"].indices
        x = torch.from_numpy(np.concatenate([np.load(self.paths[row]) for row in (*grouped, *single)]))
        y = torch.tensor([self.feed.null_label] * len(grouped) + self.feed.source.labels[single].tolist())
        groups = len(grouped) // size
        t = 0.999 * torch.cat([torch.rand(groups).repeat_interleave(size), torch.rand(len(single))])
        slots = torch.cat([torch.rand(groups, size).argsort().flatten(), torch.randint(size, (len(single),))])
        return x, y, t, slots, torch.randn_like(x), len(grouped)

    def attention(self, qkv: torch.Tensor, grouped: int) -> torch.Tensor:
        rows, tokens, _ = qkv.shape
        groups, singles = qkv.unflatten(2, (3, self.config.heads, -1)).split([grouped, rows - grouped])
        groups = groups.unflatten(0, (-1, self.config.group_size)).flatten(1, 2)
        return torch.cat([attend(*groups.unbind(2)).reshape(grouped, tokens, -1), attend(*singles.unbind(2))])

    def loss(self, x0, y, t, slots, noise, grouped) -> torch.Tensor:
        w, patch = self.w, self.config.patch_size
        x = torch.lerp(x0, noise, t[:, None, None, None])
        h = F.conv2d(x, w["x_embedder.proj.weight"], w["x_embedder.proj.bias"], patch).flatten(2).mT.contiguous()
        h, c = (
            h + w["pos_embed"],
            w.linear("t_embedder.mlp.2", F.silu(w.linear("t_embedder.mlp.0", sinusoids(t, 256)))),
        )
        c = c + w["y_embedder.embedding_table.weight"][y] + w["sample_embedder.embedding_table.weight"][slots]
        c = F.silu(c)[:, None]
        for block in (f"blocks.{n}" for n in range(self.config.depth)):
            m = w.linear(f"{block}.adaLN_modulation.1", c).chunk(6, -1)
            qkv = w.linear(f"{block}.attn.qkv", w.norm(None, h) * (1 + m[1]) + m[0])
            h = h + m[2] * w.linear(f"{block}.attn.proj", self.attention(qkv, grouped))
            hidden = F.gelu(w.linear(f"{block}.mlp.fc1", w.norm(None, h) * (1 + m[4]) + m[3]), approximate="tanh")
            h = h + m[5] * w.linear(f"{block}.mlp.fc2", hidden)
        shift, scale = w.linear("final_layer.adaLN_modulation.1", c).chunk(2, -1)
        out, side = w.linear("final_layer.linear", w.norm(None, h) * (1 + scale) + shift), x.shape[2] // patch
        velocity = out.view(len(x), side, side, patch, patch, -1).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)
        return F.mse_loss(velocity, noise - x0)

    def check(self, micro_batch, ours) -> None:
        groups, singles = micro_batch["groups"], micro_batch["singles"]
        batch = (torch.cat([groups[key], singles[key]]) for key in ("x", "y", "t", "slot", "noise"))
        torch.testing.assert_close(self.loss(*batch, len(groups["x"])), ours, rtol=1e-5, atol=0)


def baselines(learn, folder: Path) -> dict[str, Baseline]:
    return {"original": GroupDiff(learn, folder)}
