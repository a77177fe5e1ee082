"""The states of evolution strategies."""

from typing import Any, NamedTuple


class OpenESState(NamedTuple):
    """What `OpenES` carries from one generation to the next.

    It is a named tuple of arrays, so it passes through `jax.jit`, `scan`, `vmap` and
    `torch.compile`. Pickle and Orbax save it as it is. For `torch.load`, list this class in
    `torch.serialization.safe_globals`.

    Attributes
    ----------
    mean : tree of arrays
        The centre of the population, and the result of the search. It is like the parameters.
    residual : dict of arrays
        An entry for each leaf that evolves, by its dotted path. For a leaf in half precision, it is
        what rounding has dropped from the mean, which the next step adds back. Otherwise it is 0.
    key : int32 array (2,)
        With `generation`, it decides the noise. It is the same in all generations. A key is usually
        uint32, which Torch cannot unpickle.
    generation : int32 array ()
        The number of calls of `tell` so far.

    Examples
    --------
    >>> es = rlcore.evolution.OpenES(4)
    >>> state = es.init({"w": np.zeros(3)}, rlcore.random.key(0))
    >>> state = es.tell(state, [1.0, 0.0, 3.0, 2.0])
    >>> state.mean["w"].shape, int(state.generation)
    ((3,), 1)
    """

    mean: Any
    residual: dict[str, Any]
    key: Any
    generation: Any


class DiagonalState(NamedTuple):
    """What `SNES` and `CEM` carry from one generation to the next.

    It is a named tuple of arrays, so it passes through `jax.jit`, `scan`, `vmap` and
    `torch.compile`. Pickle and Orbax save it as it is. For `torch.load`, list this class in
    `torch.serialization.safe_globals`.

    Attributes
    ----------
    mean : tree of arrays
        The centre of the population, and the result of the search. It is like the parameters.
    residual : dict of arrays
        An entry for each leaf that evolves, by its dotted path. For a leaf in half precision, it is
        what rounding has dropped from the mean, which the next step adds back. Otherwise it is 0.
    key : int32 array (2,)
        With `generation`, it decides the noise. It is the same in all generations. A key is usually
        uint32, which Torch cannot unpickle.
    generation : int32 array ()
        The number of calls of `tell` so far.
    std : tree of arrays
        Each weight's standard deviation, in float32 or float64. The tree is like `mean`, with a
        scalar 0 for an array that does not evolve. You may replace it with such a tree, or with one
        number. Its shapes are then checked, but not its values: a negative one only flips the sign
        of the noise, 0 freezes the weight, and NaN or infinity spreads to the mean.

    Examples
    --------
    Give the standard deviations a floor:

    >>> es = rlcore.evolution.CEM(16, std=[0.01, 1.0])
    >>> state = es.init(np.zeros(2), rlcore.random.key(0))
    >>> state._replace(std=state.std.clip(min=0.05)).std
    array([0.05, 1.  ])
    """

    mean: Any
    residual: dict[str, Any]
    key: Any
    generation: Any
    std: Any


class CMAESState(NamedTuple):
    """What `CMAES` carries from one generation to the next.

    Its vectors cover the `n` weights that evolve, leaf after leaf in the order of their paths.

    It is a named tuple of arrays, so it passes through `jax.jit`, `scan`, `vmap` and
    `torch.compile`. Pickle and Orbax save it as it is. For `torch.load`, list this class in
    `torch.serialization.safe_globals`.

    Attributes
    ----------
    mean : tree of arrays
        The centre of the population, and the result of the search. It is like the parameters.
    residual : dict of arrays
        An entry for each leaf that evolves, by its dotted path. For a leaf in half precision, it is
        what rounding has dropped from the mean, which the next step adds back. Otherwise it is 0.
    key : int32 array (2,)
        With `generation`, it decides the noise. It is the same in all generations. A key is usually
        uint32, which Torch cannot unpickle.
    generation : int32 array ()
        The number of calls of `tell` so far.
    std : array ()
        The step size: the root mean square of all weights' standard deviations. You may replace it
        with a number. One that is negative or NaN raises a ValueError in `tell`, or gives NaN if it
        is traced or on a GPU.
    root : array (n, n) or (n,)
        A square root of the covariance, which is ``std**2 * root @ root.T``. With ``diagonal=True``
        it holds just the diagonal.
    std_path : array (n,)
        The evolution path that adapts `std`, Hansen's `p_sigma`: a fading sum of the mean's steps,
        in units of the noise.
    covariance_path : array (n,)
        The like sum that adapts `root`. Hansen's `p_c` is ``root @ covariance_path``.

    Examples
    --------
    >>> state = rlcore.evolution.CMAES(std=[1.0, 3.0]).init(np.zeros(2), rlcore.random.key(0))
    >>> (state.std**2 * state.root @ state.root.T).round(6)  # the covariance
    array([[1., 0.],
           [0., 9.]])
    """

    mean: Any
    residual: dict[str, Any]
    key: Any
    generation: Any
    std: Any
    root: Any
    std_path: Any
    covariance_path: Any
