"""Random changes to trees of parameters.

A tree is made of dicts, lists, tuples and anything registered with JAX, such as a Torch
`state_dict`, Flax parameters or an Equinox module. Integer leaves, non-arrays and skipped paths
pass through: the result shares them, and any other leaf that cannot be mutated, with the input.
Mutated leaves keep their dtype and carry no gradient.

`skip` is a predicate on a leaf's dotted path, or path prefixes, each of which must match something.
By default it skips paths that contain "LayerNorm", "running_mean", "running_var" or "batch_stats".

A population is a tree whose leaves have a leading member axis. Every function here takes one in
place of a single tree if `rng` is a batch of keys, one per member.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from rlcore_backends import Array, Backend, adapter_of
from rlcore_kernels.shared import NORMAL, WORDS

from . import _checks
from ._array_ops import ArrayLike, cast_to, widened
from ._compile import fused
from ._keys import draw
from ._parameters import Parameters, Skip, TreeT, check_skip, is_under
from ._primitives.perturb import MAX_SIZE, SETTINGS, perturb

__all__ = ["ERLMutation", "erl_mutate", "gaussian_mutate", "skip_normalization"]

_MAX_TOTAL_PROB = 1 + 1e-6  # two float32 probabilities that make 1 may round to this much


def _num_mutated(fraction: float, size: int) -> int:
    """Return how many of a leaf's entries change: at least one, if the fraction is positive."""
    return max(round(fraction * size), int(fraction > 0))


@fused
def _perturb_leaves(
    be: Backend,
    keys: Array,
    leaves: list[Array],
    leaf_settings: list[Array],
    *,
    streams: tuple[int, ...],
    counts: tuple[int, ...],
    dense: bool,
) -> list[Array]:
    xp = be.xp
    members = keys.shape[0]
    stream_keys = draw(be, keys, shape=(max(streams) + 1,), form=WORDS)
    results = []
    for leaf, settings, stream, count in zip(leaves, leaf_settings, streams, counts, strict=True):
        leaf_keys = stream_keys[:, stream, :]
        dtype = widened(be, leaf.dtype)
        weights = xp.reshape(be.stop_gradient(leaf), (members, -1))
        settings = cast_to(be, be.stop_gradient(settings), dtype)
        if dense:  # every entry changes, and visiting them in order is much faster than at random
            noise = cast_to(be, draw(be, leaf_keys, shape=weights.shape[1:], form=NORMAL), dtype)
            std = settings[SETTINGS.index("flat_scale")]
            weights = cast_to(be, weights + noise * std, leaf.dtype)
        else:
            largest = float(xp.finfo(leaf.dtype).max)  # a limit beyond it would round to infinity
            settings = xp.where((settings > largest) & (settings < math.inf), largest, settings)
            settings = xp.broadcast_to(settings, (members, len(SETTINGS)))
            (weights,) = perturb(be, weights, leaf_keys, settings, count=count)
        results.append(xp.reshape(weights, leaf.shape))
    return results


def _mutate(
    be: Backend,
    tree: Parameters,
    keys: Array,
    streams: dict[int, int],
    settings: dict[int, Array],
    *,
    member_axes: int,
    fraction: float,
    dense: bool = False,
) -> Any:
    """Perturb the leaves that have `settings`, each with random numbers from its own stream."""
    sizes = {i: math.prod(tree.leaves[i].shape[member_axes:]) for i in settings}
    for i, size in sizes.items():
        if size > MAX_SIZE:
            raise ValueError(
                f"{tree.describe(i)} must have at most 2**30 entries per member; split it"
            )
    if not settings:
        return tree.replace({})
    mutated = _perturb_leaves(
        be,
        keys,
        [be.asarray(tree.leaves[i]) for i in settings],
        list(settings.values()),
        streams=tuple(streams[i] for i in settings),
        # The counts are static instead of the fraction, so that annealing it seldom recompiles.
        counts=tuple(_num_mutated(fraction, size) for size in sizes.values()),
        dense=dense,
    )
    return tree.replace(dict(zip(settings, mutated, strict=True)))


@fused
def _stack_settings(be: Backend, named: dict[str, Array]) -> Array:
    """Return the vector of `SETTINGS` that `perturb` takes, with 0 for those not named.

    A traced option cannot raise an error. If one is out of range, "gate" (the probability that a
    leaf is mutated) becomes 1 and all other settings NaN, so that the result shows NaN.
    """
    xp = be.xp
    zero = xp.zeros_like(named["gate"])
    settings = xp.stack([named.get(name, zero) for name in SETTINGS])
    total_prob = settings[SETTINGS.index("rare_prob")] + settings[SETTINGS.index("reset_prob")]
    is_gate = be.arange(len(SETTINGS)) == SETTINGS.index("gate")
    writes_nan = xp.where(is_gate, xp.ones_like(settings), math.nan)
    is_bad = xp.any(xp.isnan(settings)) | (total_prob > _MAX_TOTAL_PROB)
    return xp.where(is_bad, writes_nan, settings)


_PROBABILITIES = ("super_mut_prob", "reset_prob", "vec_relative_prob", "matrix_prob")
_MAGNITUDES = ("weight_max_magnitude", "mut_strength", "super_mut_strength")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ERLMutation:
    """The mutation of evolutionary RL (Khadka and Tumer 2018) with fixed options, for populations.

    Call it as ``mutation(population, rng)``, or pass it to `evolution.next_generation`. Each member
    is mutated as by `erl_mutate`. With `z` standard normal, a chosen entry `w` becomes::

        w + z * abs(w) * super_mut_strength    with probability super_mut_prob
        z                                      with probability reset_prob
        w + z * abs(w) * mut_strength          otherwise

    All options but `num_mutation_frac` and `skip` may be traced.

    Gradients: mutated leaves carry none. Leaves that cannot be mutated are shared with the input.

    Parameters
    ----------
    weight_max_magnitude : float, default 1e6
        Every leaf that could be mutated is clipped to plus or minus this.
    mut_strength : float, default 0.1
        The standard deviation of an ordinary change, relative to the weight's magnitude.
    num_mutation_frac : float, default 0.1
        In a mutated leaf, ``round(num_mutation_frac * size)`` distinct entries change, and at least
        one if the fraction is positive.
    super_mut_strength : float, default 10.0
        Like `mut_strength`, for the rare large changes.
    super_mut_prob : float, default 0.05
        The probability that a change is a large one.
    reset_prob : float, default 0.05
        The probability that a change draws the weight afresh. At most ``1 - super_mut_prob``.
    vec_relative_prob : float, default 0.0
        The probability that a leaf with fewer than two axes, such as a bias, is mutated.
    matrix_prob : float, default 0.75
        The probability that a leaf with two or more axes is mutated.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Examples
    --------
    A tenth of the weights of each of three members change:

    >>> population = {"w": np.ones((3, 10, 10), np.float32)}
    >>> mutation = rlcore.mutation.ERLMutation(matrix_prob=1.0)
    >>> (mutation(population, rlcore.random.key(0))["w"] != 1).sum(axis=(1, 2))
    array([10, 10, 10])
    """

    weight_max_magnitude: ArrayLike = 1e6
    mut_strength: ArrayLike = 0.1
    num_mutation_frac: float = 0.1
    super_mut_strength: ArrayLike = 10.0
    super_mut_prob: ArrayLike = 0.05
    reset_prob: ArrayLike = 0.05
    vec_relative_prob: ArrayLike = 0.0
    matrix_prob: ArrayLike = 0.75
    skip: Skip = None

    def __post_init__(self) -> None:
        _checks.number("num_mutation_frac", self.num_mutation_frac, 0, 1)
        _checks.refuse_bool("weight_max_magnitude", self.weight_max_magnitude)
        for name in _PROBABILITIES + _MAGNITUDES:
            if adapter_of(value := getattr(self, name)) is None:  # arrays are checked when used
                _checks.number(name, value, 0, 1 if name in _PROBABILITIES else math.inf)
        super_mut_prob, reset_prob = self.super_mut_prob, self.reset_prob
        if isinstance(super_mut_prob, int | float) and isinstance(reset_prob, int | float):
            _check_total_prob(super_mut_prob + reset_prob)
        object.__setattr__(self, "skip", check_skip(self.skip))

    def __call__(self, population: TreeT, rng: Any) -> TreeT:
        """Mutate each member of a population.

        Parameters
        ----------
        population : tree of arrays (P, ...)
            The parameters of `P` members, as from `evolution.stack`.
        rng : key or generator
            Member `i` is mutated with ``random.split(key, P)[i]``. It may also be those `P` keys.

        Returns
        -------
        children : tree of arrays (P, ...)
            A tree like `population`, with its dtypes.
        """
        return self._apply(Parameters("population", population), rng, population=True)

    def _apply(self, tree: Parameters, rng: Any, population: bool) -> Any:
        given = {name: getattr(self, name) for name in _PROBABILITIES + _MAGNITUDES}
        be = tree.backend(rng, *given.values())
        dtype = _checks.working_dtype(be, *tree.leaves)
        values = {
            name: _checks.setting(
                be, name, value, dtype, 0, 1 if name in _PROBABILITIES else math.inf
            )
            for name, value in given.items()
        }
        super_mut_prob = be.known(values["super_mut_prob"])
        reset_prob = be.known(values["reset_prob"])
        if super_mut_prob is not None and reset_prob is not None:
            _check_total_prob(float(super_mut_prob) + float(reset_prob))
        shared = {
            "limit": values["weight_max_magnitude"],
            "rare_prob": values["super_mut_prob"],
            "reset_prob": values["reset_prob"],
            "rare_scale": values["super_mut_strength"],
            "scale": values["mut_strength"],
        }
        # Vectors and matrices differ only in "gate", the probability that a leaf is mutated.
        settings_by_gate = {
            gate: _stack_settings(be, {"gate": values[gate], **shared})
            for gate in ("vec_relative_prob", "matrix_prob")
            if not (isinstance(given[gate], int | float) and given[gate] == 0)
        }
        keys, member_axes = tree.member_keys(be, rng, population)
        streams = tree.random_streams(self.skip, member_axes)
        settings = {}
        for i in streams:
            gate = "matrix_prob" if tree.leaves[i].ndim - member_axes >= 2 else "vec_relative_prob"
            if gate in settings_by_gate:
                settings[i] = settings_by_gate[gate]
        tree.warn_of_tied_weights(settings, stacklevel=4)
        fraction = float(self.num_mutation_frac)
        return _mutate(
            be, tree, keys, streams, settings, member_axes=member_axes, fraction=fraction
        )


def _check_total_prob(total: float) -> None:
    if total > _MAX_TOTAL_PROB:
        raise ValueError(f"super_mut_prob and reset_prob must sum to at most 1, got {total:g}")


def erl_mutate(
    x: TreeT,
    rng: Any,
    *,
    weight_max_magnitude: ArrayLike = 1e6,
    mut_strength: ArrayLike = 0.1,
    num_mutation_frac: float = 0.1,
    super_mut_strength: ArrayLike = 10.0,
    super_mut_prob: ArrayLike = 0.05,
    reset_prob: ArrayLike = 0.05,
    vec_relative_prob: ArrayLike = 0.0,
    matrix_prob: ArrayLike = 0.75,
    skip: Skip = None,
) -> TreeT:
    """Mutate a network's parameters as evolutionary RL does (Khadka and Tumer 2018).

    Each float leaf is mutated with some probability, and then a share of its entries is chosen.
    With `z` standard normal, a chosen entry `w` becomes::

        w + z * abs(w) * super_mut_strength    with probability super_mut_prob
        z                                      with probability reset_prob
        w + z * abs(w) * mut_strength          otherwise

    Integer leaves and non-arrays pass through. A leaf may have up to ``2**30`` entries for each
    member. All options but `num_mutation_frac` and `skip` may be traced.

    Gradients: mutated leaves carry none. Leaves that cannot be mutated are shared with `x`.

    Parameters
    ----------
    x : tree of arrays
        One network's parameters, such as an array, a Torch `state_dict` or Flax parameters. It may
        be a population, whose arrays have a leading member axis.
    rng : key or generator
        For a population, pass a batch of keys with one for each member: ``random.split(key, P)``.
        With a single key, `x` is taken for one network.
    weight_max_magnitude : float, default 1e6
        Every leaf that could be mutated is clipped to plus or minus this.
    mut_strength : float, default 0.1
        The standard deviation of an ordinary change, relative to the weight's magnitude.
    num_mutation_frac : float, default 0.1
        In a mutated leaf, ``round(num_mutation_frac * size)`` distinct entries change, and at least
        one if the fraction is positive.
    super_mut_strength : float, default 10.0
        Like `mut_strength`, for the rare large changes.
    super_mut_prob : float, default 0.05
        The probability that a change is a large one.
    reset_prob : float, default 0.05
        The probability that a change draws the weight afresh. At most ``1 - super_mut_prob``.
    vec_relative_prob : float, default 0.0
        The probability that a leaf with fewer than two axes, such as a bias, is mutated.
    matrix_prob : float, default 0.75
        The probability that a leaf with two or more axes is mutated.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Returns
    -------
    child : tree of arrays
        A tree like `x`, with its dtypes.

    Examples
    --------
    A tenth of the matrix changes, and by default no bias does:

    >>> layer = {"weight": np.ones((4, 5)), "bias": np.ones(4)}
    >>> child = rlcore.mutation.erl_mutate(layer, rlcore.random.key(0), matrix_prob=1.0)
    >>> int((child["weight"] != 1).sum()), int((child["bias"] != 1).sum())
    (2, 0)
    """
    mutation = ERLMutation(
        weight_max_magnitude=weight_max_magnitude,
        mut_strength=mut_strength,
        num_mutation_frac=num_mutation_frac,
        super_mut_strength=super_mut_strength,
        super_mut_prob=super_mut_prob,
        reset_prob=reset_prob,
        vec_relative_prob=vec_relative_prob,
        matrix_prob=matrix_prob,
        skip=skip,
    )
    return mutation._apply(Parameters("x", x), rng, population=False)


def gaussian_mutate(
    x: TreeT, rng: Any, *, std: ArrayLike = 0.1, num_mutation_frac: float = 1.0, skip: Skip = None
) -> TreeT:
    """Add normal noise to a network's parameters.

    With `z` standard normal, a chosen entry `w` of any float leaf becomes::

        w + std * z

    Integer leaves and non-arrays pass through. A leaf may have up to ``2**30`` entries for each
    member.

    Gradients: mutated leaves carry none, to `x` or to `std`. Skipped leaves are shared with `x`.

    Parameters
    ----------
    x : tree of arrays
        One network's parameters, such as an array, a Torch `state_dict` or Flax parameters. It may
        be a population, whose arrays have a leading member axis.
    rng : key or generator
        For a population, pass a batch of keys with one for each member: ``random.split(key, P)``.
        With a single key, `x` is taken for one network.
    std : float, default 0.1
        At least 0. It may be traced.
    num_mutation_frac : float, default 1.0
        In each leaf, ``round(num_mutation_frac * size)`` distinct entries change, and at least one
        if the fraction is positive. It cannot be traced.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Returns
    -------
    child : tree of arrays
        A tree like `x`, with its dtypes.

    Examples
    --------
    Half of the weights of each of three members change:

    >>> population, keys = {"w": np.zeros((3, 8))}, rlcore.random.split(rlcore.random.key(0), 3)
    >>> children = rlcore.mutation.gaussian_mutate(population, keys, num_mutation_frac=0.5)
    >>> (children["w"] != 0).sum(axis=1)
    array([4, 4, 4])
    """
    tree = Parameters("x", x)
    fraction = _checks.number("num_mutation_frac", num_mutation_frac, 0, 1)
    be = tree.backend(rng, std)
    dtype = _checks.working_dtype(be, *tree.leaves)
    always, unbounded = be.full((), 1, dtype), be.full((), math.inf, dtype)
    std = _checks.setting(be, "std", std, dtype)
    settings = _stack_settings(be, {"gate": always, "limit": unbounded, "flat_scale": std})
    keys, member_axes = tree.member_keys(be, rng)
    streams = tree.random_streams(skip, member_axes)
    tree.warn_of_tied_weights(streams)
    return _mutate(
        be,
        tree,
        keys,
        streams,
        dict.fromkeys(streams, settings),
        member_axes=member_axes,
        fraction=fraction,
        dense=fraction == 1,
    )


def skip_normalization(module: Any) -> Callable[[str], bool]:
    """Return a `skip` for a Torch module's normalisation layers and all of its buffers.

    A Torch path such as "1.weight" does not say what kind of layer it is in, so the default `skip`
    cannot find them. Buffers, such as a causal mask, are in a `state_dict` but are not learned.

    Parameters
    ----------
    module : torch.nn.Module
        Its normalisation layers are the submodules with "Norm" in the name of their class or of one
        of its bases, and no submodules of their own.

    Returns
    -------
    skip : callable
        True for the dotted paths to leave unchanged. Pass it as the `skip` of a mutation, a
        crossover or an evolution strategy. It can be pickled.

    Examples
    --------
    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
    >>> skip = rlcore.mutation.skip_normalization(model)
    >>> [path for path in model.state_dict() if skip(path)]
    ['1.weight', '1.bias']
    """
    if not hasattr(module, "named_modules"):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    prefixes = [
        name
        for name, layer in module.named_modules(remove_duplicate=False)
        if any("Norm" in cls.__name__ for cls in type(layer).__mro__) and not list(layer.children())
    ]
    prefixes += [name for name, _ in module.named_buffers(remove_duplicate=False)]
    return functools.partial(_is_under_any, prefixes)  # unlike a lambda, this can be pickled


def _is_under_any(prefixes: list[str], path: str) -> bool:
    return any(not prefix or is_under(path, prefix) for prefix in prefixes)
