"""The time of one streaming update of the motion model, from a prompt to joints in the host's memory.

The model has the published size and random weights, its context is full, and guidance runs both branches.
The prompt stays the same, so the text encoder does not run. `--rehearse` runs the same code at the tiny size.
"""

import argparse
import statistics
from functools import partial

import numpy as np
import torch
from motion_speed import PROMPTS, random_model
from turns import seconds, take_turns

from researchkit.engine.runtime.distributed import autocast, pick_device

WAYS = {
    "plain, fp32": ("fp32", {"cuda_graphs": False}),
    "CUDA graph, fp32": ("fp32", {}),
    "CUDA graph, bf16": ("bf16", {}),
    "compiled CUDA graph, bf16": ("bf16", {"compile": True}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--rehearse", action="store_true")
    options, device = parser.parse_args(), pick_device("auto")
    torch.manual_seed(0)
    model = random_model("tiny" if options.rehearse else "humanml3d").to(device)
    context, updates = model.description["window_length"], 2 if options.rehearse else 50
    if options.rehearse:
        torch.compiler.set_stance("force_eager")

    streams = {}
    for name, (precision, settings) in WAYS.items():
        with autocast(precision, device):
            streams[name] = model.stream(**settings)
            streams[name].push(PROMPTS[0], context)

    def one_by_one(name):
        with autocast(WAYS[name][0], device):
            for _ in range(updates):
                streams[name].push(PROMPTS[0])

    times = take_turns({name: partial(seconds, partial(one_by_one, name)) for name in WAYS}, options.rounds)
    print(f"a streaming update on {device}, with a context of {context} frames; target 1.5 ms on an H100")
    exact = streams["plain, fp32"].features
    for name, stream in streams.items():
        error = np.linalg.norm(stream.features - exact) / np.linalg.norm(exact)
        assert error < (0.05 if "bf16" in name else 1e-3), f"{name} is off by {error:.2g}"
        each = [1000 * time / updates for time in times[name]]
        print(
            f"  {name:28}{statistics.median(each):6.2f} ms ({min(each):.2f} to {max(each):.2f}), error {error:.1e}"
        )


if __name__ == "__main__":
    main()
