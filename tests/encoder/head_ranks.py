"""Check the per-slot head against golden arrays. As a script, each of torchrun's processes checks its own rank."""

import sys

import numpy as np
import torch

from researchkit.encoder.model.heads import Margin, PerSlotPartialFC, owned_classes
from researchkit.encoder.objective import capped_slot_loss, sample_loss
from researchkit.engine.runtime.distributed import World, join_world


def check_golden_head(weight, rate, ranks, rank):
    own, world = ranks[rank], World(rank=rank, size=len(ranks))
    owned = owned_classes(len(weight), rank, len(ranks))
    assert owned.start == own.get("class_start", 0)

    class Replayed(PerSlotPartialFC):
        def draw(self, labels, slot):
            """The reference's draw, after checking that ours has its size and its positives."""
            theirs, ours = own["active"][slot, owned.start : owned.stop].nonzero()[:, 0], super().draw(labels, slot)
            positives = {label - owned.start for label in labels.tolist() if label in owned}
            assert len(ours) == len(theirs) and positives <= set(ours.tolist())
            return theirs

    head = Replayed(weight[owned.start : owned.stop].clone(), owned, Margin(reference=True), rank, len(ranks))
    head.rate, embeddings, slots = rate, own["embeddings"].requires_grad_(), own["slot_labels"].shape[1]
    sizes = [len(other["embeddings"]) for other in ranks]
    loss = sample_loss(head(embeddings, own["slot_labels"], slots, max(sizes)), capped_slot_loss).sum() / sum(sizes)
    loss.backward()
    torch.testing.assert_close(world.all_reduce_(loss.detach()), own["loss"].float(), atol=1e-4, rtol=1e-4)
    for ours, theirs in [
        (embeddings.grad, own["grad_embeddings"] / slots / len(ranks)),
        (head.weight.grad, own["grad_weight"] / slots),
    ]:
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


if __name__ == "__main__":
    joined, arrays = join_world("cpu"), {name: torch.tensor(array) for name, array in np.load(sys.argv[1]).items()}
    for case in ("full", "sampled"):
        prefixes = [f"{case}.rank{rank}." for rank in range(joined.size)]
        by_rank = [{k.removeprefix(p): v for k, v in arrays.items() if k.startswith(p)} for p in prefixes]
        check_golden_head(arrays[f"{case}.weight"], float(arrays[f"{case}.sample_rate"]), by_rank, joined.rank)
        print(f"{case} matches\n", end="")
