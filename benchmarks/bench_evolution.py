"""Evolution strategies, against evosax, the `cmaes` package and hand-written code."""

import itertools
import statistics

import cmaes
import evosax.algorithms
import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
import torch

from harness import cheaper, extra_memory, faster, megabytes, race, within
from rlcore import evolution, random

MEMBERS, KEY = 256, random.key(0)
FITNESS = np.random.default_rng(0).standard_normal(MEMBERS, np.float32)
LIBRARIES = {"NumPy": np.asarray, "Torch": torch.from_numpy, "jitted JAX": jnp.asarray}


def network(*widths):
    rng, tree = np.random.default_rng(0), {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        tree[f"{i}.weight"] = rng.standard_normal((outputs, inputs), np.float32)
        tree[f"{i}.bias"] = rng.standard_normal(outputs, np.float32)
    return tree


def bound(library, function, *arguments):
    """Return a call of `function` on these trees of NumPy arrays, in one of the `LIBRARIES`."""
    arguments = jax.tree.map(LIBRARIES[library], arguments)
    if library != "jitted JAX":
        return lambda: function(*arguments)
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*arguments))


def our_generation(library, es, params):
    """`ask` and `tell` are separate calls, as they are where the fitness comes from outside."""
    state = es.init(params, KEY)
    ask, tell = bound(library, es.ask, state), bound(library, es.tell, state, FITNESS)
    return lambda: (ask(), tell())


def evosax_generation(algorithm, params):
    params, key = jax.tree.map(jnp.asarray, params), jax.random.key(0)
    es = algorithm(MEMBERS, params)
    settings, fitness = es.default_params, jnp.asarray(FITNESS)
    state, ask, tell = es.init(key, params, settings), jax.jit(es.ask), jax.jit(es.tell)

    def generation():
        population, asked = ask(key, state, settings)
        return jax.block_until_ready(tell(key, population, fitness, asked, settings))

    return generation


def open_es_by_hand(library, size):
    """On one flat vector, with the noise kept from `ask` to `tell`."""
    xp, rng = {"NumPy": np, "Torch": torch}[library], np.random.default_rng(0)
    mean, fitness = xp.zeros(size, dtype=xp.float32), LIBRARIES[library](FITNESS)

    def generation():
        shape = MEMBERS // 2, size
        noise = torch.randn(shape) if xp is torch else rng.standard_normal(shape, np.float32)
        population = mean + 0.1 * xp.concatenate([noise, -noise])
        ranks = xp.asarray(fitness.argsort().argsort(), dtype=xp.float32) / (MEMBERS - 1) - 0.5
        step = (ranks[: MEMBERS // 2] - ranks[MEMBERS // 2 :]) @ noise
        return population, mean + 0.01 / (MEMBERS * 0.1) * step

    return generation


def against_evosax():
    params = network(17, 256, 256, 2)
    size = sum(x.size for x in params.values())
    for name, es, algorithm, target in (
        ("OpenES", evolution.OpenES(MEMBERS), evosax.algorithms.Open_ES, 4),
        ("SNES", evolution.SNES(MEMBERS), evosax.algorithms.SNES, None),
        (
            "diagonal CMA-ES",
            evolution.CMAES(MEMBERS, diagonal=True),
            evosax.algorithms.Sep_CMA_ES,
            None,
        ),
    ):
        ours = [our_generation(library, es, params) for library in LIBRARIES]
        *times, theirs = race(*ours, evosax_generation(algorithm, params), rounds=11)
        for library, seconds in zip(LIBRARIES, times, strict=True):
            work = f"{name}, {MEMBERS} x {size:,}, {library}"
            faster(work, seconds, "evosax", theirs, target)


def against_hand_written():
    for widths, library in itertools.product(((17, 256, 256, 2), (8, 32, 4)), ("NumPy", "Torch")):
        size = sum(x.size for x in network(*widths).values())
        ours = our_generation(library, evolution.OpenES(MEMBERS), network(*widths))
        ours, theirs = race(ours, open_es_by_hand(library, size))
        faster(f"OpenES, {MEMBERS} x {size:,}, {library}", ours, "by hand", theirs)


def ranks():
    for library in ("NumPy", "Torch"):
        ours, theirs = race(
            bound(library, evolution.centered_ranks, FITNESS),
            bound(library, lambda x: x.argsort().argsort() / (MEMBERS - 1) - 0.5, FITNESS),
        )
        faster(f"centered_ranks of {MEMBERS}, {library}", ours, "by hand", theirs)


def memory():
    weights = np.zeros((2500, 4000), np.float32)
    strategies = {
        "OpenES": evolution.OpenES(MEMBERS),
        "OpenES of rank 1": evolution.OpenES(MEMBERS, rank=1),
        "SNES": evolution.SNES(MEMBERS),
    }
    for (name, es), library in itertools.product(strategies.items(), LIBRARIES):
        extra = extra_memory(bound(library, es.tell, es.init(weights, KEY), FITNESS))
        work = f"tell of 10M weights, {name}, {library}"
        within(work, extra, "weights", weights.nbytes, 3, megabytes)


def low_rank_forward():
    """Each of 1,024 members has one input. Factors are drawn once for all steps of an episode."""
    es = evolution.OpenES(1024, rank=1)
    state = es.init(network(512, 512), KEY)
    x = np.random.default_rng(0).standard_normal((1024, 512), np.float32)

    def shared(state, x):
        return x @ state.mean["0.weight"].T + state.mean["0.bias"]

    def population(state, x, factors):
        (a, b), bias_noise = factors["0.weight"], factors["0.bias"]
        noise = (x * b[..., 0]).sum(1)[:, None] * a[..., 0] + bias_noise
        return shared(state, x) + es.std * noise

    def with_drawing(state, x):
        return population(state, x, es.factors(state))

    for library in LIBRARIES:
        floor, forward, both = race(
            bound(library, shared, state, x),
            bound(library, population, state, x, es.factors(state)),
            bound(library, with_drawing, state, x),
        )
        within(f"rank-1 layer, 1,024 x 512, {library}", forward, "shared layer", floor, 2)
        within("  with drawing its factors", both, "shared layer", floor)


def problems(n):
    """Return functions of a population to minimise, each with its first mean."""
    rotation, scales = scipy.stats.ortho_group.rvs(n, random_state=0), np.logspace(0, 3, n)

    def rosenbrock(x):
        return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)

    return {
        "sphere": (lambda x: (x**2).sum(1), np.full(n, 3.0)),
        "Rosenbrock": (rosenbrock, np.zeros(n)),
        "rotated ellipsoid": (lambda x: ((x @ rotation * scales) ** 2).sum(1), np.full(n, 3.0)),
    }


def our_search(function, start, seed, diagonal=False):
    """Yield the errors of each generation."""
    es = evolution.CMAES(diagonal=diagonal)
    state = es.init(start, random.key(seed))
    while True:
        yield (errors := function(es.ask(state).astype(float)))
        state = es.tell(state, -errors)


def their_search(function, start, seed, diagonal=False):
    es = (cmaes.SepCMA if diagonal else cmaes.CMA)(start.copy(), 1.0, seed=seed)
    while True:
        population = np.array([es.ask() for _ in range(es.population_size)])
        yield (errors := function(population))
        es.tell(list(zip(population, errors, strict=True)))


def median_evaluations(search, function, start, **options):
    """Count them until the error is 1e-8. A run that stalls, in a local minimum, counts as inf."""

    def count(seed):
        evaluations = 0
        for errors in search(function, start, seed, **options):
            evaluations += len(errors)
            if errors.min() < 1e-8:
                return evaluations
            if np.ptp(errors) < 1e-10 * errors.min() or evaluations > 10**6:
                return np.inf
        raise AssertionError("a search never ends")

    return statistics.median(map(count, range(15)))


def report_evaluations(work, ours, theirs):
    cheaper("evaluations", work, ours, "cmaes", theirs, 1 / 1.2)


def cma_es_evaluations():
    for n in (10, 40):
        for name, (function, start) in problems(n).items():
            theirs = median_evaluations(their_search, function, start)
            for dtype in ("float64", "float32"):
                ours = median_evaluations(our_search, function, start.astype(dtype))
                report_evaluations(f"{name}, {n} weights, {dtype}", ours, theirs)
        problem = problems(n)["sphere"]
        counts = [
            median_evaluations(x, *problem, diagonal=True) for x in (our_search, their_search)
        ]
        report_evaluations(f"sphere, {n} weights, float64, diagonal", *counts)


def rugged(x):
    """A search never ends on this."""
    return (1000 * x % 1).sum(1)


def scans(n, generations=20):
    """Return our search and evosax's, each as one jitted `scan`."""
    ours, key = evolution.CMAES(), jax.random.key(0)
    first = ours.init(jnp.zeros(n), key)
    theirs = evosax.algorithms.CMA_ES(ours.num_members(first), jnp.zeros(n))
    settings = theirs.default_params

    def our_step(state, _):
        return ours.tell(state, -rugged(ours.ask(state))), None

    def their_step(state, key):
        population, state = theirs.ask(key, state, settings)
        return theirs.tell(key, population, rugged(population), state, settings)[0], None

    def search(step, state):
        keys = jax.random.split(key, generations)
        compiled = jax.jit(lambda state: jax.lax.scan(step, state, keys)[0])
        return lambda: jax.block_until_ready(compiled(state))

    return search(our_step, first), search(their_step, theirs.init(key, jnp.zeros(n), settings))


def cma_es_times():
    for n in (10, 40, 1000):
        searches = [search(rugged, np.zeros(n), 0) for search in (our_search, their_search)]
        ours, theirs = race(*[search.__next__ for search in searches], rounds=7, pause=0.2)
        faster(f"CMA-ES, {n} weights, NumPy", ours, "cmaes", theirs)
        ours, theirs = race(*scans(n), rounds=7, pause=0.2)
        faster(f"CMA-ES, {n} weights, in lax.scan", ours / 20, "evosax", theirs / 20)


def main():
    against_evosax()
    against_hand_written()
    ranks()
    memory()
    low_rank_forward()
    cma_es_times()
    cma_es_evaluations()
