"""Mixing two parents."""

import jax
import numpy as np
import pytest
from nnx_mark import needs_nnx

import rlcore
from rlcore import evolution
from support import assert_equal, assert_fits, host

KEY = np.uint32([0, 1])


def keys(count):
    return rlcore.random.split(KEY, count)


@pytest.mark.parametrize("unit_axis", [0, -1])
def test_erl_crossover_swaps_whole_units_with_their_biases(lib, unit_axis):
    shape = (6, 2, 3) if unit_axis == 0 else (3, 2, 6)

    def parent(value):
        shapes = {"0.weight": shape, "0.bias": (6,), "1.weight": shape, "1.running_mean": (6,)}
        return lib({name: np.full((2000, *size), value) for name, size in shapes.items()})

    first, second = host(
        evolution.erl_crossover(
            parent(1.0), parent(2.0), keys(2000), unit_axis=unit_axis, swap_prob=0.25
        )
    )
    assert all((first[name] + second[name] == 3).all() for name in first)
    assert (first["1.running_mean"] == 1).all()
    units = [np.moveaxis(first[f"{i}.weight"], 1 if unit_axis == 0 else -1, 1) for i in (0, 1)]
    assert (units[0] == first["0.bias"][..., None, None]).all()
    assert_fits((2 * units[0][..., 0, 0] + units[1][..., 0, 0] - 3).astype(int), [9, 3, 3, 1])


def test_uniform_crossover_swaps_entries_independently(lib):
    first, second = host(
        evolution.uniform_crossover(lib(np.zeros((5000, 2))), lib(np.ones((5000, 2))), KEY)
    )
    assert (first + second == 1).all()
    assert_fits(first.astype(int) @ [2, 1], np.ones(4))


POPULATION = {"a": np.ones((3, 2, 2)), "b": {"c": np.ones((3, 2))}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: evolution.erl_crossover(POPULATION, POPULATION, KEY, unit_axis=2),
            "unit_axis must be an axis of 'b.c'",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@needs_nnx
def test_nnx_biases_follow_their_units():
    import flax.nnx

    state = flax.nnx.state(flax.nnx.Linear(2, 30, rngs=flax.nnx.Rngs(0)))
    ones, twos = (jax.tree.map(lambda x, v=v: x * 0 + v, state) for v in (1, 2))
    bias, kernel = jax.tree.leaves(evolution.erl_crossover(ones, twos, KEY, unit_axis=-1)[0])
    assert_equal(kernel, np.stack([bias, bias]))
