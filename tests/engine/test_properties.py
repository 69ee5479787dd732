"""Plans, schedules and sharded tensors, over many shapes."""

import itertools
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from researchkit.engine.config import TrainConfig
from researchkit.engine.optim import learning_rate
from researchkit.engine.plans import BlockShuffled, OnePass, Rows, Shuffled, split_batch, units_of
from researchkit.engine.runtime.checkpoints import StoredPieces

parts = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 5)), min_size=1, max_size=3)


@given(parts, st.integers(1, 9), st.none() | st.integers(1, 20))
def test_dealing_loses_nothing_and_splits_nothing(parts, processes, most):
    plan = {f"part{n}": Rows(np.arange(units * size), size) for n, (units, size) in enumerate(parts)}
    dealt = split_batch(plan, processes, most)
    hands = [hand for process in dealt for hand in process]
    rows = [sum(len(unit.indices) for unit in hand) for hand in hands]
    assert sorted(unit for hand in hands for unit in hand) == sorted(units_of(plan))
    assert len(dealt) == processes and len({len(process) for process in dealt}) == 1
    assert max(rows) - min(rows) <= max(size for _, size in parts)
    assert most is None or all(count <= most or len(hand) == 1 for count, hand in zip(rows, hands, strict=True))
    assert len(units_of(plan)) < processes or all(process[0] for process in dealt)


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 2**40), st.integers(0, 10**9))
def test_an_epoch_repeats_nothing(samples, batch_size, seed, epoch):
    sampler = Shuffled(samples, batch_size, seed)
    steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
    seen = np.concatenate([sampler(step)["samples"].indices for step in steps])
    assert len(seen) == len(steps) * batch_size > samples - batch_size
    assert len(set(seen)) == min(len(seen), samples)


@given(st.integers(0, 200), st.integers(1, 40))
def test_one_pass_sees_everything_once(samples, batch_size):
    sampler = OnePass(samples, batch_size)
    seen = [index for step in range(sampler.steps_per_epoch) for index in sampler(step)["samples"].indices]
    assert sorted(seen) == list(range(samples))


kinds = ["constant", "linear", "cosine", "polynomial", "step", "multistep", "onecycle", "restarts"]


@given(st.sampled_from(kinds), st.integers(0, 50), st.integers(0, 20), st.floats(0, 1), st.integers(1, 3))
def test_rates_stay_between_zero_and_the_peak(kind, total, warmup, peak_at, growth):
    config = TrainConfig(lr=0.5, schedule=kind, schedule_steps=total, warmup_steps=warmup, decay_at=(30,))
    config = replace(config, peak_at=peak_at, restart_growth=growth, decay_every=25)
    rates = [learning_rate(config, step) for step in [*range(80), 10**12]]
    assert all(0 <= rate <= 0.5 + 1e-12 for rate in rates)
    assert np.allclose(rates[:warmup], np.linspace(0, 0.5, warmup + 1)[1:])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.data())
def test_any_rows_of_a_sharded_tensor(tmp_path_factory, sizes, data):
    folder, whole = tmp_path_factory.mktemp("shards"), torch.arange(2.0 * sum(sizes)).reshape(-1, 2)
    places = [(folder / str(rank), offset) for rank, offset in enumerate([0, *itertools.accumulate(sizes[:-1])])]
    for (path, _), piece in zip(places, whole.split(sizes), strict=True):
        save_file({"table": piece.clone()}, path)
    start, stop = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    assert torch.equal(StoredPieces("table", len(whole), places).rows(start, stop), whole[start:stop])


@pytest.mark.parametrize("kind, size", [(Shuffled, 12), (BlockShuffled, (4, 4, 4))])
def test_many_samplers_each_keep_their_present_order_and_let_old_ones_go(kind, size):
    samplers = [kind(size, 3, 0, f"set {number}") for number in range(40)]
    orders = [sampler.order(0) for sampler in samplers]
    assert all(sampler.order(0) is order for sampler, order in zip(samplers, orders, strict=True))
    kept = [weakref.ref(samplers[0].order(epoch)) for epoch in range(1, 11)]
    assert [order() is not None for order in kept] == [False] * 8 + [True] * 2
