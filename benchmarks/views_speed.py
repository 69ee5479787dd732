"""How much the views recipe gains by skipping masked blocks and discarded work, and by remembering its inputs.

    python benchmarks/views_speed.py [--presets tiny XS] [--rounds 5]

The baselines share our weights, layers and kernels, and are checked to give the same numbers. "dense" is the method
as described: every layer attends over the whole clip behind a mask that is built once, and both passes run the
whole backbone for all views. "dense, by frame" also batches the frames in window layers. Contenders take turns,
times are CPU seconds, and ratios are medians of the rounds.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections import deque
from functools import cache, partial

import numpy as np
import torch
from torch.nn import functional as F

from researchkit.core.config import resolve_config
from researchkit.views.config import PRESETS, ViewsConfig
from researchkit.views.inference import Synthesizer, describe
from researchkit.views.model.blocks import everywhere, view_rule, visible_inputs, window_rule
from researchkit.views.model.cameras import camera_path, cameras_from, pluecker_rays
from researchkit.views.model.network import Grid
from researchkit.views.objective import reconstruct

SIDE, FRAMES = 64, 6


def masked(mask, q, k, v):
    flat = (x.reshape(-1, len(mask), *x.shape[3:]).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*flat, mask, scale=1.0).transpose(1, 2).reshape(q.shape)


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)


@cache
def windows(side, frames):
    places = torch.arange(side * side)
    return partial(masked, additive(torch.block_diag(*[window_rule(side, side)(places[:, None], places)] * frames)))


@cache
def views_mask(sees, tokens):
    places = torch.arange(len(sees) * tokens)
    return partial(masked, additive(view_rule(sees, len(sees), tokens)(places[:, None], places)))


class Dense:
    """A network's two passes with dense masks and nothing skipped."""

    def __init__(self, network, by_frame, side=SIDE):
        self.network, self.by_frame, self.side = network, by_frame, side

    def run(self, x, registers, roles, sees):
        backbone, frames = self.network.backbone, 1 if self.by_frame else x.shape[1]
        *outer, middle = backbone.grids(self.side, self.side, x.device)
        grids = [Grid(grid.positions, windows(round(len(grid.positions) ** 0.5), frames)) for grid in outer]
        x, skips = backbone.down(x, registers, roles, grids)
        x = backbone.middle(
            x, roles, middle, [views_mask(sees, x.shape[2]) if sees else everywhere] * self.network.depth
        )
        return backbone.up(x, skips, roles, grids), x[:, :, -1]

    def estimate(self, frames):
        net, (clips, views) = self.network, frames.shape[:2]
        start = net.camera_tokens.weight.expand(clips, views, -1)
        _, x = self.run(F.pad(frames, (0, 6)), start, net._roles(sought=views), None)
        return cameras_from(net.camera_pose_head(x), net.intrinsics_head(x)[..., 0]), net.dynamic_state_head(x)

    def __call__(self, inputs, cameras, state=None, next_frame=False):
        net, given, (clips, views) = self.network, inputs.shape[1], cameras.f.shape
        x = torch.cat(
            [F.pad(inputs, (0,) * 7 + (views - given,)), pluecker_rays(cameras, self.side, self.side)], -1
        )
        roles, sees = net._roles(0, given, views - given), visible_inputs(given, views - given, next_frame)
        return self.run(x, net._registers(clips, views, state), roles, sees)[0][:, given:]


def model_of(preset):
    torch.manual_seed(0)
    model = Synthesizer(describe(resolve_config(ViewsConfig, PRESETS, None, {"preset": preset})))
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return model


def race(contenders, rounds):
    """Print each contender's time, and return how many times slower than the first each of the others is."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            start = time.process_time()
            work()
            seconds[name].append(time.process_time() - start)
    ratios = {name: statistics.median(np.divide(times, seconds["ours"])) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"  {name:18}{statistics.median(times):8.3f} s{ratios[name]:7.2f} ×", flush=True)
    return ratios


def training(preset, rounds):
    print(f"{preset}: a training step on {FRAMES} frames of {SIDE} pixels")
    network, frames = model_of(preset).network, torch.rand(1, FRAMES, SIDE, SIDE, 3) * 2 - 1
    optimizer = torch.optim.AdamW(network.parameters(), lr=0, fused=True)

    def step(version):
        loss = F.mse_loss(reconstruct(version, frames, None, torch.ones(1, FRAMES))[0], frames[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        return loss.detach(), norm

    versions = {"ours": network, "dense": Dense(network, False), "dense, by frame": Dense(network, True)}
    ours, *others = map(step, versions.values())
    torch.testing.assert_close(others, [ours] * 2, rtol=1e-3, atol=0)
    return race({name: partial(step, version) for name, version in versions.items()}, rounds)["dense"]


def photos():
    return np.random.default_rng(0).integers(256, size=(FRAMES, SIDE, SIDE, 3), dtype=np.uint8)


@torch.no_grad()
def rendering(preset, rounds, views=60):
    print(f"{preset}: {views} views from {FRAMES} inputs")
    model = model_of(preset)
    found = model.predict(photos(), SIDE)
    path = camera_path(found.cameras, 12)[:views]

    def cached_pattern():
        cache = model.network.prefill(found.frames[None], found.cameras[None])
        return torch.cat([model.network.render(cache, path[None, n : n + 8]) for n in range(0, views, 8)], 1)

    def recomputed():  # with our fast attention, so that only the cache is measured
        together = type(path)(
            *(torch.cat([getattr(part, name) for part in (found.cameras, path)]) for name in "Rtf")
        )
        lists = ([*range(FRAMES), FRAMES + n] for n in range(views))
        return torch.cat([model.network(found.frames[None], together[rows][None]) for rows in lists], 1)

    torch.testing.assert_close(cached_pattern(), recomputed(), rtol=0, atol=1e-4)
    return race({"ours": cached_pattern, "recomputed": recomputed}, rounds)["recomputed"]


def peak_megabytes(steps):
    deque(model_of("tiny").predict(photos(), SIDE).fly_through(steps), maxlen=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--presets", nargs="+", default=["tiny", "XS"], choices=list(PRESETS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        few, many = pool.map(peak_megabytes, [12, 240], chunksize=1)
    print(f"peak cache of a fresh process: {few:.0f} MB for 61 views, {many:.0f} MB for 1,201")
    met = many < 1.05 * few
    for preset in options.presets:
        met &= training(preset, options.rounds) >= 1.5
        met &= rendering(preset, min(options.rounds, 3)) >= 4
    sys.exit(0 if met else "a target was missed: 1.5 × for training, 4 × for rendering, and flat cache")


if __name__ == "__main__":
    main()
