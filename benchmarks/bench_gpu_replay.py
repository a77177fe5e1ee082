"""Prioritized replay on a GPU: a draw of 256 steps, and an update of their priorities."""

import jax
import torch

import on_gpu
import rlcore
from harness import faster, under

CAPACITY, BATCH, CYCLES, LIMIT = 1 << 20, 256, 50, 150e-6


def device_of(backend):
    return on_gpu.DEVICE if backend == "torch" else None  # the others default to a GPU


def steps(backend):
    with rlcore.use_backend(backend, device_of(backend)):
        rng = rlcore.random.Generator(0)
        obs, action, reward = (rlcore.random.normal(rng, (CAPACITY, *s)) for s in ((17,), (6,), ()))
    return obs, action, reward, obs, reward > 2


def with_buffer(backend):
    buffer = rlcore.replay.PrioritizedReplayBuffer(
        CAPACITY, backend=backend, device=device_of(backend)
    )
    fields = steps(backend)
    buffer.extend(*fields, td_error=fields[2])
    td_errors = fields[2][:BATCH]
    return lambda: buffer.update_priorities(buffer.sample(BATCH).ids, td_errors)


def by_hand():
    """Without a tree: a GPU sums a million priorities in microseconds."""
    tables = steps("torch")
    priorities, td_errors = (tables[2].abs() + 1e-6) ** 0.6, tables[2][:BATCH]
    strata = torch.arange(BATCH, device=on_gpu.DEVICE)

    def cycle():
        totals = priorities.cumsum(0)
        masses = (strata + torch.rand_like(td_errors)) * (totals[-1] / BATCH)
        rows = torch.searchsorted(totals, masses).clamp_(max=CAPACITY - 1)
        weights, batch = priorities[rows] ** -0.4, [table[rows] for table in tables]
        priorities[rows] = (td_errors.abs() + 1e-6) ** 0.6
        return batch, 0.99 * ~batch[4], weights / weights.max()

    return cycle


def under_scan():
    """Return a function that runs `CYCLES` cycles as one JAX program."""
    replay, fields = rlcore.replay.pure.make(CAPACITY, prioritized=True), steps("jax")
    state = replay.init({"obs": fields[0][0], "action": fields[1][0]})
    states = [replay.extend(state, *fields, td_error=fields[2])]
    keys = jax.random.split(jax.random.key(0), CYCLES)

    def cycle(state, key):
        batch = replay.sample(state, key, BATCH)
        return replay.update_priorities(state, batch.ids, batch.reward), batch

    scan = jax.jit(lambda state: jax.lax.scan(cycle, state, keys), donate_argnums=0)
    return lambda: states.append(jax.block_until_ready(scan(states.pop()))[0])


def main():
    eager = with_buffer("torch"), with_buffer("cupy"), by_hand()
    graphs = on_gpu.captured(with_buffer("torch")), on_gpu.captured(by_hand())
    on_torch, on_cupy, theirs, graph, their_graph = on_gpu.race(*eager, *graphs, repeats=CYCLES)
    under("cycle of 256, Torch", on_torch, LIMIT)
    under("cycle of 256, CuPy", on_cupy, LIMIT)
    under("cycle of 256, Torch, in a CUDA graph", graph, LIMIT)
    under("cycle of 256, JAX, under scan", on_gpu.race(under_scan())[0] / CYCLES, LIMIT)
    faster("cycle of 256, Torch", on_torch, "by hand", theirs, 1)
    faster("cycle of 256, Torch, in a CUDA graph", graph, "by hand", their_graph, 1)
