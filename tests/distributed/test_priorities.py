"""Draws and weights follow the whole buffer, however its shards differ."""

import copy

import numpy as np
import pytest
from helpers import add_numbered, sizes
from scipy import stats


def assert_fits(draws, priorities):
    counts = np.bincount(np.concatenate(draws), minlength=len(priorities))
    assert stats.chisquare(counts, priorities / priorities.sum() * counts.sum()).pvalue > 1e-6


def fill_unevenly(buffer, errors=None):
    for first, count in ((0, 3), (3, 10), (13, 47)):
        part = None if errors is None else errors[first : first + count]
        add_numbered(buffer, first, count, td_error=part)
    assert sorted(sizes(buffer)) == [3, 10, 47]


@pytest.mark.parametrize(("normalize", "prefetch"), [("batch", 0), ("buffer", 2)])
@pytest.mark.costly
def test_draws_and_weights_over_unequal_shards(new, normalize, prefetch):
    options = {"normalize": normalize, "prefetch": prefetch}
    buffer = new(3000, shards=3, alpha=1.0, epsilon=0.0, beta=0.7, **options)
    priorities = np.concatenate([[90.0, 60, 30], np.linspace(0.5, 1, 10), np.linspace(1, 3, 47)])
    fill_unevenly(buffer, priorities)
    for size, repeats in (
        (5, 250),
        (1000, 20),
    ):  # the lightest shard is due a tenth of a row, or 26
        batches = [buffer.sample(size) for _ in range(repeats)]
        assert_fits([batch.obs for batch in batches], priorities)
        assert_fits([batch.obs[: size // 5] for batch in batches], priorities)
        weights = (60 * priorities / priorities.sum()) ** -0.7
        for batch in batches:
            largest = weights.max() if normalize == "buffer" else weights[batch.obs].max()
            np.testing.assert_allclose(batch.weights, weights[batch.obs] / largest, rtol=1e-5)


def test_uniform_draws_over_unequal_shards(new):
    buffer = new(3000, shards=3)
    fill_unevenly(buffer)
    batches = [buffer.sample(200) for _ in range(100)]
    assert_fits([batch.obs for batch in batches], np.ones(60))
    assert all((batch.weights == 1).all() for batch in batches)


def test_updates_find_their_shard_and_the_very_next_draw_follows_them(new):
    buffer = new(400, alpha=1.0, epsilon=0.0, beta=1.0)
    for first in (0, 20):
        add_numbered(buffer, first, 20)
    batch, other = buffer.sample(1000), copy.copy(buffer)
    priorities = np.where(np.arange(40) < 20, 1.0, 20.0) + np.arange(40) % 3
    other.update_priorities(batch.ids, np.zeros(1000))
    other.update_priorities(batch.ids, priorities[batch.obs])
    other.flush()
    assert_fits([buffer.sample(20_000).obs], priorities)

    add_numbered(buffer, 40, 1)  # one to each shard, of which only one has seen the largest
    add_numbered(buffer, 41, 1)
    batch = buffer.sample(20_000)  # so many that even the rarest step is among them
    np.testing.assert_allclose(batch.weights[batch.obs >= 40], 1 / 22)

    buffer.update_priorities(batch.ids, np.zeros(20_000))
    with pytest.raises(ValueError, match="positive priority"):
        buffer.sample(1)


def test_an_update_of_an_overwritten_step_is_dropped(new):
    buffer = new(16, shards=1, alpha=1.0, beta=0.0, beta_steps=2)
    add_numbered(buffer, 0, 16)
    old = buffer.sample(64)
    add_numbered(buffer, 100, 16)
    buffer.update_priorities(old.ids, np.arange(64.0))
    assert buffer.beta == 0.5
    assert (buffer.sample(64).weights == 1).all()


def test_a_cycle_costs_one_message_for_each_shard_and_writes_go_in_blocks(new, monkeypatch):
    monkeypatch.setattr(
        "rlcore.distributed._sharded.ShardedReplay._start_background_sending", lambda _: None
    )
    buffer, sent = new(100_000, alpha=0.6), []
    call = buffer._store.client.call
    monkeypatch.setattr(
        buffer._store.client, "call", lambda *a, **k: sent.append(a[1]) or call(*a, **k)
    )
    for number in range(10_000):
        buffer.add(number, 0, 0.0, number + 1, number % 50 == 49)
    buffer.flush()
    assert set(sent) == {"write"}
    assert len(sent) <= 6
    buffer.sample(256)
    sent.clear()
    for _ in range(10):
        buffer.update_priorities(buffer.sample(256).ids, np.ones(256))
    assert sent == ["draw"] * 20
