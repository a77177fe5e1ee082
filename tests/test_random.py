import concurrent.futures
import copy
import pickle

import jax
import numpy as np
import pytest
import scipy.stats
import torch

import rlcore
from rlcore import random
from support import assert_close, assert_equal, assert_fits, assert_follows, dtype_name, host

N = 20_000


def test_threefry_known_answer(lib):
    """The all-zero vector of Random123's test suite."""
    assert_equal(random.split(random.key(0), 1), np.array([[0x6B200159, 0x99BA4EFE]]))


def test_equals_jax_across_blocks(lib):
    ours, theirs = random.key(2**31 + 5), jax.random.wrap_key_data(np.uint32([0, 2**31 + 5]))
    assert_equal(random.bits(ours, (3, 7001)), jax.random.bits(theirs, (3, 7001)))
    assert_equal(random.uniform(ours, N), jax.random.uniform(theirs, N))
    assert_close(random.normal(ours, N), jax.random.normal(theirs, N))
    assert_equal(
        random.fold_in(ours, 2**32 - 1), jax.random.key_data(jax.random.fold_in(theirs, 2**32 - 1))
    )


def test_seeds_use_64_bits_and_typed_keys_serve():
    assert_equal(random.key(2**40 + 3), np.array([256, 3]))
    typed = jax.random.split(jax.random.key(1), 3)
    assert_equal(random.bits(typed, 2), random.bits(random.split(random.key(1), 3), 2))


def test_draws_follow_their_distributions(lib):
    key = random.key(1)
    assert_follows(random.uniform(key, N, -2.0, 3.0), scipy.stats.uniform(-2, 5))
    assert_follows(random.normal(key, N), scipy.stats.norm)
    assert_follows(random.gumbel(key, N), scipy.stats.gumbel_r)
    assert_fits(host(random.randint(key, N, -3, 4)) + 3, np.ones(7))
    orders = host(random.permutation(key, (N, 3)))
    assert_equal(np.sort(orders), np.tile([0, 1, 2], (N, 1)))
    assert_fits(orders[:, 0] * 2 + (orders[:, 1] > orders[:, 2]), np.ones(6))


def test_wide_ranges_have_no_modulo_bias(lib):
    """32 random bits would favour a third of these values twofold."""
    draws = host(random.randint(random.key(2), N, -(2**31), 2**30)).astype(np.int64) + 2**31
    assert_fits(draws % 3, np.ones(3))
    assert_fits(draws >> 30, np.ones(3))


def test_bounds_may_differ_along_the_last_axes(lib):
    draws = host(random.randint(random.key(3), (500, 2), lib([0, 10]), lib([2, 13])))
    assert [set(column) for column in draws.T] == [{0, 1}, {10, 11, 12}]


def test_other_float_types(lib):
    for half in lib.halves:
        values = random.uniform(random.key(0), N, dtype=half)
        assert dtype_name(values) == half
        assert 0 <= host(values).min() < 0.01 < 0.99 < host(values).max() < 1
    with lib.with_float64():
        values = host(random.uniform(random.key(0), N, dtype="float64"))
    assert_follows(values, scipy.stats.uniform)
    assert_follows(values * 2**30 % 1, scipy.stats.uniform)


def test_bounded_draws_in_bfloat16_are_the_same_on_numpy_and_jax():
    keys = random.key(0), jax.random.key(0)
    for draws in (random.uniform(key, 3, 0.1, 0.7, dtype="bfloat16") for key in keys):
        assert dtype_name(draws) == "bfloat16"
        assert_equal(draws, np.array([0.66796875, 0.68359375, 0.296875]))


def test_empty_shapes(lib):
    assert tuple(random.normal(random.key(0), (3, 0)).shape) == (3, 0)
    assert tuple(random.split(random.key(0), 0).shape) == (0, 2)


@pytest.mark.parametrize(
    "make",
    [
        random.Generator,
        np.random.default_rng,
        np.random.RandomState,
        lambda seed: torch.Generator().manual_seed(seed),
    ],
)
def test_generators_advance_and_give_one_stream_on_every_backend(lib, make):
    rng = make(7)
    first, second = random.bits(rng, 4), random.bits(rng, 4)
    assert lib.owns(first)
    assert (host(first) != host(second)).all()
    with rlcore.use_backend("numpy"):
        assert_equal(first, random.bits(make(7), 4))


@pytest.mark.only("numpy", "torch", "jax", kernels=True)
def test_none_is_the_global_generator(lib):
    if lib.name == "jax":
        with pytest.raises(TypeError, match="pass a key"):
            random.bits(None)
        return
    draws = []
    for seed in (0, 0, 1):
        (torch.manual_seed if lib.name == "torch" else __import__(lib.name).random.seed)(seed)
        draws.append(host(random.bits(None, 2)).tolist())
    assert draws[0] == draws[1] != draws[2]


def test_generator_never_repeats_across_threads_and_can_be_copied():
    rng = random.Generator(random.key(5))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: rng.key().tobytes(), range(1000)))) == 1000
    twins = copy.deepcopy(rng), pickle.loads(pickle.dumps(rng))
    assert_equal(tuple(twin.key() for twin in twins), (rng.key(),) * 2)


@pytest.mark.parametrize("rng", [random.Generator(0), np.random.default_rng(0), None], ids=type)
@pytest.mark.only("torch", "jax", kernels=True)
def test_stateful_sources_refuse_to_be_frozen(lib, rng):
    def noisy(x):
        return x * rlcore.distributions.DiagonalGaussian(x, 1.0).sample(rng)

    for transform in (lib.compile, lib.transforms.vmap):
        with pytest.raises(Exception, match="rng must be a key under a compiler or vmap"):
            transform(noisy)(lib(np.ones((2, 2))))
    if rng is not None:
        assert np.isfinite(host(lib.transforms.grad(lambda x: noisy(x).sum())(lib([1.0])))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: random.uniform(0), "in a loop would repeat"),
        (lambda key: random.uniform(np.zeros(2)), "rng must be a Threefry key"),
        (lambda key: random.split(random.Generator(0)), "key must come from"),
        (lambda key: random.key(-1), "seed must be at least 0"),
        (lambda key: random.key(2**64), "seed must be below"),
        (lambda key: random.key(1.5), "seed must hold integers"),
        (lambda key: random.Generator(1.5), "seed must be an int or a key"),
        (lambda key: random.fold_in(key, -1), "data must be in"),
        (lambda key: random.bits(key, (2, -1)), "shape must be at least 0"),
        (lambda key: random.bits(key, (2**16, 2**16)), "split the key"),
        (lambda key: random.normal(key, dtype="int32"), "dtype must be a float"),
        (lambda key: random.uniform(key, 2, 1.0, 0.0), "high must be above low"),
        (lambda key: random.randint(key, 2, 3, 3), "high must be above low"),
        (lambda key: random.randint(key, 2, 0, 2**31), "high must be in"),
        (lambda key: random.randint(key, 2, [0, 0, 0], 3), "low must match"),
        (lambda key: random.permutation(key, ()), "axis to permute"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(random.key(0))


def test_dirichlet_has_beta_marginals_and_skips_masked_actions(lib):
    draws = host(random.dirichlet(lib(np.uint32([0, 1])), lib([0.1, 0.0, 0.9, 3.0]), 20_000))
    assert not draws[:, 1].any()
    for i, alpha in ((0, 0.1), (2, 0.9), (3, 3.0)):
        assert_follows(draws[:, i], scipy.stats.beta(alpha, 4 - alpha))
