"""The shared head and its optimiser against plain calculations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from researchkit.encoder.model.heads import (
    Margin,
    PartialFC,
    RowAdamW,
    initial_centres,
    owned_classes,
    sampled_classes,
)
from researchkit.encoder.objective import sample_loss


def plain_loss(embeddings, weight, labels, slots, active, margin):
    """A cross-entropy for each sample and slot, in float64."""
    cosines, losses = F.normalize(embeddings) @ F.normalize(weight).T, []
    for row, own in zip(cosines, labels.tolist(), strict=True):
        negatives = row[[c for c in np.flatnonzero(active) if c not in own]]
        negatives = torch.where(negatives > margin.filter, 0, negatives) if margin.filter else negatives
        targets = row[[label for label in own[:slots] if label >= 0]]
        targets = targets - margin.size if margin.kind == "cosface" else (targets.acos() + margin.size).cos()
        logits = [margin.scale * torch.cat([target[None], negatives]) for target in targets]
        losses.append(torch.stack([-one.log_softmax(0)[0] for one in logits]).mean())
    return torch.stack(losses)


@given(
    st.integers(0, 999),
    st.integers(1, 40),
    st.integers(1, 5),
    st.sampled_from(["cosface", "arcface"]),
    st.booleans(),
)
def test_loss_and_gradients_equal_a_plain_softmax(seed, classes, columns, kind, filtered):
    rng, margin = np.random.default_rng(seed), Margin(20, 0.2, kind, 0.3 * filtered)
    labels = torch.tensor(rng.integers(classes, size=(5, columns)))
    labels[1, 1:] = -1
    slots, active = int(rng.integers(1, columns + 1)), (rng.random(classes) < 0.4) | np.isin(range(classes), labels)
    exact = [torch.tensor(rng.normal(size=(rows, 16)), requires_grad=True) for rows in (5, classes)]
    expected = plain_loss(*exact, labels, slots, active, margin)
    expected.sum().backward()

    head, embeddings = PartialFC(exact[1].detach().float(), range(classes), margin), exact[0].detach().float()
    head.activate(active)
    (losses := sample_loss(head(embeddings.requires_grad_(), labels, slots))).sum().backward()
    for ours, theirs in [
        (losses, expected),
        (embeddings.grad, exact[0].grad),
        (head.weight.grad.to_dense(), exact[1].grad),
    ]:
        torch.testing.assert_close(ours.double(), theirs, atol=1e-4, rtol=1e-4)


@given(st.integers(1, 5000), st.integers(1, 9), st.integers(0, 10**9))
def test_centres_and_negatives_do_not_depend_on_the_split(classes, processes, step):
    parts = [owned_classes(classes, rank, processes) for rank in range(processes)]
    assert [c for part in parts for c in part] == list(range(classes))
    assert torch.equal(
        torch.cat([initial_centres(part, 2, 1, "a") for part in parts]), initial_centres(range(classes), 2, 1, "a")
    )
    drawn = np.concatenate([sampled_classes(part, 0.3, 1, step, "a") for part in parts])
    np.testing.assert_array_equal(drawn, sampled_classes(range(classes), 0.3, 1, step, "a"))


@pytest.mark.parametrize("other", [(1, 0, "a"), (0, 1, "a"), (0, 0, "b")])
def test_negatives_are_independent_across_seeds_steps_and_heads(other):
    first, second = (sampled_classes(range(200_000), 0.1, *key) for key in [(0, 0, "a"), other])
    assert first.mean() == pytest.approx(0.1, abs=0.003) and (first & second).mean() == pytest.approx(
        0.01, abs=0.001
    )
    assert sampled_classes(range(1000), 1, *other).all() and not sampled_classes(range(1000), 0, *other).any()


def test_each_row_follows_its_own_adamw():
    torch.manual_seed(0)
    table, settings = torch.nn.Parameter(torch.randn(6, 3)), {"lr": 0.1, "weight_decay": 0.2, "betas": (0.8, 0.9)}
    rows = [torch.nn.Parameter(row.clone()) for row in table.detach()]
    ours, theirs = RowAdamW([table], **settings), torch.optim.AdamW(rows, **settings)
    for _ in range(20):
        gradient = torch.randn(6, 3) * (torch.rand(6, 1) < 0.4)
        table.grad = gradient.to_sparse(1)
        for row, own in zip(rows, gradient, strict=True):
            row.grad = own if own.any() else None
        ours.step()
        theirs.step()
    torch.testing.assert_close(table, torch.stack(rows))
