"""A Partial FC step with a million classes: the shared active set against the original's softmax for each slot.

Both sides start from the same centres, see the same batches, and include clipping and the update.
The `reference` side uses torch's fused AdamW.
"""

import argparse
import statistics
import time

import numpy as np
import torch

from researchkit.encoder.model.heads import Margin, PartialFC, PerSlotPartialFC, RowAdamW, initial_centres
from researchkit.encoder.objective import Task, active_classes, sample_loss
from researchkit.engine.optim import gradient_values
from researchkit.engine.runtime.distributed import pick_device

WIDTH, BATCH, LABELS, RATE = 128, 64, 8, 0.1


def timed_step(task, optimizer, step, device):
    embeddings = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).to(device)
    rows = np.arange(step * BATCH, (step + 1) * BATCH)
    labels, started = torch.tensor(task.labels[rows], device=device), time.perf_counter()
    if not isinstance(task.head, PerSlotPartialFC):
        task.head.activate(active_classes(task, rows, 0, step, "head"))
    loss = sample_loss(task.head(embeddings.requires_grad_(), labels, LABELS)).mean()
    loss.backward()
    (gradient,) = gradient_values(task.head.parameters())
    gradient.mul_((5 / (gradient.norm() + 1e-6)).clamp(max=1))
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()  # waits for the device, update included
    return time.perf_counter() - started, value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=5)
    options, device = parser.parse_args(), pick_device()
    classes = range(options.classes)
    labels = np.random.default_rng(0).integers(len(classes), size=((options.steps + 1) * BATCH, LABELS))
    centres, sides = initial_centres(classes, WIDTH, 0, "head").to(device), []
    for head_class, optimizer_class in [(PartialFC, RowAdamW), (PerSlotPartialFC, torch.optim.AdamW)]:
        head = head_class(centres.clone(), classes, Margin())
        head.rate = RATE
        sides.append((Task(head, len(classes), labels, RATE), optimizer_class(head.parameters(), fused=True)))
    steps = [[timed_step(*side, step, device) for side in sides] for step in range(options.steps + 1)][1:]
    ratios = [theirs[0] / ours[0] for ours, theirs in steps]
    assert all(abs(ours[1] / theirs[1] - 1) < 0.02 for ours, theirs in steps), "the losses differ"
    ours, theirs = (statistics.median(step[side][0] for step in steps) for side in (0, 1))
    print(f"{len(classes):,} classes, {device}, {torch.get_num_threads()} threads: {ours:.3f} s and {theirs:.3f} s")
    print(f"{statistics.median(ratios):.1f} times faster ({min(ratios):.1f} to {max(ratios):.1f}); the target is 8")


if __name__ == "__main__":
    main()
