import jax
import numpy as np

from .row import Row, each


def _keys(name):
    return lambda d: {name: d.key(d.batch)}


def _typed(key):
    return jax.random.wrap_key_data(key)


ROWS = [
    Row("random.key", lambda d: {"seed": d.integers(100)}, each(lambda seed: np.array([0, seed]))),
    Row(
        "random.split",
        _keys("key"),
        each(lambda key: jax.random.key_data(jax.random.split(_typed(key), 5))),
        {"n": 5},
    ),
    Row(
        "random.fold_in",
        lambda d: {"key": d.key(d.batch), "data": d.integers(100)},
        each(lambda key, data: jax.random.key_data(jax.random.fold_in(_typed(key), data))),
    ),
    Row(
        "random.bits",
        _keys("rng"),
        each(lambda rng: jax.random.bits(_typed(rng), (19,), "uint32")),
        {"shape": 19},
    ),
    Row(
        "random.uniform",
        _keys("rng"),
        each(lambda rng: jax.random.uniform(_typed(rng), (19,), "float32")),
        {"shape": 19},
    ),
    Row(
        "random.normal",
        _keys("rng"),
        each(lambda rng: jax.random.normal(_typed(rng), (19,), "float32")),
        {"shape": 19},
    ),
    Row("random.gumbel", _keys("rng"), options={"shape": 19}),
    Row(
        "random.dirichlet",
        lambda d: {"alpha": d.unit(4), "rng": d.key()},
        variables=("alpha",),
        shared=("rng",),
        follows=(0,),
        bad={"alpha": -1.0},
    ),
    Row("random.randint", _keys("rng"), options={"shape": 19, "low": -3, "high": 1000}),
    Row("random.permutation", _keys("rng"), options={"shape": 19}),
]
