"""FloodDiffusion 2's step.

It reads a .npy file for each clip, packs 8 windows behind one history, pads the batch, and runs a plain transformer
behind a dense mask. Text is cached by string and not padded beyond the batch's longest. So this is our own
algorithm, and it shares our layout of the windows, our loss matrix and our random clocks, which set the number of
tokens.

The clips have HumanML3D's lengths, 40 to 196 frames. Published is 2 of the 8 layers on two clips, the least that
has padding. The text encoder is `words`, since the published one is frozen and cached on both sides.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from baselines import Baseline, Weights, attend, rotated, sinusoids
from researchkit.engine.feeds import Row
from researchkit.motion.config import PRESETS
from researchkit.motion.losses import kinematic_matrix
from researchkit.motion.model.schedule import draw_clocks, pack

SMALL = {
    name: PRESETS["tiny"][name] for name in ("width", "mlp_width", "heads", "depth", "time_width", "batch_size")
}
WORDS = "a person walks runs turns left right forward slowly and then raises both arms jumps twice".split()


def write_data(data: Path) -> None:
    rng = np.random.default_rng(0)
    for child in ("new_joint_vecs", "texts"):
        (data / child).mkdir(parents=True)
    for n in range(64):
        np.save(data / f"new_joint_vecs/{n:06d}.npy", rng.standard_normal((rng.integers(40, 197), 263), np.float32))
        (data / f"texts/{n:06d}.txt").write_text(" ".join(rng.choice(WORDS, rng.integers(6, 19))) + "##0#0\n")
    (data / "train.txt").write_text("".join(f"{n:06d}\n" for n in range(64)))


def settings(size: str, folder: Path) -> dict:
    sizes = SMALL if size == "small" else {"batch_size": 2, "depth": 2}
    return {"preset": "humanml3d", "data": folder / "data", "text_encoder": "words", "val_share": 0, **sizes}


def padded(arrays) -> torch.Tensor:
    return pad_sequence([torch.as_tensor(array) for array in arrays], batch_first=True)


class FloodDiffusion(Baseline):
    def __init__(self, learn, data: Path) -> None:
        model, self.data = learn.model, data
        self.w, self.mean, self.std = Weights(model.network), model.mean, model.std
        super().__init__(learn, self.w.values())
        self.encode = cache(lambda text: model.encode([text])[0])
        self.matrix = (
            torch.eye(263) + kinematic_matrix(self.config.kinematic_loss, learn.wrapper.kinematics, self.std)
        ) / 2

    def sample(self, row: Row) -> tuple:
        config, rng, (clip, _, _) = self.config, row.rng("noise"), self.feed.split.entries[row.index]
        features = np.load(self.data / "new_joint_vecs" / Path(clip.name).name)
        text = "" if rng.random() < config.text_dropout else clip.captions[0].text
        packed = pack(len(features), config.band, draw_clocks(len(features), config.band, config.windows, rng))
        levels = (packed.levels + config.level_jitter * rng.standard_normal(len(packed.levels))).clip(0, 1)
        return (
            text,
            features,
            rng.standard_normal(features.shape, np.float32),
            *packed._replace(levels=np.float32(levels)),
        )

    def load(self, step: int) -> tuple:
        indices = self.feed.sampler(step)["samples"].indices
        rows = [Row("samples", index, self.config.seed, step, place) for place, index in enumerate(indices)]
        texts, *arrays = zip(*map(self.sample, rows), strict=True)
        return texts, *map(padded, arrays)

    def mlp(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return self.w.linear(f"{name}.2", F.gelu(self.w.linear(f"{name}.0", x), approximate="tanh"))

    def attention(self, name: str, x, context, mask, turn=None) -> torch.Tensor:
        w = self.w
        q, k = (
            w.rms_norm(f"{name}.norm_{role}", w.linear(f"{name}.{role}", y))
            for role, y in [("q", x), ("k", context)]
        )
        q, k, v = (y.unflatten(2, (self.config.heads, -1)) for y in (q, k, w.linear(f"{name}.v", context)))
        q, k = (rotated(q, *turn), rotated(k, *turn)) if turn else (q, k)
        return w.linear(f"{name}.o", attend(q, k, v, mask))

    def predict(self, x, levels, frames, mask, texts) -> torch.Tensor:
        w, config, tokens = self.w, self.config, [self.encode(text) for text in texts]
        text, heard = (
            self.mlp("text_embedding", padded(tokens)),
            padded(torch.ones(len(one), dtype=bool) for one in tokens),
        )
        e = w.linear("time_embedding.2", F.silu(w.linear("time_embedding.0", sinusoids(levels, config.time_width))))
        steering, x = w.linear("time_projection.1", F.silu(e)).unflatten(2, (6, -1)), w.linear("patch_embedding", x)
        turn = sinusoids(frames[..., None], config.width // config.heads).chunk(2, -1)
        for block in (f"blocks.{n}" for n in range(config.depth)):
            m = (w[f"{block}.modulation"] + steering).unbind(2)
            y = w.norm(None, x) * (1 + m[1]) + m[0]
            x = x + m[2] * self.attention(f"{block}.self_attn", y, y, mask[:, None], turn)
            y = w.norm(f"{block}.cross_attn_norm_layer", x)
            x = x + self.attention(f"{block}.cross_attn", y, text, heard[:, None, None])
            x = x + m[5] * self.mlp(f"{block}.ffn", w.norm(None, x) * (1 + m[4]) + m[3])
        shift, scale = (w["head.modulation"] + e[:, :, None]).unbind(2)
        return w.linear("head.head", w.norm(None, x) * (1 + scale) + shift)

    def loss(self, texts, features, noise, frames, levels, group, sees, scored) -> torch.Tensor:
        rows, history = torch.arange(len(frames))[:, None], group == 1
        clean, noise = ((features - self.mean) / self.std)[rows, frames], noise[rows, frames]
        mask = history[:, None] & (frames[:, None] < sees[..., None])
        mask |= (group[:, None] == group[..., None]) & ~history[..., None]
        residual = (
            self.predict(torch.lerp(noise, clean, levels[..., None]), levels, frames, mask, texts) - clean + noise
        )
        errors = (residual * (residual @ self.matrix)).mean(2) * scored
        return (errors.sum(1) / scored.sum(1)).mean()

    def check(self, micro_batch, ours) -> None:
        torch.testing.assert_close(self.loss(*self.load(0)), ours, rtol=1e-4, atol=0)


def baselines(learn, folder: Path) -> dict[str, Baseline]:
    return {"original": FloodDiffusion(learn, folder / "data")}
